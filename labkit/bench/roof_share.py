"""How near a timed call comes to the roofline of its device."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from ..errors import Unsupported
from ..hardware.specs import DTYPE_PRECISIONS
from ..results import Row
from .ceilings import dram_rows, matmul_work, present_spec, time_burst
from .outcomes import failure_row, unsupported_on_error
from .sweep import remembered
from .timing import Timing

_MATMUL_SIDES = {"cuda": 8192, "cpu": 512}
_OTHER_MATMUL_SIDE = 2048


class Roof:
    """A GPU in the table has its data sheet's roof. Any other device's is measured, once.

    A CPU's data sheet is not used, because it assumes every core. `timing` goes to `time_variants`.
    """

    def __init__(self, device: torch.device, **timing: Any) -> None:
        self._device = device
        self._timing = timing
        self._spec = None
        if device.type == "cuda":
            spec, why_not_rated = present_spec(device, None)
            self._spec = None if why_not_rated else spec
        self._peak_tflops = remembered(self._find_peak_tflops)
        self._gb_s = remembered(self._find_gb_s)

    def rows(
        self,
        variant: str,
        timing: Timing,
        flops: float | None,
        moved_bytes: float | None,
        dtype: torch.dtype | None,
    ) -> Iterator[Row]:
        """Yield the rates of a call, and `share_of_roof`: the least time possible over its own."""
        if flops:
            yield timing.rate_row(variant, "flop_rate", flops / 1e12, "TFLOP/s")
        if moved_bytes:
            yield timing.rate_row(variant, "bandwidth", moved_bytes / 1e9, "GB/s")
        try:
            least_seconds, note = self._floor(flops, moved_bytes, dtype)
        except (Unsupported, torch.OutOfMemoryError) as error:
            yield failure_row(variant, "share_of_roof", error)
        else:
            share = timing.rate_row(variant, "share_of_roof", least_seconds, "")
            yield replace(share, note=note, better="higher")

    def _floor(
        self, flops: float | None, moved_bytes: float | None, dtype: torch.dtype | None
    ) -> tuple[float, str]:
        """The least seconds that the work can take, and the ceiling that sets them, in words."""
        source = "the measured" if self._spec is None else "the data sheet's"
        floors = []
        if flops:
            precision = self._precision(dtype)
            peak = self._peak_tflops(precision)
            words = f"{source} {precision} peak of {_figure(peak)} TFLOP/s"
            floors.append((flops / 1e12 / peak, words))
        if moved_bytes:
            words = f"{source} memory bandwidth of {_figure(self._gb_s())} GB/s"
            floors.append((moved_bytes / 1e9 / self._gb_s(), words))
        return max(floors)

    def _precision(self, dtype: torch.dtype | None) -> str:
        if dtype not in DTYPE_PRECISIONS:
            raise Unsupported(f"there is no peak rate for inputs of {dtype}")
        is_tf32 = dtype == torch.float32 and uses_tf32(self._device)
        return "tf32" if is_tf32 else DTYPE_PRECISIONS[dtype]

    def _find_peak_tflops(self, precision: str) -> float:
        if self._spec is not None:
            if peak := getattr(self._spec, f"{precision}_tflops"):
                return peak
            raise Unsupported(f"{self._spec.key} has no native {precision}")
        side = _MATMUL_SIDES.get(self._device.type, _OTHER_MATMUL_SIDE)
        with unsupported_on_error(self._device):
            work = matmul_work(precision, side, self._device)
            burst = time_burst(work, self._device, **self._timing)
        return 2 * side**3 / 1e6 / min(burst.samples_us)  # a ceiling, so the best counts

    def _find_gb_s(self) -> float:
        if self._spec is not None:
            return self._spec.bandwidth_gb_s
        return max(row.value or 0 for row in dram_rows(self._device, **self._timing))


def uses_tf32(device: torch.device) -> bool:
    """Whether torch may now round the operands of a float32 matmul on `device` to TF32."""
    return device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
