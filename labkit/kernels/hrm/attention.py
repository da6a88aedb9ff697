"""Unmasked attention over the T positions of each batch slot, in two forms.

`attention_kernel` reads a packed qkv [M, N * 3 * d] and takes any T, a block of keys at a time.
`head_kernel` gives one program a whole head of one slot: it projects, rotates and attends without
q, k or v leaving the SM, which saves a launch and 6 * M * D values of traffic. It needs T to fit
one tile, and enough slots to fill the GPU.

HEAD is d, the padded width of a head, and HEAD_DIM its true width. Rows past T repeat the last row
when they are loaded, so that only scores and stores need a mask.
"""

import triton
import triton.language as tl

from .device import (
    AFTER_MATMUL,
    AT_START,
    LOG2_E,
    in_registers,
    in_turn,
    launch_next,
    load_squares,
    prefetch,
    rotate,
    row_scale,
    wait_for_previous,
)

_MOST_WEIGHT = tl.constexpr(2.0**96)  # times any value below 2**31, it stays within float32


@triton.jit
def _attend_first(q, k, v, KEYS: tl.constexpr, HEAD_DIM: tl.constexpr):
    """Start the softmax with the first KEYS of k and v. Scores are in base 2."""
    SCALE: tl.constexpr = LOG2_E * HEAD_DIM**-0.5
    scores = tl.dot(q, k.T, input_precision="ieee")  # [queries, keys]
    if k.shape[0] > KEYS:
        scores = tl.where(tl.arange(0, k.shape[0]) < KEYS, scores, -float("inf"))
    row_max = tl.max(scores, 1) * SCALE
    p = tl.exp2(scores * SCALE - row_max[:, None])
    return tl.dot(p.to(v.dtype), v, input_precision="ieee"), row_max, tl.sum(p, 1)


