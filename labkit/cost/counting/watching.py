"""Catch the work that passes no dispatcher: Triton kernels, CUDA graphs and other threads."""

from __future__ import annotations

import contextlib
import importlib.util
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from tqdm import TMonitor

GRAPHS = "the replay of a CUDA graph"
THREADS = "work in other threads"
OnLaunch = Callable[[Any, Sequence[Any], Mapping[str, Any]], None]


@contextlib.contextmanager
def replaced(owner: object, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def watching_unseen(unseen: set[str]) -> Iterator[None]:
    """Add to `unseen` if a graph is replayed, or if work is handed to another thread."""

    def noting(owner: type, name: str, what: str) -> contextlib.AbstractContextManager[None]:
        method = getattr(owner, name)

        def noted(*args: Any, **kwargs: Any) -> Any:
            if not isinstance(args[0], TMonitor):  # which only watches progress bars
                unseen.add(what)
            return method(*args, **kwargs)

        return replaced(owner, name, noted)

    with (
        noting(torch.cuda.CUDAGraph, "replay", GRAPHS),
        noting(threading.Thread, "start", THREADS),
        noting(ThreadPoolExecutor, "submit", THREADS),
    ):
        yield


@contextlib.contextmanager
def watching_triton(on_launch: OnLaunch) -> Iterator[None]:
    """Call `on_launch(kernel, args, kwargs)` at each `kernel[grid](*args, **kwargs)`."""
    if importlib.util.find_spec("triton") is None:
        yield
        return
    from triton.runtime.jit import KernelInterface

    from ...kernels import launcher

    subscript = KernelInterface.__getitem__

    def watcher(kernel: Any, args: Sequence[Any], kwargs: Any = None) -> None:
        while isinstance(kernel.fn, KernelInterface):  # under an autotuner
            kernel = kernel.fn
        with torch.utils._python_dispatch._disable_current_modes():
            on_launch(kernel, args, kwargs or {})

    def watched(kernel: Any, grid: Any) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            watcher(kernel, args, kwargs)
            with torch.utils._python_dispatch._disable_current_modes():
                return subscript(kernel, grid)(*args, **kwargs)

        return run

    launcher.watchers.append(watcher)  # labkit's own launcher does not use `kernel[grid]`
    try:
        with replaced(KernelInterface, "__getitem__", watched):
            yield
    finally:
        launcher.watchers.remove(watcher)
