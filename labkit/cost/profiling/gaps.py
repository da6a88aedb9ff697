"""When the device was busy, and why it was idle in between."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .calls import Timeline, Wait
from .events import Span


class Gap(NamedTuple):
    """A stretch in which nothing ran."""

    start: float
    before: Span  # what ended it

    @property
    def length(self) -> float:
        return self.before.start - self.start


def union_us(spans: Iterable[Span]) -> float:
    """Return the time in which at least one of the spans ran."""
    return sum(time for _, time in exclusive_times(spans))


def length_us(timeline: Timeline) -> float:
    """Return the time from the start of the first kernel to the end of the last."""
    return union_us(timeline.work()) + sum(gap.length for gap in gaps(timeline.work()))


def exclusive_times(spans: Iterable[Span]) -> Iterator[tuple[Span, float]]:
    """Yield each span with the part of its time in which no earlier one ran."""
    now = -float("inf")
    for span in sorted(spans, key=lambda span: span.start):
        yield span, span.length if span.start >= now else max(0, span.end - now)
        now = max(now, span.end)


def gaps(spans: Iterable[Span]) -> Iterator[Gap]:
    ordered = sorted(spans, key=lambda span: span.start)
    ends = itertools.accumulate((span.end for span in ordered), max)
    for end, following in zip(ends, ordered[1:], strict=False):
        if following.start > end:
            yield Gap(end, following)


def starved_gaps(timeline: Timeline) -> list[Gap]:
    """Return the gaps that began before the host had finished launching what ended them."""
    found = []
    for gap in gaps(timeline.work()):
        launch = timeline.launches.get(gap.before.correlation)
        if launch is not None and launch.end > gap.start:
            found.append(gap)
    return found


def cost_of_waits(timeline: Timeline, starved: Sequence[Gap]) -> Iterator[tuple[Wait, float]]:
    """Yield each wait of the host with the idle time that it caused.

    Without a wait, the host would be ahead by the length of it. That lead would have covered the
    gaps up to its next wait.
    """
    launched = [timeline.launches[gap.before.correlation].start for gap in starved]
    ordered = sorted(zip(launched, (gap.length for gap in starved), strict=True))
    times = [time for time, _ in ordered]
    idle_before = [0.0, *itertools.accumulate(length for _, length in ordered)]
    ends = [wait.span.end for wait in timeline.waits] + [float("inf")]
    for wait, next_end in zip(timeline.waits, ends[1:], strict=True):
        first, last = (bisect.bisect_left(times, end) for end in (wait.span.end, next_end))
        yield wait, max(0, min(wait.span.length, idle_before[last] - idle_before[first]))
