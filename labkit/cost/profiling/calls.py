"""Give each kernel of a trace to the call that launched it, and each call to its module."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..counting import Operation
from .events import Lane, Span
from .marks import REGION, WHOLE, Module, Modules

FUSED = "fused by torch.compile"
_BACKWARD = "autograd::engine::evaluate_function"
# These only arrange for others to run: autograd's nodes, the compiler's guards, and wrappers.
_BOOKKEEPING = re.compile(
    r"autograd::|torch::autograd::|\w+Backward\d$|TorchDynamo Cache|Pregraph|AOTDispatcher"
    r"|record_param_comms|aten::_(native_multi_head_attention|transformer_encoder_layer_fwd)$"
)
_COMPILED = re.compile(r"Torch-Compiled Region|CompiledFunction|## Call CompiledFxGraph")
_WAITS = re.compile(r"(cuda|cu|hip)(Stream|Device|Event|Ctx)Synchronize$|(cuda|hip)Memcpy$")


class Place(NamedTuple):
    """Where in the program something ran."""

    module: Module | None = None
    phase: str = "forward"
    marks: tuple[str, ...] = ()  # the regions and other marks around it, outermost first
    forward: Call | None = None  # in a backward pass, the call that is being differentiated
    call: Call | None = None  # the call that it is part of

    @property
    def regions(self) -> set[str]:
        return {mark.removeprefix(REGION) for mark in self.marks if mark.startswith(REGION)}


@dataclass(slots=True, eq=False)
class Call:
    """One call of an operator as the program made it, or one kernel that no operator launched."""

    operator: str
    place: Place
    span: Span | None = None  # on the host
    work: list[Span] = field(default_factory=list)  # its kernels and copies; on a CPU, itself
    subsystem: str = "other"
    operations: Sequence[Operation] | None = None  # None if unknown, and empty for a view

    @property
    def module(self) -> str | None:
        return self.place.module.name if self.place.module else None

    @property
    def time_us(self) -> float:
        return sum(span.length for span in self.work)

    def ran(self, name: str) -> bool:
        """Whether it is the aten operator of this name, or called it."""
        spans = [self.span, *self.span.descendants()] if self.span else []
        return any(span.name == f"aten::{name}" for span in spans)

    @property
    def used_math_attention(self) -> bool:
        return "scaled_dot_product" in self.operator and self.ran(
            "_scaled_dot_product_attention_math"
        )

    @property
    def is_aten(self) -> bool:
        return self.span is not None and self.span.name.startswith("aten::")


class Wait(NamedTuple):
    """The host waited for the GPU."""

    span: Span
    place: Place


@dataclass
class Timeline:
    """What a trace shows, in terms of calls."""

    calls: list[Call]  # those that took time on the device, in the order of the program
    on_gpu: bool
    launches: dict[int | None, Span] = field(default_factory=dict)  # by correlation
    waits: list[Wait] = field(default_factory=list)
    marks: list[Span] = field(default_factory=list)  # the program's own, such as its data loader's
    earlier: list[Span] = field(default_factory=list)  # kernels launched before the trace began

    @property
    def lost_its_kernels(self) -> bool:
        """Whether the host launched kernels, of which the profiler saw none."""
        return not self.on_gpu and any("Launch" in x.name for x in self.launches.values())

    @property
    def has_graphs(self) -> bool:
        return any("GraphLaunch" in launch.name for launch in self.launches.values())

    def work(self) -> Iterator[Span]:
        return (span for call in self.calls for span in call.work)


def windows(spans: Iterable[Span]) -> list[Span]:
    """Return the marks that labkit put around the work. A trace from elsewhere has none."""
    return [span for span in spans if span.kind == "mark" and span.name == WHOLE]


def build_timeline(spans: Sequence[Span], window: Span | None = None) -> Timeline:
    """Follow the host's events within `window`, and attach to them what the GPU ran."""
    first, last = (window.start, window.end) if window else (-math.inf, math.inf)
    on_device = [span for span in spans if span.kind in ("kernel", "copy")]
    on_host = [span for span in spans if span.kind not in ("kernel", "copy")]
    host = _Host(span for span in on_host if first <= span.start <= last)
    every_launch = {span.correlation for span in on_host if span.kind == "launch"} - {None}
    first_launch = min(every_launch, default=0)  # type: ignore[type-var]

    timeline = Timeline([], on_gpu=True, launches=host.launches, waits=host.waits, marks=host.marks)
    loose = []
    for span in sorted(on_device, key=lambda span: span.start):
        place = host.places.get(span.correlation)
        if place is None:
            if span.correlation in every_launch or not first <= span.start <= last:
                continue
            if span.correlation and span.correlation < first_launch:  # type: ignore[operator]
                timeline.earlier.append(span)
                continue
        if place and place.call and _owns_its_kernels(place.call, host.launches[span.correlation]):
            place.call.work.append(span)
        else:
            loose.append(Call(short_name(span.name), place or Place(), work=[span]))

    def issued(call: Call) -> float:
        return host.launches.get(call.work[0].correlation, call.work[0]).start

    timeline.calls = sorted([call for call in host.calls if call.work] + loose, key=issued)
    if not timeline.calls:
        _count_host_time(host.calls)
        timeline.calls = [call for call in host.calls if call.work]
        timeline.on_gpu = False
    return timeline


