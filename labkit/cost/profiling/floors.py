"""The least time that a call could take on a device."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...hardware import DeviceSpec
from ..counting import Operation
from .calls import Call

# The share of a data sheet's roof that a good kernel reaches. cuBLAS has 0.8 on an H100.
KERNEL_REACHES = 0.8
ATTENTION_REACHES = 0.5
SHORTEST_KERNEL_US = 3.0  # no floor is reached in less
_WITHOUT_TENSOR_CORES = re.compile(r"sgemm|simt|ffma")  # in the name of a float32 kernel
_OVER_A_LINK = re.compile(r"Memcpy (HtoD|DtoH|PtoP)")


class Floor(NamedTuple):
    us: float
    limit: str | None  # memory or compute; None for a view, which needs neither


def call_floor(call: Call, spec: DeviceSpec | None) -> Floor | None:
    """A copy to or from the host has no floor, since the table has no figure for that link."""
    if call.operations is None or any(_OVER_A_LINK.match(span.name) for span in call.work):
        return None
    return floor_of(call.operations, spec, tf32=not lacks_tensor_cores(call))


def lacks_tensor_cores(call: Call) -> bool:
    return any(_WITHOUT_TENSOR_CORES.search(span.name) for span in call.work)


def floor_of(operations: Sequence[Operation], spec: DeviceSpec | None, tf32: bool) -> Floor | None:
    """Return None without a device, or if it has no peak for the precision of a product."""
    if spec is None:
        return None
    compute_us = 0.0
    for operation in operations:
        if operation.flops:
            peak = peak_tflops(operation, spec, tf32)
            if peak is None:
                return None
            compute_us += operation.flops / peak / 1e6
    memory_us = sum(operation.bytes or 0 for operation in operations) / spec.bandwidth_gb_s / 1e3
    if compute_us > memory_us:
        return Floor(compute_us, "compute")
    return Floor(memory_us, "memory" if memory_us else None)


def main_peak_tflops(calls: Sequence[Call], spec: DeviceSpec | None) -> float | None:
    """Return the peak under which most of the FLOPs lie."""
    flops_under: dict[float | None, float] = defaultdict(float)
    for call in calls:
        for operation in call.operations or ():
            if spec and operation.flops:
                peak = peak_tflops(operation, spec, tf32=not lacks_tensor_cores(call))
                flops_under[peak] += operation.flops
    return max(flops_under, key=lambda peak: flops_under[peak], default=None)


def peak_tflops(operation: Operation, spec: DeviceSpec, tf32: bool) -> float | None:
    dtype = product_dtype(operation)
    precision = spec.precision(dtype, tf32=tf32) if dtype else None
    return getattr(spec, f"{precision}_tflops") if precision else None


def product_dtype(operation: Operation) -> torch.dtype | None:
    """The narrowest among its matrices, since scales and sums are kept wider than products."""
    tensors = (*operation.inputs, *operation.outputs)
    dtypes = [x.dtype for x in tensors if x.dtype.is_floating_point and len(x.shape) > 1]
    dtypes = dtypes or [x.dtype for x in tensors if x.dtype.is_floating_point]
    return min(dtypes, key=lambda dtype: dtype.itemsize, default=None)
