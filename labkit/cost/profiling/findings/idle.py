"""Findings about time in which the GPU computes nothing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ..calls import Call, Timeline, Wait
from ..gaps import Gap, cost_of_waits, starved_gaps, union_us
from ..subsystems import COMMUNICATION
from .finding import (
    Finding,
    duration,
    ranked_modules,
    some,
    time_of,
    where,
)

_LONGEST_LAUNCH_US = 1000  # a longer gap is not the cost of launching a kernel


def keep_the_gpu_fed(timeline: Timeline, spare_us: float | None) -> Iterator[Finding]:
    """Divide the gaps in which the GPU waited for the host among their three causes.

    `spare_us` is the idle time without the profiler, which itself slows the host.
    """
    starved = starved_gaps(timeline)
    traced_us = sum(gap.length for gap in starved)
    if not traced_us:
        return
    scale = 1 if spare_us is None else min(1, spare_us / traced_us)
    waits = [(wait, cost) for wait, cost in cost_of_waits(timeline, starved) if cost]
    yield from _remove_waits(waits, scale)
    scale *= 1 - sum(cost for _, cost in waits) / traced_us

    stalls = [gap for gap in starved if gap.length > _LONGEST_LAUNCH_US]
    if stalls:
        yield _end_stalls(timeline, stalls, scale)
    short = (gap for gap in starved if gap.length <= _LONGEST_LAUNCH_US)
    eager = (x for x in short if "GraphLaunch" not in timeline.launches[x.before.correlation].name)
    yield _capture_a_graph(timeline, scale * sum(gap.length for gap in eager), spare_us is None)


def _capture_a_graph(timeline: Timeline, idle_us: float, has_overhead: bool) -> Finding:
    kernels = sum(len(call.work) for call in timeline.calls)
    text = (
        f"The host sets the pace, so capture the work in a CUDA graph. The GPU waits "
        f"{duration(idle_us)} for the launches of its {kernels:,} kernels."
    )
    if has_overhead:
        text += " Some of that is the profiler's own cost."
    if any(wait.place.call for wait in timeline.waits):
        text += " A capture also needs the host's waits for the GPU to go."
    return Finding("graph", idle_us, text)


def _end_stalls(timeline: Timeline, stalls: Sequence[Gap], scale: float) -> Finding:
    longest = max(stalls, key=lambda gap: gap.length)
    middle = longest.start + longest.length / 2
    around = [mark for mark in timeline.marks if mark.start <= middle <= mark.end]
    inside = f", in {min(around, key=lambda mark: mark.length).name}" if around else ""
    idle_us = scale * sum(gap.length for gap in stalls)
    text = (
        f"The host does other work while the GPU has none, so overlap that work or shorten it. "
        f"That makes {some(len(stalls), 'gap')} of over a millisecond. "
        f"The longest takes {duration(longest.length)}{inside}."
    )
    return Finding("stall", idle_us, text)


def _remove_waits(waits: Sequence[tuple[Wait, float]], scale: float) -> Iterator[Finding]:
    costs = defaultdict(list)
    for (span, place), idle_us in waits:
        cause = place.call.operator if place.call else span.name
        costs[cause].append((place.module.name if place.module else None, idle_us))
    for cause, own in costs.items():
        modules = ranked_modules(own)
        text = (
            f"The host waits for the GPU at {cause} {where(modules)}, {some(len(own), 'time')}. "
            "The GPU then stands idle until the host has caught up. "
            "Keep the value on the GPU, or read it later."
        )
        yield Finding("wait", scale * sum(cost for _, cost in own), text, modules)


def overlap_communication(calls: Sequence[Call]) -> Iterator[Finding]:
    every = [span for call in calls for span in call.work]
    computing = [span for call in calls if call.subsystem != COMMUNICATION for span in call.work]
    alone_us = union_us(every) - union_us(computing)
    total_us = time_of(call for call in calls if call.subsystem == COMMUNICATION)
    text = (
        f"Overlap communication with computing. Of its {duration(total_us)}, nothing else runs for "
        f"{duration(alone_us)}. That includes waiting for slower ranks."
    )
    yield Finding("communication", alone_us, text)
