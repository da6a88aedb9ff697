"""The checking mode: read lengths, indices and pages back, and name the first bad row."""

from __future__ import annotations

import torch
from torch import Tensor

from ..kernels.split_kv.operands import Cache


def check_bounds(cache: Cache, batch: int) -> None:
    if cache.k.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("check_bounds reads from the GPU, which a CUDA graph's capture forbids")
    ends = torch.full((batch,), cache.extra, device="cpu")
    if cache.lengths is not None:
        room = f"a capacity of {cache.capacity} less {cache.extra} new tokens"
        ends += _within("cache_seqlens", cache.lengths, cache.capacity - cache.extra, room)
    if cache.rows is not None:
        _within("cache_batch_idx", cache.rows, len(cache.k) - 1, f"{len(cache.k)} cache rows")
    if cache.leftpad is not None:
        _within("cache_leftpad", cache.leftpad, ends, "the row's length")
    if cache.table is not None:
        table, pages = cache.table.cpu(), len(cache.k)
        used = torch.arange(table.shape[1], device="cpu") * cache.k.shape[1] < ends[:, None]
        for row, entry in (used & ((table < 0) | (table >= pages))).nonzero()[:1].tolist():
            raise IndexError(
                f"row {row}: entry {entry} of block_table (page_table) is {table[row, entry]}, "
                f"outside 0 to {pages - 1} ({pages} pages)"
            )


def _within(name: str, values: Tensor, most: Tensor | int, reason: str) -> Tensor:
    values = values.cpu()
    for row in ((values < 0) | (values > most)).nonzero()[:1, 0].tolist():
        limit = most[row] if isinstance(most, Tensor) else most
        raise IndexError(f"row {row}: {name} is {values[row]}, outside 0 to {limit} ({reason})")
    return values
