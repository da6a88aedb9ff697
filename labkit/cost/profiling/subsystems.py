"""Say which part of a transformer each call belongs to."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Sequence

from .calls import Call, short_name

SUBSYSTEMS = ("attention", "linear", "norm", "cache", "other", "idle")
COMMUNICATION = "communication"
_BY_NAME = {  # tried in order, on an operator's name and then on its kernels'
    COMMUNICATION: r"nccl|rccl|all_?reduce|all_?gather|reduce_?scatter|all_?to_?all|cross_device",
    "attention": r"attention|attend|(?<!cache_)flash|fmha|sdpa|^combine_kernel",
    "linear": r"(?<!fb)gemm|gemv|nvjet|cublas|cutlass|splitk|matmul|(?<!bi)(?<!tri)linear|^Cijk_"
    r"|(^|_)(add|b|badd)?b?m[mv](_|$)|^(einsum|tensordot|conv(olution|\dd|_transpose)|lstm|gru)",
    "norm": r"(rms|layer|add|batch|group)_?norm",
    "cache": r"store_kv|append_kernel|cache",
}
_BATCHED_PRODUCTS = ("matmul", "bmm", "baddbmm", "einsum")
_SOFTMAXES = ("softmax", "_softmax", "_safe_softmax")
_RESHAPES = ("reshape", "contiguous")


def assign_subsystems(calls: Sequence[Call]) -> None:
    """Go by the innermost mark that names one, then by the operator, then by the module."""
    written_out = {call for stretch in written_out_attention(calls) for call in stretch}
    for call in calls:
        marked = [mark for mark in call.place.marks if mark in SUBSYSTEMS]
        forward = call.place.forward
        if marked:
            call.subsystem = marked[-1]
        elif call in written_out or forward in written_out:
            call.subsystem = "attention"
        elif call.place.module and "Rotary" in call.place.module.kind:
            call.subsystem = "cache"
        elif forward and forward.subsystem in ("attention", "norm"):
            call.subsystem = forward.subsystem
        else:
            call.subsystem = _by_names(call) or _by_module(call)


def written_out_attention(calls: Sequence[Call]) -> list[Sequence[Call]]:
    """Find attention in plain operators: a batched product, a softmax, and another such product."""
    products = [at for at, call in enumerate(calls) if _named(call.operator) == "linear"]
    found = []
    for first, last in itertools.pairwise(products):
        if calls[first].operator in _BATCHED_PRODUCTS and calls[last].operator in _BATCHED_PRODUCTS:
            stretch = calls[first : last + 1]
            if any(call.operator in _SOFTMAXES for call in stretch):
                found.append(stretch)
    return found


def _by_names(call: Call) -> str | None:
    """Compiled kernels are named after what they fused, and after their neighbours too."""
    if re.match(r"triton_(poi|per|red)_", call.operator):
        return "norm" if re.search(r"norm|rsqrt", call.operator) else None
    names = [call.operator, *(span.name for span in call.work)]
    return next(filter(None, map(_named, names)), None)


def _by_module(call: Call) -> str:
    kind = call.place.module.kind if call.place.module else ""
    if "Norm" in kind:
        return "norm"
    if kind.endswith("Attention"):  # as in the decoder's own kernel, rotary goes with the store
        return "attention" if call.operator in _RESHAPES else "cache"
    forward = call.place.forward
    return forward.subsystem if forward else "other"  # such as the gradient of a bias


@functools.lru_cache(maxsize=2**14)
def _named(name: str) -> str | None:
    name = short_name(name)
    return next((key for key, words in _BY_NAME.items() if re.search(words, name, re.I)), None)