@triton.jit
def attend_queries(
    qkv, blocks, out, first_row, head, first_query, trigger,
    T: tl.constexpr, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, HEAD: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, ONLINE: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """Attend from BM queries of one head of one slot, and return each one's sum of weights.

    The last keys, which may not fill a block, go first in a tile of their own size. So the loop
    needs no mask. Their maximum shifts all later scores, unless an ONLINE softmax moves it.
    """
    STRIDE: tl.constexpr = HEADS * 3 * HEAD
    SCALE: tl.constexpr = LOG2_E * HEAD_DIM**-0.5
    IN_BLOCKS: tl.constexpr = (T - 1) // BN * BN  # the keys that the loop takes
    LAST_TILE: tl.constexpr = max(16, triton.next_power_of_2(T - IN_BLOCKS))
    queries, channels = first_query + tl.arange(0, BM), tl.arange(0, HEAD)
    column = head * 3 * HEAD  # of q; k is HEAD further, and v 2 HEAD
    base = qkv + first_row.to(tl.int64) * STRIDE + column + channels
    q = tl.load(base + tl.minimum(queries, T - 1)[:, None] * STRIDE)  # [BM, HEAD]
    last = base + tl.minimum(IN_BLOCKS + tl.arange(0, LAST_TILE), T - 1)[:, None] * STRIDE
    last_k, last_v = tl.load(last + HEAD), tl.load(last + 2 * HEAD)  # [LAST_TILE, HEAD]
    tl.debug_barrier()
    q, last_k, last_v = in_registers(q), in_registers(last_k), in_registers(last_v)
    acc, shift, row_sum = _attend_first(q, last_k, last_v, T - IN_BLOCKS, HEAD_DIM)
    sums = tl.zeros((BM, 8), tl.float32)  # columns that are eight apart share a thread
    for first_key in range(0, IN_BLOCKS, BN):
        if blocks is None:
            block = base + tl.arange(0, BN)[:, None] * STRIDE + first_key * STRIDE
            k, v = tl.load(block + HEAD), tl.load(block + 2 * HEAD)  # [BN, HEAD]
        else:
            k = blocks.load([first_row + first_key, column + HEAD])
            v = blocks.load([first_row + first_key, column + 2 * HEAD])
        scores = tl.dot(q, k.T, input_precision="ieee")
        if ONLINE:
            row_max = tl.maximum(shift, tl.max(scores, 1) * SCALE)
            rescale = tl.exp2(shift - row_max)  # brings the sums so far to the new maximum
            acc, row_sum, shift = acc * rescale[:, None], row_sum * rescale, row_max
        p = tl.exp2(scores * SCALE - shift[:, None])
        acc = tl.dot(p.to(v.dtype), v, acc, input_precision="ieee")
        if ONLINE:
            row_sum += tl.sum(p, 1)
        else:
            sums += tl.sum(tl.reshape(p, (BM, BN // 8, 8)), 1)
    launch_next(trigger, AFTER_MATMUL, DEPENDENT)
    if not ONLINE:
        row_sum += tl.sum(sums, 1)
    attended = acc * (1 / row_sum)[:, None]
    offsets = (first_row + queries[:, None]).to(tl.int64) * (HEADS * HEAD) + head * HEAD + channels
    tl.store(out + offsets, attended.to(out.dtype.element_ty), queries[:, None] < T)
    return row_sum


@triton.jit(do_not_specialize=["trigger", "backwards"])
def attention_kernel(
    qkv, blocks, out, trigger, backwards,
    T: tl.constexpr, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, HEAD: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """A program attends from BM queries of one head of one slot, to BN keys at a time.

    `blocks` is None, or a descriptor of qkv that lets the loop load by TMA.

    A softmax is the same under any shift of its scores, and the maximum only prevents overflow.
    Tracking it takes a third of the loop's instructions. So a type with float32's range keeps its
    first shift, and attends again with an online softmax only if the weights came near overflow.
    """
    QUERY_BLOCKS: tl.constexpr = (T + BM - 1) // BM
    ONLINE: tl.constexpr = T <= BN or out.dtype.element_ty == tl.float16
    launch_next(trigger, AT_START, DEPENDENT)
    program = in_turn(tl.program_id(0), tl.num_programs(0), backwards)
    head = program // QUERY_BLOCKS % HEADS
    first_row = program // (QUERY_BLOCKS * HEADS) * T
    first_query = program % QUERY_BLOCKS * BM
    wait_for_previous(trigger, DEPENDENT)
    row_sum = attend_queries(qkv, blocks, out, first_row, head, first_query, trigger,
                             T, HEADS, HEAD_DIM, HEAD, BM, BN, ONLINE, DEPENDENT)  # fmt: skip
    if not ONLINE:  # noqa: SIM102 - the first test is at compile time, the second at run time
        if tl.max(row_sum) > _MOST_WEIGHT:
            # Through copies, or the first pass would hold its addresses in registers for this one.
            place = in_registers(first_row), in_registers(head), in_registers(first_query)
            attend_queries(qkv, blocks, out, *place, trigger,
                           T, HEADS, HEAD_DIM, HEAD, BM, BN, True, DEPENDENT)  # fmt: skip


@triton.jit(do_not_specialize=["pending", "trigger", "backwards"])
def head_kernel(
    x, w_qk, w_v, out, weights, squares, pending, trigger, backwards,
    T: tl.constexpr, K: tl.constexpr, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    HEAD: tl.constexpr, EPS: tl.constexpr, PARTIALS: tl.constexpr, LOG2_THETA: tl.constexpr,
    BM: tl.constexpr, BK: tl.constexpr, MODE: tl.constexpr,
    DEPENDENT: tl.constexpr, PREFETCH: tl.constexpr, POLICY: tl.constexpr,
):  # fmt: skip
    """A program projects, rotates and attends one head of one slot. BM is at least T.

    With TMA, x, w_qk and w_v are descriptors; `weights` is always the plain pointer.
    """
    launch_next(trigger, AT_START, DEPENDENT)
    program = in_turn(tl.program_id(0), tl.num_programs(0), backwards)
    head, first_row = program % HEADS, program // HEADS * T
    if PREFETCH:
        prefetch(weights, program, tl.num_programs(0), HEADS * 3 * HEAD * K, POLICY)
    positions = tl.minimum(tl.arange(0, BM), T - 1)
    rows = (first_row + positions).to(tl.int64)
    wait_for_previous(trigger, DEPENDENT)
    partials = load_squares(squares, rows, PARTIALS)
    qk = tl.zeros((BM, 2 * HEAD), tl.float32)
    v = tl.zeros((BM, HEAD), tl.float32)
    for k in range(0, K, BK):  # tiles of x [BM, BK], qk [2 * HEAD, BK] and v [HEAD, BK]
        if MODE == "tma":
            x_tile = x.load([program // HEADS, 0, k]).reshape(BM, BK)  # zeros past T
            qk_tile = w_qk.load([head * 3 * HEAD, k])
            v_tile = w_v.load([(head * 3 + 2) * HEAD, k])
        else:
            columns = k + tl.arange(0, BK)
            x_tile = tl.load(x + rows[:, None] * K + columns)
            head_weights = weights + head * 3 * HEAD * K + columns
            qk_pointers = head_weights + tl.arange(0, 2 * HEAD)[:, None] * K
            qk_tile = tl.load(qk_pointers, eviction_policy=POLICY)
            v_pointers = head_weights + tl.arange(2 * HEAD, 3 * HEAD)[:, None] * K
            v_tile = tl.load(v_pointers, eviction_policy=POLICY)
        qk = tl.dot(x_tile, qk_tile.T, qk, input_precision="ieee")
        v = tl.dot(x_tile, v_tile.T, v, input_precision="ieee")
    launch_next(trigger, AFTER_MATMUL, DEPENDENT)
    dtype = out.dtype.element_ty
    scale = row_scale(partials, pending, EPS)
    values = (v * scale).to(dtype)
    q, keys = tl.split(tl.permute(tl.reshape(qk * scale, (BM, 2, HEAD)), (0, 2, 1)))
    if LOG2_THETA is not None:
        q = rotate(q, positions, 0, HEAD_DIM, HEAD, LOG2_THETA)
        keys = rotate(keys, positions, 0, HEAD_DIM, HEAD, LOG2_THETA)
    acc, _, row_sum = _attend_first(q.to(dtype), keys.to(dtype), values, T, HEAD_DIM)
    attended = acc * (1 / row_sum)[:, None]
    offsets = rows[:, None] * (HEADS * HEAD) + head * HEAD + tl.arange(0, HEAD)
    tl.store(out + offsets, attended.to(dtype), tl.arange(0, BM)[:, None] < T)
