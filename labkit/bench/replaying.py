"""Find out whether a CUDA graph can stand in for some work."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..kernels.graphs import capture
from .nested import leaves
from .outcomes import WrongResult
from .samplers import Work


def replays_correctly(
    work: Work, check: Callable[[Any], Any], reset: Work, device: torch.device
) -> bool:
    """Whether `work` can be captured, and a replay then gives an output that passes `check`.

    A capture alone proves nothing. A kernel that is launched on another stream is left out of the
    graph in silence, and would seem to take no time. `reset` undoes what `work` does to its inputs.
    """
    try:
        reset()
        with _waiting_forbidden():  # the usual obstacle, found without a failed capture
            work()
        with torch.cuda.stream(torch.cuda.current_stream(device)):  # a failure leaves another set
            graph, output = capture(work, device, reset)
    except Exception:
        # A failed capture leaves the random generator unusable, until another capture has ended.
        capture(torch.zeros(1, device=device).neg_, device)
        return False

    tensors = [part.data for part in leaves(output, "").values() if isinstance(part, torch.Tensor)]
    copies = [tensor.clone() for tensor in tensors]
    for tensor in tensors:
        tensor.zero_()  # a kernel that was left out has run during the capture
    reset()
    graph.replay()
    try:
        check(output)
    except WrongResult:
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.copy_(copy)  # it may be a constant that the function keeps
        return False
    return True


def synchronises(work: Work, device: torch.device) -> bool:
    """Whether `work` waits for `device`, as `x.item()` does. A CUDA graph cannot hold that.

    On a GPU, `work` runs once. Elsewhere it does not run, and the answer is False.
    """
    if device.type != "cuda":
        return False
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return any("called a synchronizing" in str(warning.message) for warning in caught)


@contextlib.contextmanager
def _waiting_forbidden() -> Iterator[None]:
    """Inside, torch raises an error where the host would wait for the GPU, as in `x.item()`."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
