"""What is most worth doing about a profile, and the time that each thing could save."""

from __future__ import annotations

from dataclasses import replace

from ....hardware import DeviceSpec
from ..calls import Timeline
from ..gaps import length_us, union_us
from .chains import pointwise_chains
from .finding import Finding, duration
from .fusion import fuse_attention, fuse_chains, fuse_optimizer, unfused_attention
from .idle import keep_the_gpu_fed, overlap_communication
from .kernels import slow_kernels

__all__ = ["Finding", "duration", "find"]

_LEAST_SHARE = 0.01  # of the whole time, for a saving to be worth a finding


def find(timeline: Timeline, spec: DeviceSpec | None, unprofiled_us: float | None) -> list[Finding]:
    """Return every finding that could save a hundredth of the time, the largest first."""
    calls = timeline.calls
    working_us = union_us(timeline.work())
    total_us = unprofiled_us or length_us(timeline)
    attention = unfused_attention(calls)
    in_attention = {call for stretch in attention for call in stretch}
    chains = list(pointwise_chains(call for call in calls if call not in in_attention))
    found = [*fuse_chains(chains), *fuse_attention(attention, spec), *fuse_optimizer(calls)]
    if timeline.on_gpu:
        explained = in_attention.union(*chains)
        found += slow_kernels([call for call in calls if call not in explained], spec)
        found += overlap_communication(calls)
    if working_us > total_us:  # on a CPU, the profiler's cost lies within the operators' times
        found = [replace(x, saving_us=x.saving_us * total_us / working_us) for x in found]
    if timeline.on_gpu:
        spare_us = None if unprofiled_us is None else max(0, unprofiled_us - working_us)
        found += keep_the_gpu_fed(timeline, spare_us)

    worthwhile = []
    for finding in sorted(found, key=lambda finding: -finding.saving_us):
        if finding.saving_us > _LEAST_SHARE * total_us:
            share = min(1, finding.saving_us / total_us)
            saving = f"It could save {duration(finding.saving_us)}, or {share:.0%} of the time."
            worthwhile.append(replace(finding, text=f"{finding.text} {saving}"))
    return worthwhile
