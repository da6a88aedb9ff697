"""Findings about single operators that are far from their floors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from ....hardware import DeviceSpec
from ..calls import Call
from ..floors import (
    ATTENTION_REACHES,
    KERNEL_REACHES,
    SHORTEST_KERNEL_US,
    call_floor,
    floor_of,
    lacks_tensor_cores,
    product_dtype,
)
from .finding import (
    Finding,
    duration,
    ranked_modules,
    some,
    time_of,
    where,
)

_ALIGNMENT = 16  # bytes, of each row of a matrix, for the tensor cores' fast loads


def slow_kernels(calls: Sequence[Call], spec: DeviceSpec | None) -> Iterator[Finding]:
    """Single operators that are far from their floors, each with its cause where that shows."""
    slow = defaultdict(list)
    for call in calls:
        floor = call_floor(call, spec)
        if floor is None or not call.operations:
            continue
        kind, advice = _diagnosis(call)
        if kind == "precision":
            floor = floor_of(call.operations, spec, tf32=True) or floor
        reaches = ATTENTION_REACHES if call.subsystem == "attention" else KERNEL_REACHES
        after_us = max(floor.us / reaches, SHORTEST_KERNEL_US)
        if call.time_us > after_us * (2 if kind == "kernel" else 1):
            slow[kind, advice].append((call, floor.us, call.time_us - after_us))
    for (kind, advice), own in slow.items():
        modules = ranked_modules((call.module, saving) for call, _, saving in own)
        time = duration(time_of(call for call, _, _ in own))
        floors = duration(sum(floor_us for _, floor_us, _ in own))
        calls_there = f"{some(len(own), 'call')} {where(modules)}"
        text = f"{advice} Over {calls_there}, it takes {time}, where the floor is {floors}."
        yield Finding(kind, sum(saving for _, _, saving in own), text, modules)


def _diagnosis(call: Call) -> tuple[str, str]:
    for product in call.operations or ():
        if product.operator not in ("mm", "addmm", "bmm", "baddbmm"):
            continue
        dtype = product_dtype(product)
        if dtype == torch.float32 and lacks_tensor_cores(call):
            advice = "Allow TF32, or use bfloat16. Matmuls in float32 leave the tensor cores idle."
            return "precision", advice
        for matrix in (*product.inputs[-2:], *product.outputs):
            pitch = max(matrix.stride[-2:])
            multiple = _ALIGNMENT // matrix.dtype.itemsize
            if pitch % multiple and min(product.outputs[0].shape[-2:]) > 1:
                padded = pitch + -pitch % multiple
                cause = (
                    f"A matmul whose width is no multiple of {multiple} wastes the tensor cores."
                )
                return "shape", f"Pad the width of {pitch} to {padded}. {cause}"
    return "kernel", f"Look for a better kernel for {call.operator}, or give it more work a call."
