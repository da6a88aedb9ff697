"""The energy of a decoded token at each of four levels, and the best that can be had."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ..bench.energy import Draw
from ..hardware import DeviceSpec
from .estimates import Energy
from .predictors import Prior

_LARGE_GAP = 1.15


def missing(reason: str) -> Energy:
    return Energy(None, None, None, "", reason)


def by_formula(
    spec: DeviceSpec, prior: Prior, work: tuple[float, float] | None, rows: int, label: str
) -> Energy:
    """Level 1. Arithmetic at its peak draws half of the rated power, and so does traffic."""
    if spec.tdp_w is None or work is None:
        return missing(f"{spec.key} has no tdp_w" if work else "the step's count is incomplete")
    busy_us = work[0] / prior.flops_us + work[1] / prior.bytes_us
    return Energy(
        spec.tdp_w / 2 * busy_us / 1e6 / rows, 1, label, "FLOPs and bytes, priced from the TDP"
    )


def by_sensors(draw: Draw, idle: Draw, tokens: int) -> dict[int, Energy]:
    """Levels 3 and 4, where a call makes `tokens`. Each has its own sensor's idle power."""
    note, watts = "", [draw.watts[name] for name in ("counter", "power") if name in draw.watts]
    if watts and max(watts) > _LARGE_GAP * min(watts):
        note = f"the counter gives {watts[0]:.0f} W, and sampled power {watts[1]:.0f} W"
    if "platform" in draw.watts:
        note = f"the whole platform drew {draw.watts['platform']:.0f} W"
    levels = {}
    for level, name in ((3, "power"), (4, "counter")):
        if (joules := draw.joules(name)) is None:
            levels[level] = missing(draw.reasons[name])
            continue
        above = None
        if name in idle.watts:
            above = (joules - idle.watts[name] * draw.seconds_a_call) / tokens
        levels[level] = Energy(joules / tokens, level, "MEASURED", draw.sources[name], note, above)
    return levels


def best_of(levels: Mapping[int, Energy], highest: int) -> Energy:
    notes: list[str] = []
    for level in range(highest, 0, -1):
        if (found := levels[level]).level:
            return replace(found, note="; ".join(filter(None, [*notes, found.note])))
        notes.append(f"level {level}: {found.note}")
    return missing("; ".join(notes))
