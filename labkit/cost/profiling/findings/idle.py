"""Findings about time in which the GPU computes nothing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ..calls import Call, Timeline
from ..gaps import cost_of_waits, starved_gaps, union_us
from ..subsystems import COMMUNICATION
from .finding import (
    Finding,
    duration,
    ranked_modules,
    some,
    time_of,
    where,
)


def capture_a_graph(timeline: Timeline, spare_us: float | None) -> Iterator[Finding]:
    """`spare_us` is the idle time without the profiler, which itself slows the host."""
    starved = starved_gaps(timeline)
    launches = [timeline.launches[gap.before.correlation] for gap in starved]
    pairs = zip(starved, launches, strict=True)
    idle_us = sum(gap.length for gap, launch in pairs if "GraphLaunch" not in launch.name)
    if spare_us is not None:
        idle_us = min(idle_us, spare_us)
    idle_us -= sum(cost for _, cost in cost_of_waits(timeline))  # those are findings of their own
    kernels = sum(len(call.work) for call in timeline.calls)
    text = (
        f"The host sets the pace, so capture the work in a CUDA graph. The GPU waits "
        f"{duration(idle_us)} for the launches of its {kernels:,} kernels."
    )
    if spare_us is None:
        text += " Some of that is the profiler's own cost."
    if any(wait.place.call for wait in timeline.waits):
        text += " A capture also needs the host's waits for the GPU to go."
    yield Finding("graph", idle_us, text)


def remove_waits(timeline: Timeline, spare_us: float | None) -> Iterator[Finding]:
    costs = defaultdict(list)
    for wait, idle_us in cost_of_waits(timeline):
        if idle_us:
            costs[wait.place.call.operator if wait.place.call else wait.span.name].append(
                (wait.place.module.name if wait.place.module else None, idle_us)
            )
    for cause, own in costs.items():
        idle_us = sum(cost for _, cost in own)
        modules = ranked_modules(own)
        text = (
            f"The host waits for the GPU at {cause} {where(modules)}, "
            f"{some(len(own), 'time')}. The GPU then stands idle until the host has caught up. "
            "Keep the value on the GPU, or read it later."
        )
        yield Finding(
            "wait", idle_us if spare_us is None else min(idle_us, spare_us), text, modules
        )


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
