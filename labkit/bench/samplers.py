"""Take one timing sample, by the wall clock or by CUDA events. Times are in microseconds."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from ..hardware.device import last_cache_bytes, synchronize
from ..kernels.graphs import capture

Work = Callable[[], Any]
Sampler = Callable[[], float]
Span = Callable[[str], AbstractContextManager[None]]


def now_us() -> float:
    return time.perf_counter_ns() / 1e3


def wall_time_us(work: Work, device: torch.device) -> float:
    synchronize(device)
    start = now_us()
    work()
    synchronize(device)
    return now_us() - start


def cache_flusher(device: torch.device) -> Work:
    """Reads four times the last cache. Reading leaves no dirty lines for the timed code to pay."""
    size = 4 * (last_cache_bytes(device) or 2**26)
    return torch.ones(size // 4, dtype=torch.float32, device=device).sum


def make_sampler(
    calls: Sequence[Work], device: torch.device, clock: str, graph: bool, flush: Work | None,
    reset: Work = lambda: None,
) -> Sampler:  # fmt: skip
    """Time per call of running `calls` in order, after a flush or after a run that warms them.

    That untimed run undoes what other variants did to the caches. On a GPU it also keeps the
    device busy while the host submits the timed one, so launch latency stays out. `reset` comes
    before every run, and is not timed.
    """

    def run() -> None:
        for call in calls:
            call()

    timed = capture(run, device, reset)[0].replay if graph and clock == "device" else run

    def before() -> None:
        for step in (reset, flush) if flush else (reset, timed, reset):
            step()

    def by_wall() -> float:
        before()
        return wall_time_us(timed, device) / len(calls)

    def by_events() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with torch.cuda.device(device):
            before()
            start.record()
            timed()
            end.record()
        end.synchronize()
        return 1e3 * start.elapsed_time(end) / len(calls)

    return by_events if clock == "device" else by_wall


class SpanLog:
    """Marks where spans begin and end, without waiting for a GPU until they are read."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.marks: list[tuple[str, Any, Any]] = []

    @contextlib.contextmanager
    def span(self, name: str) -> Iterator[None]:
        start = self._stamp()
        yield
        self.marks.append((name, start, self._stamp()))

    def read(self) -> list[tuple[str, float]]:
        synchronize(self._device)
        on_gpu = self._device.type == "cuda"
        return [(name, 1e3 * a.elapsed_time(b) if on_gpu else b - a) for name, a, b in self.marks]

    def _stamp(self) -> Any:
        if self._device.type != "cuda":
            synchronize(self._device)
            return now_us()
        in_graph = torch.cuda.is_current_stream_capturing()
        event = torch.cuda.Event(enable_timing=True, external=in_graph)  # a node of the graph
        event.record()
        return event


def make_span_sampler(
    work: Callable[[Span], Any], device: torch.device
) -> Callable[[], list[tuple[str, float]]]:
    """Each call gives the name and time of every span that `work` opens, in place and warm."""
    log = SpanLog(device)

    def run() -> None:
        log.marks.clear()
        work(log.span)

    once = capture(run, device)[0].replay if device.type == "cuda" else run

    def sample() -> list[tuple[str, float]]:
        once()
        once()
        return log.read()

    return sample
