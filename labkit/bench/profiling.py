"""torch's profiler, for one device."""

from __future__ import annotations

import os

import torch
from torch.profiler import ProfilerActivity, profile


def profiler_for(device: torch.device) -> profile:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints at every start and stop
    activities = [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * (device.type == "cuda")
    return profile(activities=activities, acc_events=True)
