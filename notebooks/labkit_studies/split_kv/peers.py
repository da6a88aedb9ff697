"""Rival decode kernels, each in the fastest of the forms in which it can express a point.

Gathering rows, changing layouts, building masks and planning all happen outside the timing.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

import labkit.attention.backends as backends
from labkit.attention.backends import FOLDED, GROUPED, TOKENS_AS_HEADS, Call, Form
from labkit.bench import Timing, Unsupported
from labkit.bench.decode_workload import DecodeWorkload

from .timer import time_briefly
from .variants import CONTROLS, PEERS

_FLASH = ("sdpa_flash", "flash_unmasked")  # the only ones that run on a CPU too


class Prepared:
    """A form, with its inputs laid out for each copy of a workload."""

    def __init__(self, name: str, form: Form, inputs: Sequence[Call]) -> None:
        self.name = name
        self.form = form
        self.first = inputs[0]
        self.bare_calls = [form.prepare(call) for call in inputs]  # run them in `form.selected()`
        self.calls = [functools.partial(_run_selected, form, call) for call in self.bare_calls]

    def restore(self, out: Tensor) -> Tensor:
        return self.form.restore(self.first, out)


def _run_selected(form: Form, kernel: Callable[[], Tensor]) -> Tensor:
    with form.selected():
        return kernel()


def best_peer(times: Mapping[str, Timing]) -> str | None:
    """The fastest peer among those that were timed. A control or a contestant is no peer."""
    timed = [name for name in PEERS if name in times]
    return min(timed, key=lambda name: times[name].median_us, default=None)


def fastest_form(peer: str, work: DecodeWorkload) -> tuple[Prepared, float]:
    """Return a peer's or a control's fastest form, and its relative error.

    For SDPA, the best grouping on a token-major cache is then tried on a head-major one.
    """
    if peer not in _FLASH and work.device.type != "cuda":
        raise Unsupported("it needs an NVIDIA GPU")
    if peer in backends.LIBRARIES:
        return _fastest(peer, work, library_forms(peer, work))
    groupings = [GROUPED, FOLDED]
    if peer == "cudnn_unmasked":
        groupings.append(TOKENS_AS_HEADS)
    token_major = [sdpa_form(peer, work, grouping, head_major=False) for grouping in groupings]
    best, _ = _fastest(peer, work, token_major)
    return _fastest(peer, work, [best, sdpa_form(peer, work, best.name, head_major=True)])


def _fastest(peer: str, work: DecodeWorkload, forms: Sequence[Prepared]) -> tuple[Prepared, float]:
    """Every form that runs is checked, and then they race briefly."""
    able, errors, reasons = {}, {}, []
    for each in forms:
        if reason := backends.refusal(each.form.attend, each.first):
            reasons.append(f"{each.name}: {reason}")
            continue
        able[each.name] = each
        errors[each.name] = work.check(each.restore(each.calls[0]()), causal=peer not in CONTROLS)
    if not able:
        raise Unsupported("; ".join(reasons))
    best = next(iter(able))
    if len(able) > 1:
        times = time_briefly(work, {name: each.calls for name, each in able.items()})
        best = min(times, key=lambda name: times[name].median_us)
    return able[best], errors[best]


def sdpa_form(peer: str, work: DecodeWorkload, grouping: str, head_major: bool) -> Prepared:
    """The queries are always head-major. The cache is, if `head_major`."""
    backend = "flash" if peer in _FLASH else "cudnn"
    form = backends.sdpa_form(backend, grouping, causal=peer not in CONTROLS)
    inputs = []
    for call in _token_major(work):
        q = call.q.contiguous().view(call.q.shape)  # the view gives a lone token the usual stride
        k, v = (call.k.contiguous(), call.v.contiguous()) if head_major else (call.k, call.v)
        inputs.append(Call(q, k, v))
    return Prepared(f"{grouping}, head-major" if head_major else grouping, form, inputs)


def library_forms(peer: str, work: DecodeWorkload) -> list[Prepared]:
    inputs = _token_major(work)
    return [Prepared(form.name, form, inputs) for form in backends.able_forms(peer, inputs[0])]


def _token_major(work: DecodeWorkload) -> list[Call]:
    """A call for each copy of the workload, on views of its gathered rows."""
    return [
        Call(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)) for q, k, v in work.gathered
    ]
