"""A device's ceilings besides its caches: matmul rate, DRAM bandwidth and launch cost."""

from __future__ import annotations

import functools
import time
from dataclasses import replace
from typing import Any

import torch

from ..hardware.device import last_cache_bytes, runs_triton, using_tf32
from ..kernels.graphs import capture
from ..results import Row
from .outcomes import Unsupported, WrongResult, relative_error
from .probes import read_bandwidth
from .samplers import Work
from .timing import Timing, seconds_of, time_variants

PRECISIONS = {  # the dtype, and the relative error that a product may have
    "fp32": (torch.float32, 2e-5),  # which TF32 would miss
    "tf32": (torch.float32, 2e-3),
    "fp16": (torch.float16, 2e-3),
    "bf16": (torch.bfloat16, 1e-2),
    "fp8": (torch.float8_e4m3fn, 1e-2),
}
_FIRST_CAPABILITY = {"tf32": (8, 0), "bf16": (8, 0), "fp8": (8, 9)}
_LONG_S, _REST_S = 5e-4, 0.02


def matmul_work(precision: str, size: int, device: torch.device, zeros: bool = False) -> Work:
    """A checked product of two square matrices, unit normal or all zeros: 2 * size**3 FLOPs."""
    dtype, limit = PRECISIONS[precision]
    if device.type != "cuda" and precision in ("tf32", "fp8"):
        raise Unsupported(f"{precision} needs an NVIDIA GPU")
    first = _FIRST_CAPABILITY.get(precision, (0, 0))
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < first:
        raise Unsupported(f"this GPU has no native {precision}")
    if precision == "fp8" and size % 16:
        raise Unsupported("fp8 needs a size that 16 divides")
    a, b = torch.randn(2, size, size, device=device).to(dtype)
    one = torch.ones((), device=device)

    def work() -> torch.Tensor:
        if precision == "fp8":
            return torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16)
        with using_tf32(precision == "tf32"):
            return a @ b.T

    rows, columns = (x[:64].cpu().double() for x in (a, b))
    if not (error := relative_error(work()[:64, :64], rows @ columns.T)) < limit:
        raise WrongResult(f"the {precision} product is off by {error:.2g}")
    if zeros:
        a.zero_(), b.zero_()
    return work


def time_burst(work: Work, device: torch.device, **timing: Any) -> Timing:
    """On a GPU, long work rests before each call, so that the power limit never slows the clock."""
    work()
    if device.type != "cuda" or seconds_of(work, device) < _LONG_S:
        return time_variants({"": work}, device, **timing)[""]

    def rest() -> None:
        torch.cuda.synchronize(device)
        time.sleep(_REST_S)

    # The flush wakes the device, and keeps it busy while the host launches.
    return time_variants({"": work}, device, reset=rest, cache="cold", **timing)[""]


def dram_rows(device: torch.device, size: int | None = None, **timing: Any) -> list[Row]:
    """`bandwidth` of `read` and `copy`, by the whole device. A copy counts both directions."""
    caches = 16 if device.type == "cuda" else 4
    size = size or caches * (last_cache_bytes(device) or 2**26)
    source = torch.rand(size // 4, device=device)
    target = torch.empty_like(source)
    works: dict[str, Work] = {"copy": functools.partial(target.copy_, source)}
    if device.type == "cuda":  # a kernel, since a graph makes `copy_` a slower memcpy node
        works["copy"] = functools.partial(torch.neg, source, out=target)
    rows = []
    if runs_triton(device):
        rows.append(read_bandwidth(size, device, **timing))
    else:
        works = {"read": source.sum, **works}
    for name, found in time_variants(works, device, **timing).items():
        moved = source.nbytes * (1 + (name == "copy"))
        row = found.rate_row(name, "bandwidth", moved / 1e9, "GB/s")
        rows.append(replace(row, note=f"{source.nbytes} bytes"))
    return [
        replace(row, cache="cold" if size >= 4 * (last_cache_bytes(device) or 0) else "warm")
        for row in rows
    ]


def launch_rows(device: torch.device, **timing: Any) -> list[Row]:
    """`launch_cost` of a one-element torch op: `eager`; on CUDA, `op_in_graph` and `graph_replay`.

    The first and last are the host's time for one of many launches in a row. `in_graph` is the
    smallest kernel that the device can run, which is that op where there is no Triton.
    """
    word = torch.zeros(1, device=device)
    tick: Work = word.neg_
    host: dict[str, Any] = {"eager": [tick] * 128}
    times = {}
    if device.type == "cuda":
        least = tick
        if runs_triton(device):
            from ..kernels.probes import smallest

            least = functools.partial(smallest, word)
        graphs = {"in_graph": [least] * 1024, "op_in_graph": [tick] * 1024}
        times = time_variants(graphs, device, **timing)
        host["graph_replay"] = [capture(tick, device)[0].replay] * 128
    times |= time_variants(host, device, clock="wall", **timing)
    return [found.row(name, "launch_cost") for name, found in times.items()]
