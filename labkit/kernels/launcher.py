"""Launch a Triton kernel without looking its arguments over again on every call."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.runtime import driver

from .shortcuts import Start, note_launch

_SMALL_SHARED = 48 * 1024  # Triton allows a kernel more than its own size only above this
watchers: list[Callable[[Any, Sequence[Any]], None]] = []  # told of each kernel and its arguments


class _Loaded(NamedTuple):
    """A compiled kernel on one GPU."""

    compiled: Any
    run: Callable[..., None]
    current_stream: Callable[[], int]
    resources: tuple[Any, ...]


_loaded: dict[Any, _Loaded] = {}


def launch(
    kernel: Any,
    grid: tuple[int, int, int],
    tensors: Sequence[Tensor | None],
    numbers: Sequence[float],
    constants: Sequence[Any],
    *,
    per_sm: int = 0,
    **options: Any,
) -> None:
    """The kernel's parameters are `tensors`, `numbers` and `constants`, in that order.

    It must not specialise on `numbers`, and must annotate any that can pass 2**31. A number that it
    does specialise on goes among the `constants`. `per_sm`, if not 0, keeps more programs than that
    off an SM, by asking for enough of its shared memory.
    """
    others = (*numbers, *constants)
    device = next(x for x in tensors if x is not None).device
    if device.type == "cuda":
        kinds = [x if x is None else (x.dtype, x.data_ptr() % 16 == 0) for x in tensors]
        key = (id(kernel), device.index, per_sm, *kinds, *constants, *options.values())
        if key not in _loaded:
            compiled = kernel.warmup(*tensors, *others, grid=grid, **options)
            _loaded[key] = _load(compiled, device, per_sm)
        start = _starter(kernel, _loaded[key], grid, others)
    else:
        start = functools.partial(_interpret, kernel, options, grid, others)
    note_launch(start, tensors)
    start(tensors)


def fix_cache_keys(*kernels: Any) -> None:
    """Hash kernels that share functions in one order, so that every process finds them on disk.

    Triton knows a kernel in its cache by a hash, which depends on what was hashed before it.
    """
    for kernel in kernels:
        getattr(kernel, "cache_key", None)  # which the interpreter's kernels lack


def _load(compiled: Any, device: torch.device, per_sm: int) -> _Loaded:
    run = compiled.run.__call__  # the first use of `run` loads the kernel, and so sets `function`
    if compiled.metadata.global_scratch_size:
        run = functools.partial(_with_scratch, run, device)
    current_stream = functools.partial(driver.active.get_current_stream, device.index)
    return _Loaded(compiled, run, current_stream, _resources(compiled, device, per_sm))


def _with_scratch(run: Callable[..., None], device: torch.device, *arguments: Any) -> None:
    """A kernel that makes TMA descriptors needs memory for them. The caller's allocator stays.

    A descriptor is written by an exchange, which compute-sanitizer counts as a read. Hence zeros.
    """

    def allocate(size: int, alignment: int, stream: int | None) -> Tensor:
        return torch.zeros(size, dtype=torch.uint8, device=device)

    context = contextvars.copy_context()
    context.run(triton.set_allocator, allocate)
    context.run(run, *arguments)


def _starter(kernel: Any, loaded: _Loaded, grid: Sequence[int], others: Sequence[Any]) -> Start:
    compiled, run, current_stream, resources = loaded
    x, y, z = grid
    fixed = (compiled.function, resources, None, None, None)  # Triton's hooks are left out

    def start(tensors: Sequence[Tensor | None]) -> None:
        for watcher in watchers:
            watcher(kernel, (*tensors, *others))
        run(x, y, z, current_stream(), *fixed, *tensors, *others)

    return start


def _interpret(
    kernel: Any, options: dict[str, Any],
    grid: Sequence[int], others: Sequence[Any], tensors: Sequence[Tensor | None],
) -> None:  # fmt: skip
    kernel[grid](*tensors, *others, **options)


def _resources(compiled: Any, device: torch.device, per_sm: int) -> tuple[Any, ...]:
    """Return the launch's metadata, with so much shared memory that only `per_sm` programs fit."""
    warps, blocks, shared, *rest = compiled.packed_metadata
    if per_sm and shared > _SMALL_SHARED:
        available = torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor
        shared = max(shared, available // (per_sm + 1) + 1024)
    return warps, blocks, shared, *rest
