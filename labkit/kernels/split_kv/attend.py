"""Attention of one tile of queries over one span of keys, by the online softmax.

The grid is (head groups x query tiles, workers, rows). A packed tile holds the query heads of one
KV head, token by token. So every key and value is read from DRAM once, which is 2 * keys * Hkv * D
elements. Head groups vary fastest, so programs that run together read neighbouring addresses.

A span that is a whole row gives the result. Any other span leaves its `acc`, `row_max` and
`row_sum` in a slot of the workspace, for `combine_kernel`. Scores are in base 2. The launch turns
off fused multiply-add, which would leave a huge score minus itself far from zero.

A row whose length, index or page is out of range gets a `row_sum` of NaN. That survives the merge,
so its result is NaN, and no wait for the host is needed to tell the caller.

Three forms of attention are switched on by their arguments, and cost nothing without them.
An fp8 cache is widened block by block. A sink is counted by the first span of its row. In latent
attention, one load of the values serves both the scores and the result.

Tiles are M queries, N keys, D channels of a key and V channels of a value.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .direct import load_flags, store_pairs, store_rows
from .fp8 import descale_of, halved_in_float16, in_words, widened
from .pages import locate
from .softmax import INF, LOG2_E, dot, normalised, rescaled, tanh, with_sink
from .spans import (
    ENTRY_TAIL,
    ROW_BLOCKS,
    balanced_span,
    blocks_by_row,
    fixed_span,
    live_slots,
    visible_blocks,
)
from .voting import any_above, declare_ballot
from .waiting import prefetch, prefetch_slots, wait_with_addresses

_MOST_WEIGHT = tl.constexpr(256.0)  # under a wide tile's lagging maximum; it still fits float16
_SIZES = ["extra", "capacity", "cache_rows", "batch", "queries", "workers", "left", "right"]
_STRIDES = ["q_row", "q_token", "q_head", "k_row", "k_head", "v_row", "v_head"]
_STRIDES += ["qv_row", "qv_token", "qv_head"]
_ROW_STRIDES = ["table_row", "slopes_row", "mask_row", "mask_token"]
_SMALL_INPUTS = ["lengths", "rows", "leftpad", "table", "slopes", "mask", "unmasked"]
_SMALL_INPUTS += ["k_descale", "v_descale", "sinks"]


@triton.jit
def _without_holes(scores, row_mask, slots, token, mask_token, BY_QUERY: tl.constexpr):
    """Hide what a row's mask hides, from the queries `token` [M] at `slots` [N]."""
    mask_at = row_mask + slots[None, :]
    if BY_QUERY:
        mask_at += token.to(tl.int64)[:, None] * mask_token
    return tl.where(load_flags(mask_at), scores, -INF)


@triton.jit
def _blocks(
    row, high, TOKEN: tl.constexpr, DIM: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK: tl.constexpr
):
    """Describe a row of the cache to TMA, which then reads the slots from `high` on as zeros."""
    return tl.make_tensor_descriptor(row, [tl.maximum(high, 1), DIM], [TOKEN, 1], [BLOCK_N, BLOCK])


