"""Which keys a row has, and which worker reads them. The kernels must agree on both.

A *block* is BLOCK_N keys. In the balanced schedule, the blocks of all rows are laid end to end and
each worker takes an equal stretch, so a long row is shared by many and short rows share one.
"""

import triton
import triton.language as tl

COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)  # the interpreter runs no PTX


@triton.jit
def live_slots(b, lengths, rows, leftpad, extra, capacity, cache_rows):
    """The cache row, first live slot and end of row(s) `b`, and whether all are in range."""
    zero = (b * 0).to(tl.int32)
    length = zero if lengths is None else tl.load(lengths + b)
    first = zero if leftpad is None else tl.load(leftpad + b)
    valid = (length >= 0) & (length <= capacity - extra) & (first >= 0)
    row = b
    if rows is not None:
        row = tl.load(rows + b)
        valid = valid & (row >= 0) & (row < cache_rows)
    end = tl.where(valid, length, -extra) + extra
    return tl.where(valid, row, 0).to(tl.int64), tl.where(valid, tl.minimum(first, end), 0), end, valid


@triton.jit
def visible_blocks(first, end, reach, BLOCK_N: tl.constexpr):
    """The first slot within `reach` of the end, and the blocks from there. An empty row has one."""
    first = tl.maximum(first, end - reach)
    return first, tl.maximum(tl.cdiv(end - first, BLOCK_N), 1)


@triton.jit
def blocks_by_row(
    lengths, rows, leftpad, extra, capacity, cache_rows, batch, reach,
    BLOCK_B: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """[BLOCK_B] block counts, 0 past the batch."""
    every = tl.arange(0, BLOCK_B)
    b = tl.minimum(every, batch - 1)
    _, first, end, _ = live_slots(b, lengths, rows, leftpad, extra, capacity, cache_rows)
    return tl.where(every < batch, visible_blocks(first, end, reach, BLOCK_N)[1], 0)


@triton.jit
def stretch_start(worker, workers, total):
    """The first block of a worker. With fewer blocks than workers, the last workers get none."""
    busy = tl.minimum(workers, total)
    return tl.minimum(worker, busy) * total // busy


@triton.jit
def worker_of(block, workers, total):
    return ((block + 1) * tl.minimum(workers, total) - 1) // total
