"""Merge the spans of each row, always in the same order, so that the bits never vary.

A program merges BLOCK_R results by BLOCK_C channels a turn. Maxima and denominators are kept apart:
a single log-sum-exp would lose the denominator's digits beside a huge maximum.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .softmax import INF, normalised, rescaled
from .spans import ENTRY_TAIL, blocks_by_row, workers_of

_SIZES = ["extra", "capacity", "cache_rows", "batch", "queries", "workers", "left", "heads"]


@triton.jit(
    do_not_specialize=_SIZES,
    do_not_specialize_on_alignment=["lengths", "rows", "leftpad"],
)
def combine_kernel(
    out, lse, workspace, lengths, rows, leftpad,
    extra, capacity, cache_rows, batch, queries, workers, left, heads,
    DIM: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_B: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_C: tl.constexpr,
    DEPENDENT: tl.constexpr,
):  # fmt: skip
    ENTRY: tl.constexpr = BLOCK_D + ENTRY_TAIL
    b, places = tl.program_id(2), tl.cast(queries, tl.int64) * heads
    d, s = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C), tl.arange(0, BLOCK_S)
    if DEPENDENT:
        gdc_launch_dependents()
    if BLOCK_B:  # `attend_kernel` has waited for whatever wrote the lengths, so this need not
        counts = blocks_by_row(
            lengths, rows, leftpad, extra, capacity, cache_rows, batch, left + queries,
            BLOCK_B, BLOCK_N,
        )  # fmt: skip
        first, spans = workers_of(b, workers, counts, BLOCK_B)
        slot, turns = first + b, tl.cdiv(queries * heads, tl.num_programs(0) * BLOCK_R)
        turns = tl.where(spans > 1, turns, 0)  # a row of one span has its result already
    else:
        slot, spans, turns = b * workers, workers, 1

    for turn in range(turns):
        place = (turn * tl.num_programs(0) + tl.program_id(0)) * BLOCK_R + tl.arange(0, BLOCK_R)
        real = place < places
        top = tl.full([BLOCK_R], -INF, tl.float32)
        weight = tl.zeros([BLOCK_R], tl.float32)
        total = tl.zeros([BLOCK_R, BLOCK_C], tl.float32)
        entry = workspace + ((slot + s) * places + place[:, None]) * ENTRY  # [R, S]
        entries = entry[:, :, None] + d
        for remaining in range(spans, 0, -BLOCK_S):
            if DEPENDENT:  # in the loop, or ptxas moves it ahead of the arithmetic above
                gdc_wait()
            there = real[:, None] & (s < remaining)
            totals = tl.load(entries, there[:, :, None], other=0.0)
            tops = tl.load(entry + BLOCK_D, there, other=-INF)
            weights = tl.load(entry + BLOCK_D + 1, there, other=0.0)
            top, share, decay = rescaled(top, tops)
            weight = weight * decay + tl.sum(share * weights, 1)
            total = total * decay[:, None] + tl.sum(share[:, :, None] * totals, 1)
            entry += BLOCK_S * places * ENTRY
            entries += BLOCK_S * places * ENTRY

        result, log_sum = normalised(total, top, weight)
        tl.store(out + (b * places + place)[:, None] * DIM + d, result, real[:, None] & (d < DIM))
        if lse is not None:  # noqa: SIM102 - the first test is at compile time
            if tl.program_id(1) == 0:
                tl.store(lse + b * places + place % heads * queries + place // heads, log_sum, real)
    if DEPENDENT and BLOCK_B:  # so that this kernel never ends before the one ahead
        gdc_wait()
