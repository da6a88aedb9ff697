"""One layer at one batch size and context: check each backend on it, then time them together."""

from __future__ import annotations

import copy
import functools
import gc
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from labkit.attention.backends import SDPA, Form
from labkit.bench import (
    Timing,
    failure_row,
    peak_memory,
    synchronises,
    time_variants,
    unsupported_on_error,
)
from labkit.results import Row
from labkit.study import Contestant

from .calls import Attend
from .contestants import ContestantAttention
from .forms import able_forms, fastest
from .parity import check, with_loud_edges
from .proof import kernel_that_ran
from .steps import Step

_MOST_COPIES = 8  # of the layer, in one sample
_COPIED_BYTES = 2**28  # that those copies may take
_GRAPHED_BYTES = 2**31  # a graph keeps its memory, and work this large hides its launches anyway
_RESERVED_BYTES = 2**34  # above this, torch's cached GPU memory is freed between backends


@dataclass(frozen=True)
class Checked:
    """A backend that has passed its checks, in its fastest form."""

    form: Form
    kernel: str  # as the profiler names it
    error: float  # relative to float32
    memory: dict[str, int]  # bytes by metric; empty where they cannot be seen
    graphed: bool  # whether it is timed in a CUDA graph


@dataclass
class Times:
    """By backend: the time of the whole layer, and of its attention call alone."""

    layer: dict[str, Timing] = field(default_factory=dict)
    attention: dict[str, Timing] = field(default_factory=dict)
    failures: list[Row] = field(default_factory=list)  # of those left out for lack of memory


class LayerPoint:
    """On a GPU, a sample flushes L2 and then runs a few copies of the layer, as a model would.

    `timing` holds options of `time_variants`.
    """

    def __init__(self, step: Step, **timing: Any) -> None:
        self.call = call = step.attention_call()
        self._step = step
        self._device = call.q.device
        self._options = {"cache": "cold" if call.q.is_cuda else "warm", **timing}
        count = 1
        if call.q.is_cuda:
            # Sixteen times the queries is room for the layer's activations.
            step_bytes = call.k.nbytes + call.v.nbytes + 16 * call.q.nbytes
            count = max(1, min(_MOST_COPIES, _COPIED_BYTES // step_bytes))
        copies = [copy.deepcopy(step) for _ in range(count - 1)]
        self._steps = [step, *copies]
        self._calls = [call, *(each.attention_call() for each in copies)]

    def check(self, backend: str) -> Checked:
        """Find a backend's fastest form, check its result and its kernel, and take its memory.

        Raises `Unsupported` if it cannot run, and `WrongResult` if it fails a check.
        """
        forms = able_forms(backend, self.call)
        form = fastest(forms, functools.partial(self._time_attention, samples=6))
        return self._profiled(form, self._error_of(form), backend)

    def check_contestant(self, contestant: Contestant) -> Checked:
        """As `check`, for a user's function, which may run any kernel.

        Loud edges could overflow a narrow format, so one with its own tolerance is spared them.
        """
        attention = ContestantAttention(contestant)
        with unsupported_on_error(self._device):
            self._step.from_start(attention.attend_and_check)
            if contestant.tolerance is None:
                attention.attend_and_check(with_loud_edges(self.call))
            checked = self._profiled(attention.form, attention.worst_error, backend=None)
            if checked.graphed and self._device.type == "cuda":
                checked = replace(checked, graphed=attention.replays(self.call))
            # One that cannot be repeated or captured must fail here, and not among the others.
            eager = [] if checked.graphed else ["trial"]
            self._time_attention({"trial": attention.form.attend}, eager=eager, samples=1)
        return checked

    def time(self, backends: Mapping[str, Checked]) -> Times:
        """Time the backends in turns. While they do not fit together, the largest is left out."""
        left, times = dict(backends), Times()
        while left:
            attends = {name: checked.form.attend for name, checked in left.items()}
            eager = [name for name, checked in left.items() if not checked.graphed]
            try:
                layer = self._time_layer(attends, eager=eager)
                times.attention = self._time_attention(attends, eager=eager)
                times.layer = layer
                break
            except torch.OutOfMemoryError as error:
                largest = max(left, key=lambda name: left[name].memory["peak_memory"])
                times.failures.append(latency_failure(largest, error))
                del left[largest]
            self.release_memory()  # only here has the error let go of its tensors
        return times

    def release_memory(self) -> None:
        """Give back what a large backend left in torch's cache, before the next one runs."""
        if self._device.type == "cuda" and torch.cuda.memory_reserved() > _RESERVED_BYTES:
            gc.collect()
            torch.cuda.empty_cache()

    def _profiled(self, form: Form, error: float, backend: str | None) -> Checked:
        """Take a form's memory and its kernel, which must be `backend`'s if one is named."""
        device = self._device
        run_layer = functools.partial(self._step.from_start, form.attend)
        memory = {}
        if backend != "flex" or device.type == "cuda":  # a CPU does not show compiled code's memory
            run_attention = functools.partial(form.attend, self.call)
            memory["peak_memory"] = peak_memory(run_layer, device).above_baseline_bytes
            memory["attention_memory"] = peak_memory(run_attention, device).above_baseline_bytes
        is_small = memory.get("peak_memory", 0) < _GRAPHED_BYTES
        graphed = is_small and not synchronises(run_layer, device)
        return Checked(form, kernel_that_ran(backend, run_layer, device), error, memory, graphed)

    def _error_of(self, form: Form) -> float:
        """The larger of its errors on the layer's own call, and on that call with loud edges."""
        call, out = self._step.watched(form.attend)
        if form.backend in SDPA:
            call = replace(call, softcap=None)  # SDPA leaves it out, so the reference must too
        error = check(call, out)
        call = with_loud_edges(call)
        return max(error, check(call, form.attend(call)))

    def _time_layer(self, attends: Mapping[str, Attend], **options: Any) -> dict[str, Timing]:
        variants = {
            name: [functools.partial(step, attend) for step in self._steps]
            for name, attend in attends.items()
        }
        return time_variants(variants, self._device, reset=self._rewind, **self._options | options)

    def _time_attention(self, attends: Mapping[str, Attend], **options: Any) -> dict[str, Timing]:
        variants = {
            name: [functools.partial(attend, call) for call in self._calls]
            for name, attend in attends.items()
        }
        return time_variants(variants, self._device, **self._options | options)

    def _rewind(self) -> None:
        for step in self._steps:
            step.rewind()


def latency_failure(name: str, error: Exception) -> Row:
    """The row that stands for a backend that could not be timed."""
    row = failure_row(name, "latency", error)
    return replace(row, note="it does not fit") if row.status == "out_of_memory" else row
