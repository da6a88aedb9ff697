"""Find the levels of a memory hierarchy in a curve of load latency against working set."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable
from typing import NamedTuple

_FLAT = 1.12  # the most that latency may vary along a plateau
_STEP = 1.22  # the least by which a level is slower than the one before
_LEAST_SPAN = 1.4  # of working sets; a shorter plateau is part of a slope


class Level(NamedTuple):
    latency: float  # the plateau's median
    first: int  # the smallest and largest working sets on the plateau
    last: int
    size: float | None  # where latency is halfway to the next level's; None for the last


def find_levels(curve: Iterable[tuple[int, float]]) -> list[Level]:
    """From (bytes, latency) pairs. A lone spike is ignored."""
    points = sorted(curve)
    times = [time for _, time in points]
    for at in range(1, len(points) - 1):
        points[at] = points[at][0], statistics.median(times[at - 1 : at + 2])

    plateaus: list[list[tuple[int, float]]] = []
    for run in _flat_runs(points):
        if plateaus and _median(run) < _STEP * _median(plateaus[-1]):
            plateaus[-1] += run
        else:
            plateaus.append(run)
    levels = []
    for at, run in enumerate(plateaus):
        size = None
        if at + 1 < len(plateaus):
            size = _crossing(points, run[-1][0], (_median(run) + _median(plateaus[at + 1])) / 2)
        levels.append(Level(_median(run), run[0][0], run[-1][0], size))
    return levels


def _flat_runs(points: list[tuple[int, float]]) -> list[list[tuple[int, float]]]:
    """The widest flat run, and those on either side of it."""
    start, stop, width = 0, 0, 0.0
    for i in range(len(points)):
        for j in range(i + 1, len(points) + 1):
            times = [time for _, time in points[i:j]]
            if max(times) > _FLAT * min(times):
                break
            if (span := points[j - 1][0] / points[i][0]) > width:
                start, stop, width = i, j, span
    if width < _LEAST_SPAN:
        return []
    return [*_flat_runs(points[:start]), points[start:stop], *_flat_runs(points[stop:])]


def _median(run: list[tuple[int, float]]) -> float:
    return statistics.median(time for _, time in run)


def _crossing(points: list[tuple[int, float]], start: int, latency: float) -> float:
    at = next(i for i, (size, time) in enumerate(points) if size > start and time >= latency)
    (small, fast), (large, slow) = points[at - 1 : at + 1]
    share = max(0.0, (latency - fast) / (slow - fast)) if slow > fast else 0.0
    return math.exp(math.log(small) + share * math.log(large / small))
