"""Where the time of some work goes, as tables."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from ...hardware import DeviceSpec
from ..counting.operation import shapes_text
from .calls import Call, Timeline
from .display import as_html, as_text
from .events import Span
from .figures import operator_roofline, operator_times
from .findings import Finding, duration, find
from .floors import call_floor, main_peak_tflops
from .gaps import gaps, union_us
from .joining import input_shapes

_KEYS = ["module", "operator", "shapes", "phase", "subsystem"]
_SUMS = ["calls", "time_us", "flops", "bytes", "floor_us"]
_UNDER_THE_FLOOR = 0.95  # a time below this share of its floor needs an explanation


class TimeProfile:
    """Where the time of some work goes. `profile` and `read_trace` return it.

    In Jupyter it shows its findings, its ranked table and two figures. Times are in microseconds.
    Whatever is unknown is empty, and never 0.

    Attributes:
        operators: A row for each operator, module and shape, with the largest `excess_us` first.
        modules: Those rows summed by module. A module's row leaves out its submodules.
        kernels: The `calls` and `time_us` of each `kernel`. On a CPU, those are the operators.
        earlier: The same, for kernels that were launched before the trace began. They are in no
            other table or sum.
        busy_us: The time in which a kernel ran on some stream.
        idle_us: The gaps in that, from the first kernel to the last.
        copy_us: The part of `idle_us` in which only a memcpy or a memset ran.
        profiler_us: With `graph=True`, what the profiler added to the gaps, by its measured cost
            for each kernel of another graph. It is not in `idle_us`. Otherwise it is 0.
        unprofiled_us: The time of the same work without the profiler. Only labkit's traces have it.
        attributed_share: The share of the operators' time that lands on a module.
        hardware: The `DeviceSpec` that gave the floors, or None.
        peak_tflops: Its peak in the precision that most of the FLOPs have, or None.
        on_gpu: Whether these are a GPU's times.
    """

    def __init__(
        self,
        timeline: Timeline,
        hardware: DeviceSpec | None,
        unprofiled_us: float | None = None,
        tracing_cost_us: float = 0,
    ) -> None:
        work = list(timeline.work())
        kernels = [span for span in work if span.kind == "kernel"]
        self.operators = _operators(timeline.calls, hardware)
        self.modules = _modules(self.operators)
        self.kernels = _kernels(kernels)
        self.earlier = _kernels(span for span in timeline.earlier if span.kind == "kernel")
        self.busy_us = union_us(kernels)
        self.copy_us = max(0.0, union_us(work) - self.busy_us)
        gaps_us = sum(gap.length for gap in gaps(work))
        self.profiler_us = min(gaps_us, tracing_cost_us * len(work))
        self.idle_us = self.copy_us + gaps_us - self.profiler_us
        self.unprofiled_us = unprofiled_us
        times = self.operators["time_us"]
        on_modules = times[self.operators["module"].notna()].sum()
        self.attributed_share = float(on_modules / times.sum()) if on_modules else 0.0
        self.hardware = hardware
        self.peak_tflops = main_peak_tflops(timeline.calls, hardware)
        self.on_gpu = timeline.on_gpu
        self._findings = find(timeline, hardware, unprofiled_us)

    def findings(self, most: int = 5) -> list[Finding]:
        """Return the `most` things that are most worth doing, with the largest saving first."""
        return self._findings[:most]

    def __repr__(self) -> str:
        return as_text(_summary(self), self.findings(), self.operators)

    def _repr_html_(self) -> str:
        figures = [operator_times(self.operators)]
        if self.hardware and (self.operators["bytes"] > 0).any():
            gb_s = self.hardware.bandwidth_gb_s
            figures.insert(0, operator_roofline(self.operators, self.peak_tflops, gb_s))
        return as_html(_summary(self), self.findings(), self.operators, figures)


def _summary(found: TimeProfile) -> str:
    device = "GPU" if found.on_gpu else "CPU"
    sentences = [
        f"The {device} is busy for {duration(found.busy_us)}, "
        f"and idle for {duration(found.idle_us)} in between."
    ]
    if found.copy_us > 0.1 * found.idle_us:
        sentences.append(f"For {duration(found.copy_us)} of that, it copies or fills memory.")
    if found.unprofiled_us is not None:
        sentences.append(f"Without the profiler, the work takes {duration(found.unprofiled_us)}.")
    if len(found.earlier):
        calls, time_us = found.earlier["calls"].sum(), found.earlier["time_us"].sum()
        sentences.append(
            f"Kernels that were launched before the trace began are left out: "
            f"{calls:,}, of {duration(time_us)}."
        )
    sentences.append(f"{found.attributed_share:.1%} of the time lands on a module.")
    if found.hardware is None:
        sentences.append("The device is not known, so there are no floors.")
    else:
        rows = found.operators
        known = rows["time_us"][rows["floor_us"].notna()].sum() / max(rows["time_us"].sum(), 1e-9)
        source = f"{found.hardware.key} ({found.hardware.label.lower()})"
        sentences.append(f"{known:.1%} of it has a floor, by the ceilings of {source}.")
    if not found.findings():
        sentences.append("Nothing in what is known would save a hundredth of the time.")
    return " ".join(sentences)


def _operators(calls: Iterable[Call], spec: DeviceSpec | None) -> pd.DataFrame:
    groups = defaultdict(list)
    shapes_of: dict[str | None, str] = {}
    for call in calls:
        inputs = call.span.inputs if call.span else None
        if inputs not in shapes_of:
            shapes_of[inputs] = shapes_text(input_shapes(call.span))
        shapes = call.operations[0].shapes if call.operations and not call.span else None
        key = call.module, call.operator, shapes or shapes_of[inputs] or None
        groups[*key, call.place.phase, call.subsystem].append(call)
    rows = [dict(zip(_KEYS, key, strict=True)) | _sums(own, spec) for key, own in groups.items()]
    table = pd.DataFrame(rows, columns=[*_KEYS, *_SUMS, "limit", "excess_us", "note"])
    table = table.sort_values(["excess_us", "time_us"], ascending=False, kind="stable")
    return table.reset_index(drop=True)


def _sums(calls: Sequence[Call], spec: DeviceSpec | None) -> dict[str, Any]:
    time_us = sum(call.time_us for call in calls)
    row: dict[str, Any] = dict.fromkeys(["flops", "bytes", "floor_us", "excess_us"], math.nan)
    row |= {"calls": len(calls), "time_us": time_us, "limit": None, "note": None}
    if any(call.operations is None for call in calls):
        return row
    operations = [operation for call in calls for operation in call.operations or ()]
    row["flops"] = float(sum(operation.flops or 0 for operation in operations))
    row["bytes"] = float(sum(operation.bytes or 0 for operation in operations))
    floors = [floor for call in calls if (floor := call_floor(call, spec))]
    if spec is None or len(floors) < len(calls):
        return row
    floor_us = sum(floor.us for floor in floors)
    limit = max(floors, key=lambda floor: floor.us).limit
    row |= {"floor_us": floor_us, "limit": limit, "excess_us": time_us - floor_us}
    if time_us < _UNDER_THE_FLOOR * floor_us:
        row["note"] = _why_faster(limit, row["bytes"] / len(calls), spec)
    return row


def _why_faster(limit: str | None, bytes_a_call: float, spec: DeviceSpec) -> str:
    if limit == "compute":
        return "faster than the rated peak: check `hardware`, or a mask spared some of the work"
    if spec.l2_mib and bytes_a_call <= spec.l2_mib * 2**20:
        return "its data fits L2, which is faster than DRAM"
    return "faster than DRAM: a cache served part of its data"


def _modules(operators: pd.DataFrame) -> pd.DataFrame:
    summed = [*_SUMS, "excess_us"]
    names = operators["module"]
    table = operators[summed].groupby(names, dropna=False).sum()
    has_unknown = operators[summed].isna().groupby(names, dropna=False).any()
    table = table.mask(has_unknown).reset_index()
    return table.sort_values("time_us", ascending=False, kind="stable", ignore_index=True)


def _kernels(spans: Iterable[Span]) -> pd.DataFrame:
    lengths = defaultdict(list)
    for span in spans:
        lengths[span.name].append(span.length)
    rows = [(name, len(own), math.fsum(own)) for name, own in lengths.items()]
    table = pd.DataFrame(rows, columns=["kernel", "calls", "time_us"])
    return table.sort_values("time_us", ascending=False, kind="stable", ignore_index=True)