@triton.jit(
    do_not_specialize=[*_SIZES, *_STRIDES, *_ROW_STRIDES, "share"],
    do_not_specialize_on_alignment=_SMALL_INPUTS,
)
def attend_kernel(
    # Tensors. `operands.py` describes those from `lengths` on, each of which may be None.
    q, k, v, out, lse, workspace, lengths, rows, leftpad, table, slopes, mask, unmasked,
    k_descale, v_descale, sinks, qv,
    # Sizes and scoring.
    extra, capacity, cache_rows, batch, queries, workers, left, right, share: tl.int64,
    scale, softcap,
    # Strides. Those of q, k, v and qv are in units of ALIGN. An fp8 cache's count words.
    table_row: tl.int64, slopes_row: tl.int64, mask_row: tl.int64, mask_token: tl.int64,
    q_row: tl.int64, q_token: tl.int64, q_head: tl.int64,
    k_row: tl.int64, k_head: tl.int64, v_row: tl.int64, v_head: tl.int64,
    qv_row: tl.int64, qv_token: tl.int64, qv_head: tl.int64,
    # The cache's layout.
    ALIGN: tl.constexpr, K_TOKEN: tl.constexpr, V_TOKEN: tl.constexpr,
    K_PAGE: tl.constexpr, V_PAGE: tl.constexpr, PAGE: tl.constexpr, RUN: tl.constexpr,
    K_DESCALE_ROW: tl.constexpr, K_DESCALE_HEAD: tl.constexpr,
    V_DESCALE_ROW: tl.constexpr, V_DESCALE_HEAD: tl.constexpr,
    # The heads, of which PACK share a tile.
    HEADS: tl.constexpr, GROUP: tl.constexpr, PACK: tl.constexpr,
    DIM: tl.constexpr, V_DIM: tl.constexpr,
    # The tiles. BLOCK_B covers the batch in the balanced schedule, and is 0 in the fixed one.
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_V: tl.constexpr,
    BLOCK_B: tl.constexpr, STAGES: tl.constexpr,
    # Switches.
    CAPPED: tl.constexpr, INTERLEAVED: tl.constexpr, STREAM_Q: tl.constexpr,
    DEPENDENT: tl.constexpr, MASK_BY_QUERY: tl.constexpr, TMA: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    HEAD_GROUPS: tl.constexpr = HEADS // PACK
    FP8: tl.constexpr = k.dtype.element_ty == tl.float8e4nv
    # Without indices on the device, the first reads are those of the loop.
    HAS_INDICES: tl.constexpr = lengths is not None or rows is not None or leftpad is not None
    WAITS_LATE: tl.constexpr = STREAM_Q and not HAS_INDICES and table is None and mask is None
    tl.static_assert(not (WAITS_LATE and BLOCK_B), "a worker without rows would never wait")
    if WIDE:
        tl.static_assert(not FP8, "a lagging maximum does not rescale `odd_acc`")
        declare_ballot()
    head_group = tl.program_id(0) % HEAD_GROUPS
    worker = tl.program_id(1)
    m0 = tl.program_id(0) // HEAD_GROUPS * BLOCK_M
    m = m0 + tl.arange(0, BLOCK_M)
    d = tl.arange(0, BLOCK_D)
    dv = tl.arange(0, BLOCK_V)
    n = tl.arange(0, BLOCK_N)
    token = m // PACK  # [M]
    head = head_group * PACK + m % PACK  # [M]
    first_token = m0 // PACK
    last_token = tl.minimum((m0 + BLOCK_M - 1) // PACK, queries - 1)
    is_query = token < queries  # [M]
    is_channel = (d < DIM)[None, :]  # [1, D]
    is_v_channel = (dv < V_DIM)[None, :]  # [1, V]
    # A cache is read in 16-bit words, each of which is one channel, or two in fp8.
    if FP8:
        k, k_word, is_k_word = in_words(k, DIM, BLOCK_D)
        v, v_word, is_v_word = in_words(v, V_DIM, BLOCK_V)
    else:
        k_word, is_k_word = d, is_channel
        v_word, is_v_word = dv, is_v_channel
    kv_head = (head_group * PACK // GROUP).to(tl.int64)
    k += kv_head * k_head * ALIGN
    v += kv_head * v_head * ALIGN

    if DEPENDENT and not WAITS_LATE:
        prefetch(lengths, tl.program_id(2))
        prefetch(rows, tl.program_id(2))
        if table is not None and not BLOCK_B:
            first_page_if_full = worker * share * (capacity // PAGE) >> 32
            prefetch(table, tl.program_id(2) * table_row + first_page_if_full)
        gdc_wait()
        if workspace is not None:  # for the merge; another kernel would crowd onto the idle SMs
            gdc_launch_dependents()

    # Which rows does this program work on? `reach` is how far back from its end a row is seen.
    if BLOCK_B:
        reach = left + queries
        counts = blocks_by_row(
            lengths, rows, leftpad, extra, capacity, cache_rows, batch, reach, BLOCK_B, BLOCK_N
        )
        start, stop, first_row, row_count, blocks_before = balanced_span(worker, workers, counts)
    else:
        reach = left + queries - first_token
        first_row = tl.program_id(2)
        row_count = 1

    for step in tl.range(row_count, disable_licm=True):  # hoisting from here spills registers
        b = (first_row + step).to(tl.int64)
        q_at = q + (b * q_row + token.to(tl.int64) * q_token + head.to(tl.int64) * q_head) * ALIGN
        if not STREAM_Q:
            query = tl.load(q_at[:, None] + d, is_query[:, None] & is_channel, other=0.0)  # [M, D]
        if qv is not None:
            qv_at = b * qv_row + token.to(tl.int64) * qv_token + head.to(tl.int64) * qv_head
            qv_at = qv + qv_at[:, None] * ALIGN + dv
            v_query = tl.load(qv_at, is_query[:, None] & is_v_channel, other=0.0)  # [M, V]
        score_scale = scale
        if FP8:
            even_query, odd_query, q_descale = halved_in_float16(query)
            k_factor = descale_of(k_descale, b, kv_head, K_DESCALE_ROW, K_DESCALE_HEAD)
            v_factor = descale_of(v_descale, b, kv_head, V_DESCALE_ROW, V_DESCALE_HEAD)
            score_scale = scale * k_factor * q_descale
        factor = score_scale / softcap if CAPPED else score_scale * LOG2_E

        # Which of the row's blocks are this program's?
        row, first, end, valid = live_slots(b, lengths, rows, leftpad, extra, capacity, cache_rows)
        if mask is not None:
            has_holes = (0 if unmasked is None else tl.load(unmasked + b)) != end - first
        first, blocks = visible_blocks(first, end, reach, BLOCK_N)
        if BLOCK_B:
            slot = worker + b
            is_first_span = start <= blocks_before
            is_whole_row = is_first_span & (stop >= blocks_before + ROW_BLOCKS + blocks)
            blocks_before += ROW_BLOCKS
            first_block = tl.maximum(start - blocks_before, 0)
            end_block = tl.minimum(stop - blocks_before, blocks)
            blocks_before += blocks
        else:
            IN_TURNS: tl.constexpr = INTERLEAVED or workspace is None
            first_block, end_block = fixed_span(worker, share, blocks, IN_TURNS)
            slot = b * workers + worker
            is_first_span = worker == 0
            is_whole_row = workspace is None

        # Which of their keys do the queries see? Some query sees each one from `low` to `high`.
        position0 = end - queries  # the cache slot of query 0
        low = tl.maximum(first + first_block * BLOCK_N, position0 + first_token - left)
        high = tl.minimum(first + end_block * BLOCK_N, end)
        high = tl.minimum(high, position0 + last_token + right + 1)
        position = (position0 + token)[:, None]  # [M, 1]
        seen_from = position - left
        seen_to = tl.minimum(position + right + 1, high)
        seen_by_all_from = position0 + last_token - left
        seen_by_all_to = tl.minimum(position0 + first_token + right + 1, high)
        if DEPENDENT and WAITS_LATE:
            first_k = k + (row * k_row * ALIGN + low.to(tl.int64) * K_TOKEN)
            first_v = v + (row * v_row * ALIGN + low.to(tl.int64) * V_TOKEN)
            if low < high:
                slots = tl.minimum(n, high - low - 1)
                prefetch_slots(first_k, slots, K_TOKEN, DIM, BLOCK_D)
                prefetch_slots(first_v, slots, V_TOKEN, V_DIM, BLOCK_V)
            wait_with_addresses(q_at, first_k, first_v)
            if workspace is not None:
                gdc_launch_dependents()
        if slopes is not None:
            slope = tl.load(slopes + b * slopes_row + head)[:, None] * LOG2_E
        if sinks is not None:
            sink = tl.where(is_first_span, tl.load(sinks + head).to(tl.float32), -INF)

        # Small and wide tiles spread the keys over the warps. A sum costs barriers, so it waits.
        LATE_SUM: tl.constexpr = BLOCK_M < 64 or WIDE
        row_max = tl.full([BLOCK_M], -INF, tl.float32)
        row_sum = tl.zeros([BLOCK_M, BLOCK_N if LATE_SUM else 1], tl.float32)
        acc = tl.zeros([BLOCK_M, BLOCK_V // 2 if FP8 else BLOCK_V], tl.float32)
        odd_acc = acc  # with fp8, `acc` has the even channels
        if table is not None:
            missing = tl.zeros([BLOCK_N] if RUN == 1 else [], tl.int1)
        if TMA:
            k_blocks = _blocks(k + row * k_row * ALIGN, high, K_TOKEN, DIM, BLOCK_N, BLOCK_D)
            v_blocks = _blocks(v + row * v_row * ALIGN, high, V_TOKEN, V_DIM, BLOCK_N, BLOCK_V)
        stride = BLOCK_N * workers if INTERLEAVED else BLOCK_N
        for j0 in tl.range(low, high, stride, num_stages=STAGES if WIDE else None):
            if table is None:
                k_at = k + (row * k_row * ALIGN + tl.cast(j0, tl.int64) * K_TOKEN)
                v_at = v + (row * v_row * ALIGN + tl.cast(j0, tl.int64) * V_TOKEN)
                k_at = k_at + n.to(tl.int64) * K_TOKEN
                v_at = v_at + n.to(tl.int64) * V_TOKEN
                is_key = n < high - j0
            else:
                k_at, v_at, is_key, missing = locate(
                    k, v, table + b * table_row, j0, high, cache_rows, missing,
                    ALIGN, K_TOKEN, V_TOKEN, K_PAGE, V_PAGE, PAGE, RUN, BLOCK_N,
                )  # fmt: skip
            if STREAM_Q:  # a mask that depends on j0 keeps this load in the loop's pipeline
                is_needed = is_query & (j0 + 0 * m < high)
                query = tl.load(q_at[:, None] + d, is_needed[:, None] & is_channel, other=0.0)
            if TMA:
                keys = k_blocks.load([j0, 0])
                values = v_blocks.load([j0, 0])
            else:
                keys = tl.load(k_at[:, None] + k_word, is_key[:, None] & is_k_word, 0.0)  # [N, D]
                values = tl.load(v_at[:, None] + v_word, is_key[:, None] & is_v_word, 0.0)  # [N, V]

            if FP8:
                even_keys, odd_keys = widened(keys)
                scores = dot(even_query, tl.trans(even_keys), None)
                scores = dot(odd_query, tl.trans(odd_keys), scores)
            else:
                scores = dot(query, tl.trans(keys), None)  # [M, N]
            scores *= factor

            # Triton asks for the next block at the end of a turn, but ahead of a closing `if`.
            # This one always holds. With only two buffers, it lets the loads overlap the rest.
            if not WIDE or j0 < high:
                if qv is not None:
                    scores = tl.fma(dot(v_query, tl.trans(values), None), factor, scores)
                if CAPPED:
                    scores = tanh(scores) * (softcap * LOG2_E)
                if slopes is not None:
                    scores -= slope * tl.abs(position - j0 - n).to(tl.float32)
                if (j0 < seen_by_all_from) | (j0 + BLOCK_N > seen_by_all_to):
                    scores = tl.where((n >= seen_from - j0) & (n < seen_to - j0), scores, -INF)
                if mask is not None and has_holes:  # other rows are spared a load that must wait
                    scores = _without_holes(
                        scores, mask + b * mask_row, tl.minimum(j0 + n, high - 1),
                        tl.minimum(token, queries - 1), mask_token, MASK_BY_QUERY,
                    )  # fmt: skip

                if WIDE:  # it keeps its maximum for as long as the weights stay small
                    p = tl.exp2(scores - row_max[:, None])
                if not WIDE or any_above(p, _MOST_WEIGHT):
                    row_max, p, decay = rescaled(row_max, scores)
                    row_sum *= decay[:, None]
                    acc *= decay[:, None]
                row_sum += p if LATE_SUM else tl.sum(p, 1)[:, None]
                if FP8:
                    values, odd_values = widened(values)
                    odd_acc = dot(p.to(tl.float16), odd_values, odd_acc * decay[:, None])
                acc = dot(p.to(values.dtype), values, acc)

        if table is not None:
            valid &= (tl.max(missing.to(tl.int32)) if RUN == 1 else missing.to(tl.int32)) == 0
        row_sum = tl.where(valid, tl.sum(row_sum, 1), float("nan"))
        if FP8:
            acc = tl.interleave(acc, odd_acc) * v_factor
        if sinks is not None:
            acc, row_max, row_sum = with_sink(acc, row_max, row_sum, sink)

        # A row has one output for each query token and head.
        output = token.to(tl.int64) * HEADS + head  # [M]
        outputs = tl.cast(queries, tl.int64) * HEADS
        if is_whole_row:
            result, log_sum = normalised(acc, row_max, row_sum)
            store_rows(out + (b * outputs + output) * V_DIM, result, is_query, V_DIM)
            if lse is not None:
                tl.store(lse + b * outputs + head.to(tl.int64) * queries + token, log_sum, is_query)
        elif workspace is not None:
            entry = workspace + (slot * outputs + output) * (BLOCK_V + ENTRY_TAIL)
            store_rows(entry, acc, is_query, BLOCK_V)
            store_pairs(entry + BLOCK_V, row_max, row_sum, is_query)
