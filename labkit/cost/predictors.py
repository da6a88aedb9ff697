"""Predict time from a list of operations: by formula, or by what a calibration measured.

An operation's time is the formula's, times a factor that is interpolated between measured shapes of
its kind. The sum is then corrected for what only a whole decoder shows: the caches that operations
share, the gaps between them, and the clock under a long load.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.optimize import nnls
from scipy.spatial.distance import cdist
from scipy.special import stdtrit

from ..hardware import DeviceSpec
from .calibration import Calibration
from .operations import Op, Workload, work_of

_SMOOTHING = 0.15  # in doublings of a size: nearer shapes than this differ mostly by noise
_GROUPS = {"matmul": 0, "tt_inner": 1, "tt_outer": 1, "prefill_attention": 2, "attention_16": 2}
_GROUPS |= {"attention_8": 3, "attention_4": 3}  # and one more for the rest
_PRIOR_WEIGHT = 0.4  # the scatter of whole decoders, over the likely size of a correction


class Prior:
    """A roofline for each operation, with a round figure for its launch."""

    def __init__(self, spec: DeviceSpec, dtype: torch.dtype) -> None:
        self.item, self.on_gpu = dtype.itemsize, spec.kind == "gpu"
        self.flops_us, self.bytes_us = 1e6 * spec.peak_tflops(dtype), 1e3 * spec.bandwidth_gb_s
        self._launch_us = 2.5 if self.on_gpu else 10.0

    def op_us(self, kind: str, sizes: tuple[int, ...]) -> float:
        flops, size, _ = work_of(kind, sizes, self.item)
        return self._launch_us + math.hypot(flops / self.flops_us, size / self.bytes_us)

    def total_us(self, ops: Sequence[Op]) -> float:
        return sum(calls * self.op_us(kind, sizes) for kind, sizes, calls in ops)

    def roofline_us(self, flops: float, size: float) -> float:
        return max(flops / self.flops_us, size / self.bytes_us)


def features(kind: str, sizes: tuple[int, ...]) -> list[float]:
    """Coordinates in which near shapes behave alike. Libraries treat a single row apart."""
    logs = [math.log2(size) if size else 0.0 for size in sizes]
    if kind == "matmul":
        return [logs[0] - (sizes[0] == 1), logs[1], logs[2], sizes[3]]
    if kind == "tt_inner":
        return [*logs[:3], _alignment(sizes[1]), _alignment(sizes[2]) / 2]
    if kind == "tt_outer":
        return [*logs, *(_alignment(size) / 2 for size in sizes[1:])]
    if "attention" in kind:
        rows, keys, heads, kv_heads, dim = logs
        parallel = rows + (heads if kind == "prefill_attention" else kv_heads)
        return [parallel, keys, (heads - kv_heads) / 4, 2 * dim, sizes[0] == 1]
    return logs


def _alignment(size: int) -> int:
    """Factors of two, up to six. Rows that 32 does not divide can take twice as long."""
    return min(6, (size & -size).bit_length() - 1)


class _Surface:
    """A smoothed linear radial-basis fit, which levels off past its data.

    SciPy's RBFInterpolator fits the same, but a call to it costs too much of a millisecond.
    """

    def __init__(self, points: Sequence[Sequence[float]], values: Sequence[float]) -> None:
        self._points, count = np.array(points, float), len(values)
        self._low, self._high = self._points.min(0), self._points.max(0)
        system = np.ones((count + 1, count + 1))
        system[:-1, :-1] = _SMOOTHING * np.eye(count) - cdist(self._points, self._points)
        system[-1, -1] = 0
        solution = np.linalg.solve(system, [*values, 0])
        self._weights, self._level = solution[:-1], solution[-1]

    def __call__(self, points: Sequence[Sequence[float]]) -> Any:
        inside = np.minimum(np.maximum(points, self._low), self._high)
        return self._level - cdist(inside, self._points) @ self._weights


class Fitted:
    def __init__(self, calibration: Calibration) -> None:
        self.prior = Prior(calibration.spec, calibration.dtype)
        found = defaultdict(list)
        for (kind, sizes, _), us in calibration.op_us.items():
            found[kind].append(
                (features(kind, sizes), math.log(us / self.prior.op_us(kind, sizes)))
            )
        self.surfaces = {kind: _Surface(*zip(*pairs, strict=True)) for kind, pairs in found.items()}
        seen = calibration.decoders
        self._corrections = {
            "ttft": self._correction([(o.workload.prefill(), o.ttft_us) for o in seen]),
            "tpot": self._correction([(o.workload.step(), o.tpot_us) for o in seen]),
        }
        self.longest_prefill_us = max(o.ttft_us for o in seen)
        rated = calibration.spec.tdp_w if calibration.spec.label != "PROJECTED" else None
        self._energy, self._most_watts = None, rated or math.inf
        terms = [
            _energy_terms(o.workload, o.tpot_us) / (o.watts * o.tpot_us / 1e6)
            for o in seen
            if o.watts
        ]
        if len(terms) >= 4:
            self._energy = nnls(np.array(terms), np.ones(len(terms)))[0]

    def time_us(self, phase: str, ops: Sequence[Op]) -> tuple[float, float, float]:
        """For "ttft" or "tpot", with the ends of a 95% prediction interval."""
        (weights, spread), (total, shares) = self._corrections[phase], self._summed(ops)
        value = total * math.exp(shares @ weights)
        return value, value / spread, value * spread

    def step_joules(self, workload: Workload, tpot_us: float) -> float | None:
        """A standing power, and a price for each byte, each FLOP and each integer unpacked."""
        if self._energy is None:
            return None
        return min(
            float(_energy_terms(workload, tpot_us) @ self._energy), self._most_watts * tpot_us / 1e6
        )

    def _summed(self, ops: Sequence[Op]) -> tuple[float, Any]:
        """The operations' times alone; and each group's share, with other things that matter."""
        by_kind = defaultdict(list)
        for op in ops:
            by_kind[op.kind].append(op)
        parts = [0.0] * 5
        for kind, own in by_kind.items():
            logs = [0.0] * len(own)
            if kind in self.surfaces:
                logs = self.surfaces[kind]([features(kind, op.sizes) for op in own]).tolist()
            for op, log in zip(own, logs, strict=True):
                parts[_GROUPS.get(kind, 4)] += (
                    op.calls * self.prior.op_us(kind, op.sizes) * math.exp(log)
                )
        total, launches = sum(parts), sum(op.calls for op in ops)
        others = [2, 4 * launches / total]  # a level, and a cost for each launch
        return total, np.array([part / total for part in parts] + others)

    def _correction(self, seen: Sequence[tuple[Sequence[Op], float]]) -> tuple[Any, float]:
        """Ridge regression. The interval is from the errors with each decoder left out in turn."""
        totals, shares = zip(*(self._summed(ops) for ops, _ in seen), strict=True)
        x, y = np.array(shares), np.log(np.array([us for _, us in seen]) / totals)
        solver = np.linalg.solve(x.T @ x + _PRIOR_WEIGHT**2 * np.eye(x.shape[1]), x.T)
        left_out = (y - x @ solver @ y) / (1 - np.diag(x @ solver))
        return solver @ y, math.exp(stdtrit(len(y) - 1, 0.975) * np.sqrt(np.mean(left_out**2)))


def _energy_terms(workload: Workload, tpot_us: float) -> Any:
    flops, size, _ = workload.totals(workload.step())
    bits = workload.settings.kv_bits
    unpacked = workload.kv_bytes(workload.cached) * 8 / bits * (bits < 16)
    return np.array([tpot_us / 1e6, size / 1e10, flops / 1e12, unpacked / 1e10])