def short_name(kernel: str) -> str:
    """Return a kernel's name without its return type, template arguments and parameters."""
    name = kernel.removeprefix("void ").replace("(anonymous namespace)::", "")
    return kernel if kernel.startswith("Mem") else re.split(r"[<(]", name)[0] or kernel


def _owns_its_kernels(call: Call, launch: Span) -> bool:
    """Compiled code, a graph and an autograd function hold many things. Each kernel is a call."""
    assert call.span is not None
    is_operator = "::" in call.span.name or call.operator.startswith("triton_")
    return is_operator and "GraphLaunch" not in launch.name


def _count_host_time(calls: Sequence[Call]) -> None:
    """On a CPU, a call's work is its own time, less that of the calls inside it."""
    inner = defaultdict(list)
    for call in calls:
        inner[call.place.call].append(call.span)
    for call in calls:
        assert call.span is not None
        name = FUSED if call.operator == FUSED else call.span.name
        starts = [call.span.start] + [span.end for span in inner[call] if span]
        ends = [span.start for span in inner[call] if span] + [call.span.end]
        for start, end in zip(starts, ends, strict=True):
            if end > start:
                call.work.append(Span("kernel", name, start, end - start, call.span.lane))


class _Host:
    """Goes through the host's events in the order of time, with a stack for each thread."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self.calls: list[Call] = []
        self.launches: dict[int | None, Span] = {}
        self.places: dict[int | None, Place] = {}  # of the launches
        self.waits: list[Wait] = []
        self._modules = Modules()
        self.marks: list[Span] = []
        self._differentiable: dict[int | None, dict[Lane, Place]] = defaultdict(dict)  # by sequence
        self._forward_lanes: dict[int | None, Lane] = {}  # by the profiler's number for the thread
        self._last_backward = Place(phase="backward")

        stacks: dict[object, list[tuple[Span, Place]]] = defaultdict(list)
        for span in sorted(spans, key=lambda span: (span.start, -span.length)):
            stack = stacks[span.lane]
            while stack and not _holds(stack[-1][0], span):
                stack.pop()
            parent, place = stack[-1] if stack else (None, Place())
            if span.kind == "launch":
                self._launch(span, place)
            elif span.kind == "mark":
                stack.append((span, self._mark(span, place)))
            else:
                span.children = []
                if parent is not None and parent.children is not None:
                    parent.children.append(span)
                stack.append((span, self._operator(span, place)))
        self._modules.name_all()

    def _launch(self, span: Span, place: Place) -> None:
        if _WAITS.match(span.name):
            self.waits.append(Wait(span, place))
        if span.correlation is not None:
            self.launches[span.correlation] = span
            self.places[span.correlation] = place

    def _mark(self, span: Span, place: Place) -> Place:
        if module := self._modules.marked(span.name, place.module):
            # A module that runs inside an optimizer's step belongs to its closure.
            phase = "forward" if place.phase == "optimizer" else place.phase
            return place._replace(module=module, phase=phase, forward=None)
        if span.name != WHOLE:
            self.marks.append(span)
        if span.name.startswith("Optimizer."):
            return place._replace(phase="optimizer")
        return place._replace(marks=(*place.marks, span.name))

    def _operator(self, span: Span, place: Place) -> Place:
        if span.name.startswith(_BACKWARD):
            return self._backward(span, place)
        is_part = place.call is not None and place.call.is_aten
        if not is_part and not _BOOKKEEPING.match(span.name):
            name = FUSED if _COMPILED.match(span.name) else span.name.removeprefix("aten::")
            self.calls.append(Call(name, place, span))
            place = place._replace(call=self.calls[-1])
        is_forward = place.phase != "backward" or span.name.startswith("aten::")  # or recomputed
        if span.sequence is not None and is_forward:  # the last one with a number made the node
            self._differentiable[span.sequence][span.lane] = place
        return place

    def _backward(self, span: Span, place: Place) -> Place:
        if "AccumulateGrad" in span.name:  # a leaf's gradient goes with the node that made it
            return self._last_backward._replace(marks=place.marks, forward=None)
        forward = self._forward_place(span)
        self._last_backward = Place(forward.module, "backward", place.marks, forward.call)
        return self._last_backward

    def _forward_place(self, span: Span) -> Place:
        """Each thread has its own sequence numbers. One that is in a single lane tells which."""
        by_lane = self._differentiable.get(span.sequence, {})
        if span.forward_thread not in self._forward_lanes:
            unclaimed = by_lane.keys() - self._forward_lanes.values()
            if len(unclaimed) != 1:
                return Place()
            self._forward_lanes[span.forward_thread] = unclaimed.pop()
        return by_lane.get(self._forward_lanes[span.forward_thread], Place())


def _holds(outer: Span, inner: Span) -> bool:
    """By the middle of `inner`, since the ends of both are rounded."""
    return inner.start + inner.length / 2 <= outer.end and outer.length > 0
