"""A profile in brief: its time by subsystem, by region and by kernel."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import torch

from ...bench.samplers import Work
from ...hardware.specs import File
from ..counting.location import ModuleNames
from .gaps import exclusive_times
from .recording import Recording, checked_device, checked_file, record, save_trace
from .subsystems import SUBSYSTEMS, assign_subsystems


@dataclass(frozen=True)
class Breakdown:
    """Where the time of one run went. `kernel_breakdown` returns it."""

    subsystems_us: dict[str, float]  # each moment counts once; `idle` is the gaps in the trace
    regions_us: dict[str, float]  # the busy time of what each region launched, nested ones included
    kernels_us: dict[tuple[str, str], float]  # by subsystem and name, longest first
    wall_us: float  # of the profiled run, by the host's clock and not the trace's
    unprofiled_us: float  # of the same work without the profiler

    @property
    def total_us(self) -> float:
        """The length of the trace, idle time included."""
        return sum(self.subsystems_us.values())


def kernel_breakdown(
    work: Work,
    device: str | torch.device = "auto",
    *,
    model: torch.nn.Module | None = None,
    trace: File | None = None,
    overwrite: bool = False,
) -> Breakdown:
    """Profile `work`, and divide its time among subsystems, regions and kernels.

    Args:
        work: Takes no arguments. It runs once to warm up, thrice to be timed, and once profiled.
        device: Where it runs.
        model: Give this if its norms or cache are plain operators, as in transformers. Its modules'
            classes then name them.
        trace: A file for the Chrome trace, which is compressed if the name ends in `.gz`.
        overwrite: Whether `trace` may replace anything but an unedited trace from labkit.
    """
    device = checked_device(work, device)
    file = checked_file(trace, overwrite)
    work()
    recording = record(work, device, ModuleNames(model).names, shapes=False, runs=1)
    if file:
        save_trace(recording, file)
    return summarise(recording)


def summarise(recording: Recording) -> Breakdown:
    """Give each moment to one kernel, or to `idle`. Of two kernels, it goes to the earlier."""
    calls = recording.timeline.calls
    assign_subsystems(calls)
    call_of = {span: call for call in calls for span in call.work}
    subsystems = dict.fromkeys(SUBSYSTEMS, 0.0)
    regions: dict[str, float] = defaultdict(float)
    kernels: dict[tuple[str, str], float] = defaultdict(float)
    for span, time_us in exclusive_times(call_of):
        call = call_of[span]
        subsystem = call.subsystem if call.subsystem in SUBSYSTEMS else "other"
        subsystems[subsystem] += time_us
        kernels[subsystem, span.name] += time_us
        for name in call.place.regions:
            regions[name] += time_us
    subsystems["idle"] += max(0, recording.window.length - sum(subsystems.values()))
    longest_first = dict(sorted(kernels.items(), key=lambda item: -item[1]))
    times = recording.wall_us, recording.unprofiled_us
    return Breakdown(subsystems, dict(regions), longest_first, *times)
