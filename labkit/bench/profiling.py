"""torch's profiler, for one device."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile


@contextlib.contextmanager
def tracing(device: torch.device) -> Iterator[list[Any]]:
    """Profile a `with` block on `device`. Afterwards, the list holds the Chrome trace's events."""
    events: list[Any] = []
    with chrome_trace(device) as texts:
        yield events
    events += json.loads(texts[0], strict=False)["traceEvents"]


@contextlib.contextmanager
def chrome_trace(
    device: torch.device, shapes: bool = False, all_threads: bool = False
) -> Iterator[list[str]]:
    """As `tracing`, but the list's one item is the whole trace as text."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints at every start and stop
    activities = [ProfilerActivity.CPU]
    if device.type == "cuda":
        activities.append(ProfilerActivity.CUDA)
    options: dict[str, Any] = {"activities": activities, "record_shapes": shapes}
    if all_threads:
        config = torch._C._profiler._ExperimentalConfig
        options["experimental_config"] = config(profile_all_threads=True)
    texts: list[str] = []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        with profile(**options) as profiler:
            yield texts
    with tempfile.TemporaryDirectory() as scratch:
        profiler.export_chrome_trace(f"{scratch}/trace.json")
        texts.append(Path(scratch, "trace.json").read_text("utf-8", "replace"))
