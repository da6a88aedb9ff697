"""Merge the spans of each row, always in the same order, so that the bits never vary.

A program merges BLOCK_R results by BLOCK_C channels. The maxima and denominators are kept apart:
a single log-sum-exp would lose the denominator's digits beside a huge maximum.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .attend import normalised
from .spans import blocks_by_row, worker_of

_INF = tl.constexpr(float("inf"))


@triton.jit(
    do_not_specialize=["extra", "capacity", "cache_rows", "batch", "queries", "workers", "left"],
    do_not_specialize_on_alignment=["lengths", "rows", "leftpad"],
)
def combine_kernel(
    out, lse, workspace, lengths, rows, leftpad,
    extra, capacity, cache_rows, batch, queries, workers, left,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_B: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_C: tl.constexpr,
    DEPENDENT: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    b, places = tl.program_id(2), tl.cast(queries, tl.int64) * HEADS
    place = tl.program_id(0) * BLOCK_R + tl.arange(0, BLOCK_R)
    d = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    real = place < places
    if BLOCK_B:  # `attend_kernel` has waited for whatever wrote the lengths, so this need not
        counts = blocks_by_row(
            lengths, rows, leftpad, extra, capacity, cache_rows, batch, left + queries,
            BLOCK_B, BLOCK_N,
        )  # fmt: skip
        every, all_blocks = tl.arange(0, BLOCK_B), tl.sum(counts)
        first = worker_of(tl.sum(tl.where(every < b, counts, 0)), workers, all_blocks)
        last = worker_of(tl.sum(tl.where(every <= b, counts, 0)) - 1, workers, all_blocks)
        slot, spans = first + b, last - first + 1
    else:
        slot, spans = b * workers, workers

    top = tl.full([BLOCK_R], -_INF, tl.float32)
    weight = tl.zeros([BLOCK_R], tl.float32)
    total = tl.zeros([BLOCK_R, BLOCK_C], tl.float32)
    s = tl.arange(0, BLOCK_S)
    entry = workspace + ((slot + s) * places + place[:, None]) * (BLOCK_D + 8)  # [R, S]
    entries = entry[:, :, None] + d
    if DEPENDENT and EARLY == 1:
        gdc_launch_dependents()
    for remaining in range(spans, 0, -BLOCK_S):
        if DEPENDENT:  # in the loop, or ptxas moves it ahead of the arithmetic above
            gdc_wait()
            if EARLY == 2:
                gdc_launch_dependents()
        there = real[:, None] & (s < tl.where(spans > 1, remaining, 0))
        totals = tl.load(entries, there[:, :, None], other=0.0)
        tops = tl.load(entry + BLOCK_D, there, other=-_INF)
        weights = tl.load(entry + BLOCK_D + 1, there, other=0.0)
        new_top = tl.maximum(top, tl.max(tops, 1))
        shift = tl.where(new_top == -_INF, 0.0, new_top)
        share, decay = tl.exp2(tops - shift[:, None]), tl.exp2(top - shift)
        top, weight = new_top, weight * decay + tl.sum(share * weights, 1)
        total = total * decay[:, None] + tl.sum(share[:, :, None] * totals, 1)
        entry += BLOCK_S * places * (BLOCK_D + 8)
        entries += BLOCK_S * places * (BLOCK_D + 8)

    if spans > 1:  # otherwise the result is already there
        result, log_sum = normalised(total, top, weight)
        tl.store(out + (b * places + place)[:, None] * DIM + d, result, real[:, None] & (d < DIM))
        if lse is not None:  # noqa: SIM102 - the first test is at compile time
            if tl.program_id(1) == 0:
                tl.store(lse + b * places + place % HEADS * queries + place // HEADS, log_sum, real)
