"""Read a GPU's sensors while a workload keeps it busy."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from ..hardware.sensors import AVERAGING_SECONDS, UNITS, Sensors, SensorUnavailable
from ..kernels.graphs import capture
from ..results import Row
from .samplers import wall_time_us

_READING_INTERVAL_US = 50e3


def sensor_rows(
    variant: str, work: Callable[[], Any], device: torch.device, *, seconds: float = 0.5
) -> list[Row]:
    """Median utilisation, power, temperature and SM clock, replaying `work` from a CUDA graph."""
    try:
        sensors = Sensors(device)
    except SensorUnavailable as error:
        return [_missing(variant, name, str(error)) for name in UNITS]
    replay = capture(work, device)[0].replay
    replay()
    burst = math.ceil(_READING_INTERVAL_US / wall_time_us(replay, device))
    readings: dict[str, list[float]] = {name: [] for name in UNITS}
    faults: dict[str, str] = {}
    settled, reading = time.monotonic() + AVERAGING_SECONDS, False
    while not reading or time.monotonic() < settled + seconds:
        reading = time.monotonic() >= settled
        for _ in range(burst):
            replay()
        for name in UNITS if reading else ():
            try:
                readings[name].append(sensors.read(name))
            except SensorUnavailable as error:
                faults[name] = str(error)
        torch.cuda.synchronize(device)
    return [
        Row(variant, name, statistics.median(values), UNITS[name], n=len(values), samples=values)
        if values
        else _missing(variant, name, faults[name])
        for name, values in readings.items()
    ]


def _missing(variant: str, name: str, reason: str) -> Row:
    return Row(variant, name, unit=UNITS[name], status="unsupported", note=reason)
