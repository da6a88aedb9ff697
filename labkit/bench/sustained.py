"""Time work that is long, or that should run without a pause, such as a whole model."""

from __future__ import annotations

import torch

from . import samplers
from .samplers import Work
from .timing import Timing, check_sample_count

_WARM_UP_US, _LONG_US = 0.1e6, 1e6
_INTERVAL_SAMPLES = 6


def time_sustained(
    work: Work,
    device: torch.device,
    *,
    clock: str = "device",
    calls: int = 1,
    samples: int | None = None,
    min_seconds: float = 0.15,
) -> Timing:
    """Run `work`, which is compiled already, back to back. A sample is its time over `calls`.

    Runs that end in the first 0.1 s are the warm-up. Then it takes exactly `samples`; or by default
    six, and more until `min_seconds`; but only two of work so long that those take a second.
    """
    check_sample_count(samples)
    clock = clock if device.type == "cuda" else "wall"
    sampler = samplers.make_sampler([work], device, clock, False, lambda: None)
    start = samplers.now_us()
    taken = [sampler()]
    while samplers.now_us() - start < _WARM_UP_US:
        taken = [sampler()]

    def enough() -> bool:
        if samples is not None:
            return len(taken) >= samples
        count, spent = len(taken), sum(taken)
        return spent >= 1e6 * min_seconds and count >= (
            2 if spent >= _LONG_US else _INTERVAL_SAMPLES
        )

    while not enough():
        taken.append(sampler())
    note = "back to back" + f"; {calls} calls a sample" * (calls > 1)
    return Timing(tuple(time / calls for time in taken), clock, "warm", note)
