"""The checking mode: read lengths, indices and pages back, and name the first bad row."""

import torch
from torch import Tensor

from ..kernels.split_kv.operands import Cache


def checked(cache: Cache, batch: int) -> Cache:
    """The same cache. Its lengths come from the check, so a compiler cannot skip or delay that."""
    sizes = (batch, cache.k.shape[0], cache.k.shape[1], cache.capacity)
    return cache._replace(lengths=_checked_lengths(cache.k.device, *cache[2:], *sizes))


@torch.library.custom_op("labkit::checked_lengths", mutates_args=())
def _checked_lengths(
    device: torch.device, lengths: Tensor | None, extra: int, rows: Tensor | None,
    leftpad: Tensor | None, table: Tensor | None, batch: int, stores: int, size: int, capacity: int,
) -> Tensor:  # fmt: skip
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("check_bounds reads from the GPU, which a CUDA graph's capture forbids")
    found = torch.zeros(batch, dtype=torch.int32, device="cpu")
    if lengths is not None:
        room = f"a capacity of {capacity} less {extra} new tokens"
        found += _within("cache_seqlens", lengths, capacity - extra, room)
    if rows is not None:
        _within("cache_batch_idx", rows, stores - 1, f"{stores} cache rows")
    if leftpad is not None:
        _within("cache_leftpad", leftpad, found + extra, "the row's length")
    if table is not None:
        table = table.cpu()
        used = torch.arange(table.shape[1], device="cpu") * size < found[:, None] + extra
        for row, entry in (used & ((table < 0) | (table >= stores))).nonzero()[:1].tolist():
            raise IndexError(
                f"row {row}: entry {entry} of block_table (page_table) is {table[row, entry]}, "
                f"outside 0 to {stores - 1} ({stores} pages)"
            )
    return found.to(device)


_checked_lengths.register_fake(
    lambda device, *rest: torch.empty(rest[-4], dtype=torch.int32, device=device)
)


def _within(name: str, values: Tensor, most: Tensor | int, reason: str) -> Tensor:
    values = values.cpu()
    for row in ((values < 0) | (values > most)).nonzero()[:1, 0].tolist():
        limit = most[row] if isinstance(most, Tensor) else most
        raise IndexError(f"row {row}: {name} is {values[row]}, outside 0 to {limit} ({reason})")
    return values
