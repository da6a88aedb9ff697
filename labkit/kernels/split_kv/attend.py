"""Attention of one tile of queries over one span of keys, by the online softmax.

The grid is (head groups x query tiles, workers, rows). Packed, a tile holds the query heads of one
KV head, token by token, so every key and value is read from DRAM once: 2 * keys * Hkv * D elements.
Head groups vary fastest, so programs that run together read neighbouring addresses.

A span that is a whole row gives the result. Any other leaves its unnormalised sum, its maximum and
its denominator in a slot of the workspace, for `combine_kernel`. Scores are in base 2. The launch
turns off fused multiply-add, which would leave the largest score minus itself short of zero.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait, libdevice

from .spans import COMPILED, blocks_by_row, live_slots, stretch_start, visible_blocks

LOG2_E = tl.constexpr(1.4426950408889634)
_INF = tl.constexpr(float("inf"))


@triton.jit
def _dot(a, b, total):
    if not COMPILED:  # the interpreter cannot multiply bfloat16
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total)


@triton.jit
def _tanh(x):
    if COMPILED:  # noqa: SIM108 - Triton resolves only the statement at compile time
        y = libdevice.tanh(x)
    else:
        y = 2 / (1 + tl.exp(tl.minimum(-2 * x, 80.0))) - 1
    return y


@triton.jit
def normalised(total, top, weight):
    """The result and its natural log-sum-exp. With no key, they are 0 and +inf."""
    empty = weight == 0
    weight = tl.where(empty, 1.0, weight)
    return total * (1 / weight)[:, None], tl.where(empty, _INF, (top + tl.log2(weight)) / LOG2_E)


_SIZES = ["extra", "capacity", "cache_rows", "batch", "queries", "workers", "left", "right"]
_STRIDES = ["q_row", "q_token", "q_head", "k_row", "k_head", "v_row", "v_head"]


@triton.jit(
    do_not_specialize=[*_SIZES, *_STRIDES, "table_row", "slopes_row"],
    do_not_specialize_on_alignment=["lengths", "rows", "leftpad", "table", "slopes"],
)
def attend_kernel(
    q, k, v, out, lse, workspace, lengths, rows, leftpad, table, slopes,
    extra, capacity, cache_rows, batch, queries, workers, left, right, scale, softcap,
    q_row: tl.int64, q_token: tl.int64, q_head: tl.int64,  # strides, in units of ALIGN
    k_row: tl.int64, k_head: tl.int64, v_row: tl.int64, v_head: tl.int64,
    table_row: tl.int64, slopes_row,
    K_TOKEN: tl.constexpr, V_TOKEN: tl.constexpr, ALIGN: tl.constexpr,
    PAGE: tl.constexpr, K_PAGE: tl.constexpr, V_PAGE: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, PACK: tl.constexpr, DIM: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_B: tl.constexpr,  # 0 where every row has `workers` splits of its own
    STREAM_Q: tl.constexpr, DEPENDENT: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    LANES: tl.constexpr = HEADS // PACK
    lane, worker = tl.program_id(0) % LANES, tl.program_id(1)
    m0 = tl.program_id(0) // LANES * BLOCK_M
    m, d, n = m0 + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D), tl.arange(0, BLOCK_N)
    token, head = m // PACK, lane * PACK + m % PACK
    real, channel = token < queries, (d < DIM)[None, :]
    last_token = tl.minimum((m0 + BLOCK_M - 1) // PACK, queries - 1)
    kv_head = (lane * PACK // GROUP).to(tl.int64)
    k += kv_head * k_head * ALIGN
    v += kv_head * v_head * ALIGN
    if DEPENDENT:  # nothing is read or written before the kernel ahead has finished
        gdc_wait()
        if workspace is not None or EARLY:
            gdc_launch_dependents()

    if BLOCK_B:
        counts = blocks_by_row(
            lengths, rows, leftpad, extra, capacity, cache_rows, batch, left + queries,
            BLOCK_B, BLOCK_N,
        )  # fmt: skip
        ends, all_blocks = tl.cumsum(counts, 0), tl.sum(counts)
        start = stretch_start(worker, workers, all_blocks)
        stop = stretch_start(worker + 1, workers, all_blocks)
        first_row = tl.sum(((ends <= start) & (counts > 0)).to(tl.int32))
        row_count = tl.sum(((ends > start) & (ends - counts < stop)).to(tl.int32))
        before = tl.sum(tl.where(ends <= start, counts, 0))
    else:
        first_row, row_count = tl.program_id(2), 1

    for step in tl.range(row_count, disable_licm=True):
        b = (first_row + step).to(tl.int64)
        at = (b * q_row + token.to(tl.int64) * q_token + head.to(tl.int64) * q_head) * ALIGN
        if not STREAM_Q:
            query = tl.load(q + at[:, None] + d, real[:, None] & channel, other=0.0)
        row, first, end, _ = live_slots(b, lengths, rows, leftpad, extra, capacity, cache_rows)
        first, blocks = visible_blocks(first, end, left + queries, BLOCK_N)
        if BLOCK_B:
            begin, finish = tl.maximum(start - before, 0), tl.minimum(stop - before, blocks)
            before += blocks
            slot, whole = worker + b, finish - begin == blocks
        else:
            each, spare = blocks // workers, blocks % workers
            begin = worker * each + tl.minimum(worker, spare)
            finish = begin + each + (worker < spare).to(tl.int32)
            slot, whole = b * workers + worker, workspace is None

        x0 = end - queries  # the slot of query 0
        low = tl.maximum(first + begin * BLOCK_N, x0 + m0 // PACK - left)
        high = tl.minimum(tl.minimum(first + finish * BLOCK_N, end), x0 + last_token + right + 1)
        x = x0 + token
        seen_from, seen_to = (x - left)[:, None], tl.minimum(x + right + 1, high)[:, None]
        all_from, all_to = x0 + last_token - left, tl.minimum(x0 + m0 // PACK + right + 1, high)
        if slopes is not None:
            slope = tl.load(slopes + b * slopes_row + head)[:, None] * LOG2_E

        top = tl.full([BLOCK_M], -_INF, tl.float32)
        weight = tl.zeros([BLOCK_M, BLOCK_N if BLOCK_M < 64 else 1], tl.float32)
        total = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
        for j0 in range(low, high, BLOCK_N):
            j = j0 + n
            live = j < high
            if table is None:
                k_at = k + (row * k_row * ALIGN + tl.cast(j0, tl.int64) * K_TOKEN)
                v_at = v + (row * v_row * ALIGN + tl.cast(j0, tl.int64) * V_TOKEN)
                k_at, v_at = k_at + n.to(tl.int64) * K_TOKEN, v_at + n.to(tl.int64) * V_TOKEN
            else:
                unsigned = j.to(tl.uint32)
                page = tl.load(table + b * table_row + unsigned // PAGE, live, other=-1)
                live = page.to(tl.uint32) < tl.cast(cache_rows, tl.uint32)
                page, within = page.to(tl.int64), (unsigned % PAGE).to(tl.int64)
                k_at = k + (page * K_PAGE + within * K_TOKEN)
                v_at = v + (page * V_PAGE + within * V_TOKEN)
            if STREAM_Q:  # a mask that varies with j0 keeps the load in the loop's pipeline
                asked = real & (j0 + 0 * m < high)
                query = tl.load(q + at[:, None] + d, asked[:, None] & channel, other=0.0)
            keys = tl.load(k_at[:, None] + d, live[:, None] & channel, other=0.0)  # [N, D]
            values = tl.load(v_at[:, None] + d, live[:, None] & channel, other=0.0)

            s = _dot(query, tl.trans(keys), None)  # [M, N]
            if softcap is None:  # noqa: SIM108
                s *= scale * LOG2_E
            else:
                s = _tanh(s * (scale / softcap)) * (softcap * LOG2_E)
            if slopes is not None:
                s -= slope * tl.abs(x[:, None] - j).to(tl.float32)
            if (j0 < all_from) | (j0 + BLOCK_N > all_to):
                s = tl.where((n >= seen_from - j0) & (n < seen_to - j0), s, -_INF)

            new_top = tl.maximum(top, tl.max(s, 1))
            shift = tl.where(new_top == -_INF, 0.0, new_top)
            p, decay = tl.exp2(s - shift[:, None]), tl.exp2(top - shift)
            # Small tiles spread the keys over the warps, where a sum costs barriers: put it off.
            weight = weight * decay[:, None] + (p if BLOCK_M < 64 else tl.sum(p, 1)[:, None])
            top = new_top
            total = _dot(p.to(values.dtype), values, total * decay[:, None])

        weight = tl.sum(weight, 1)
        place = token.to(tl.int64) * HEADS + head  # among a row's Sq * Hq results
        places = tl.cast(queries, tl.int64) * HEADS
        if whole:
            result, log_sum = normalised(total, top, weight)
            tl.store(out + (b * places + place)[:, None] * DIM + d, result, real[:, None] & channel)
            if lse is not None:
                tl.store(lse + b * places + head.to(tl.int64) * queries + token, log_sum, real)
        elif workspace is not None:
            entry = workspace + (slot * places + place) * (BLOCK_D + 8)
            tl.store(entry[:, None] + d, total, real[:, None])
            pair = tl.join(top, weight)
            tl.store(entry[:, None] + BLOCK_D + tl.arange(0, 2), pair, real[:, None])
