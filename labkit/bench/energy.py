"""The energy of repeated work, from a counter and from sampled power, each kept apart."""

from __future__ import annotations

import functools
import itertools
import math
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from ..hardware.device import synchronize
from ..hardware.rapl import Rapl
from ..hardware.sensors import AVERAGING_SECONDS, Sensors, SensorUnavailable
from .samplers import Work

Series = Sequence[tuple[float, float]]  # seconds, and a reading
_POLL_SECONDS = 0.01
_SETTLE_SECONDS = 0.25
_LEAST_UPDATES = 4


@dataclass
class Draw:
    """Mean watts by method: `counter`, `power` and, apart from both, RAPL's `platform`."""

    seconds_a_call: float = math.nan
    watts: dict[str, float] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)  # for each method that gave nothing

    def joules(self, method: str) -> float | None:
        """Of one call."""
        return self.watts[method] * self.seconds_a_call if method in self.watts else None


def measure_draw(work: Work, device: torch.device, seconds: float = 2.0) -> Draw:
    """Repeat `work` for `seconds`, once the power has settled, while a thread reads the sensors."""
    draw = Draw()
    readers, settle = _readers(device, draw)
    if not readers:
        return draw
    series: dict[str, list[tuple[float, float]]] = {name: [] for name in readers}
    done = threading.Event()

    def poll() -> None:
        while not done.wait(_POLL_SECONDS):
            for name, read in list(readers.items()):
                try:
                    value = read()
                    series[name].append((time.perf_counter(), value))
                except SensorUnavailable as error:
                    draw.reasons[name] = str(error)
                    del readers[name]

    _repeat(work, device, settle)
    poller = threading.Thread(target=poll, daemon=True)
    poller.start()
    try:
        draw.seconds_a_call = _repeat(work, device, seconds)
    finally:
        done.set()
        poller.join()
    for name in readers:
        try:
            draw.watts[name] = (sampled_watts if name == "power" else counted_watts)(series[name])
        except SensorUnavailable as error:
            draw.reasons[name] = str(error)
    return draw


def counted_watts(series: Series) -> float:
    """From the counter's first update to its last, so that no part of a period is lost."""
    pairs = list(itertools.pairwise(series))
    if any(after[1] < before[1] for before, after in pairs):
        raise SensorUnavailable("the energy counter went backwards")
    updates = [after for before, after in pairs if after[1] > before[1]]
    if len(updates) < _LEAST_UPDATES:
        raise SensorUnavailable(f"the counter moved {len(updates)} times; use a longer window")
    (start, first), (end, last) = updates[0], updates[-1]
    return (last - first) / (end - start)


def sampled_watts(series: Series) -> float:
    if len(series) < _LEAST_UPDATES:
        raise SensorUnavailable(f"power was read {len(series)} times; use a longer window")
    if (mean := statistics.fmean(watts for _, watts in series)) <= 0:
        raise SensorUnavailable("the power sensor reads 0")
    return mean


def _repeat(work: Work, device: torch.device, seconds: float) -> float:
    """Seconds a call. Calls go in growing bursts, so that the device is seldom waited for."""
    synchronize(device)
    start, calls, burst = time.perf_counter(), 0, 1
    while True:
        for _ in range(burst):
            work()
        synchronize(device)
        calls += burst
        if (spent := time.perf_counter() - start) >= seconds:
            return spent / calls
        burst = max(1, min(4 * burst, int(0.05 * calls / spent)))


def _readers(device: torch.device, draw: Draw) -> tuple[dict[str, Callable[[], float]], float]:
    """What can be read, and how long it needs to settle. Sources and reasons go to `draw`."""
    readers: dict[str, Callable[[], float]] = {}
    settle = _SETTLE_SECONDS
    try:
        if device.type == "cpu":
            draw.reasons["power"] = "a CPU has no power sensor"
            rapl = Rapl()
            readers["counter"], draw.sources["counter"] = rapl.joules, "RAPL's package counters"
            if rapl.platform_joules() is not None:
                readers["platform"] = lambda: rapl.platform_joules() or 0.0
            return readers, settle
        sensors = Sensors(device)
    except SensorUnavailable as error:
        draw.reasons = dict.fromkeys(["counter", "power"], str(error)) | draw.reasons
        return {}, settle
    for method, name, source in (
        ("counter", "energy", "NVML's energy counter"),
        ("power", "instant_power", "NVML's power, integrated"),
        ("power", "power", "NVML's averaged power, integrated"),
    ):
        if method not in readers:
            try:
                sensors.read(name)
            except SensorUnavailable as error:
                draw.reasons[method] = str(error)
                continue
            draw.reasons.pop(method, None)
            readers[method], draw.sources[method] = functools.partial(sensors.read, name), source
            settle = AVERAGING_SECONDS if name == "power" else settle
    return readers, settle
