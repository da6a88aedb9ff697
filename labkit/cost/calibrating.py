"""Take a calibration's measurements: operations alone, then a few made-up decoders whole."""

from __future__ import annotations

import itertools
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from ..bench.energy import measure_draw
from ..bench.sustained import time_sustained
from ..decoder import Decoder
from ..decoder.settings import KV_BYTES, Settings
from ..hardware import DeviceSpec
from ..hardware.device import device_name, last_cache_bytes
from .calibration import Calibration, Observation
from .generation import start_generation
from .op_timing import OpTimer
from .operations import Op, Workload, work_of
from .predictors import Prior
from .scope import LAYOUTS, Scope, draw_workload

# Of `Scope.shapes`. A kind that is not here gets the least.
_SHARES = {"matmul": 1, "tt_inner": 0.25, "tt_outer": 0.35, "attention_16": 0.15}
_SHARES |= dict.fromkeys(["attention_8", "attention_4", "prefill_attention", "route"], 0.1)
_LEAST_SHARE, _LEAST_SHAPES = 0.06, 6
_LONGEST_OP_US, _LONGEST_PREFILL_US = 5e3, 60e3  # by the prior, which is near the roofline
_DRAWS_A_SHAPE = 3
_TRIES, _ENERGY_SECONDS = 60, 0.7
# A step that the cache dominates, a short dense prefill, a long one. One round reads the sensors.
_CORNERS = ("cache", "", "short", "", "cache", "", "long", "", "cache", "", "short", "", "", "")


def measure_calibration(
    spec: DeviceSpec, dtype: torch.dtype, scope: Scope, device: torch.device, seed: int
) -> Calibration:
    start, rng, prior = time.perf_counter(), random.Random(seed), Prior(spec, dtype)
    room = torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else 2**31
    pool = min(
        room // 4, 2**31 if device.type == "cuda" else 2 * (last_cache_bytes(device) or 2**26)
    )
    pool = max(pool - pool % 2**20, 2**25)
    chosen = choose_ops(rng, scope, prior, pool)
    op_us = OpTimer(pool, dtype, device).time_us(chosen, lambda op: prior.op_us(op.kind, op.sizes))
    decoders = [
        _observe(workload, dtype, device, at < len(_CORNERS))
        for at, workload in enumerate(choose_decoders(rng, scope, prior, room))
    ]
    about = {"device": device_name(device), "torch": str(torch.__version__), "seed": seed}
    about["seconds"] = round(time.perf_counter() - start, 1)
    return Calibration(spec, dtype, scope, op_us, decoders, about)


def choose_ops(rng: random.Random, scope: Scope, prior: Prior, most_bytes: int) -> list[Op]:
    """From made-up workloads, so that the shapes lie where real ones do. Most are from steps."""
    found: dict[str, dict[Op, None]] = defaultdict(dict)
    for at in range(_DRAWS_A_SHAPE * scope.shapes):
        workload = draw_workload(rng, scope, prior.item, any_layout=at % 2 == 0)
        for kind, sizes, _ in workload.prefill() if at % 3 == 0 else workload.step():
            quota = max(_LEAST_SHAPES, _SHARES.get(kind, _LEAST_SHARE) * scope.shapes)
            compiles = kind == "attention_16" and at % 2 == 0 and sizes[2:] not in LAYOUTS
            fits = work_of(kind, sizes, prior.item)[1] <= most_bytes
            if (
                len(found[kind]) < quota
                and fits
                and not compiles
                and prior.op_us(kind, sizes) < _LONGEST_OP_US
            ):
                found[kind][Op(kind, sizes)] = None
    return [op for ops in found.values() for op in ops]


def choose_decoders(
    rng: random.Random, scope: Scope, prior: Prior, room: int
) -> Iterator[Workload]:
    """Free draws, and between them the corners that free draws seldom reach."""
    precisions = itertools.cycle(KV_BYTES)
    for corner in itertools.islice(itertools.cycle(_CORNERS), scope.decoders):
        (narrow, _), (_, rows), (short, long) = scope.hidden, scope.batch_size, scope.context
        ranges: dict[str, Any] = {
            "cache": {
                "hidden": (narrow, 2 * narrow),
                "batch_size": (rows // 2, rows),
                "context": (long // 6, long // 3),
            },
            "short": {"batch_size": (1, 3), "context": (short, 4 * short)},
            "long": {"context": (long // 4, long)},
        }.get(corner, {})
        part = replace(
            scope, **{name: _within(ends, getattr(scope, name)) for name, ends in ranges.items()}
        )
        drawn = [draw_workload(rng, part, prior.item, any_layout=False) for _ in range(_TRIES)]
        if corner:
            plain = Settings(kv_bytes=next(precisions) if corner == "cache" else 2)
            drawn = [replace(w, settings=plain) for w in drawn]
        if corner == "cache" or not prior.on_gpu:  # a CPU's layers cost the same however many
            layers = 6 if prior.on_gpu else 3
            drawn = [replace(w, architecture=replace(w.architecture, layers=layers)) for w in drawn]
        limit = _LONGEST_PREFILL_US * (3 if corner else 1)
        times = {w: prior.total_us(w.prefill()) for w in drawn if w.peak_bytes() < room}
        if not times:
            raise ValueError("the scope's decoders do not fit this device; choose a smaller scope")
        quick = [w for w in times if times[w] < limit] or [min(times, key=times.__getitem__)]
        yield max(quick, key=times.__getitem__) if corner == "long" else quick[0]


def _within(ends: tuple[int, int], outer: tuple[int, int]) -> Any:
    return tuple(min(max(end, outer[0]), outer[1]) for end in ends)


def _observe(
    workload: Workload, dtype: torch.dtype, device: torch.device, energy: bool
) -> Observation:
    sizes = workload.batch_size, workload.context, workload.new_tokens
    decoder = Decoder(workload.architecture, **vars(workload.settings), dtype=dtype, device=device)
    run = start_generation(decoder, *sizes)
    ttft = time_sustained(run.prefill, device, samples=3).median_us
    tpot = time_sustained(run.decode, device, calls=run.steps, samples=3).median_us
    watts = measure_draw(run.decode, device, _ENERGY_SECONDS).watts if energy else {}
    return Observation(workload, ttft, tpot, watts.get("counter", watts.get("power")))
