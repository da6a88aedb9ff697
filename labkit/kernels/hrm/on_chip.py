"""All level calls of a TRM's step in one kernel, whose weights never leave the SMs.

The weights of both blocks take about half of an H100's shared memory, so there is room for one
copy. Each block therefore has its own team of programs, and a member holds a few columns of each
of the block's four matrices. The kernel goes through the same phases as the fused kernels. Where
one of those ends, a team counts itself in, and whoever comes next waits for that count.

This answers the tiering study's question of what such a kernel buys. `TieredHRM` does not use it.
It takes one slot, whose T positions fit one tile of BT keys. `on_chip_launch` defines G, the
model's sizes, and chooses the tiles.
"""

import triton
import triton.language as tl

from ..interpreter import COMPILED
from .attention import attend_queries
from .device import in_registers, load_squares, row_scale
from .linear import accumulate, load_chunk, load_skip, store_tile, sum_parts

PHASES_A_BLOCK = tl.constexpr(5)


@triton.jit
def _enter(counter, phase, only, TEAM: tl.constexpr):
    """Wait for all earlier phases, and say whether to run this one.

    The interpreter runs programs one after another, so a launch there runs `only` one phase.
    """
    if COMPILED:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; setp.ne.u32 p, t, 0; @p bra DONE;"
            " SPIN: ld.acquire.gpu.global.u32 t, [$1]; setp.lt.u32 p, t, $2; @p bra SPIN;"
            " fence.proxy.async.global; DONE: mov.u32 $0, 0; }",
            "=r,l,r",
            [counter.to(tl.int64), phase * TEAM],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )
        tl.debug_barrier()
        return True
    else:
        return phase == only


@triton.jit
def _leave(counter):
    """Count this program in, once all its threads have stored their results."""
    tl.debug_barrier()
    tl.atomic_add(counter, 1, sem="release")


@triton.jit
def _hold(weights, member, N: tl.constexpr, K: tl.constexpr, TILE: tl.constexpr):
    """Load the member's columns of a matrix [N, K], in chunks."""
    BN: tl.constexpr = TILE.n
    BK: tl.constexpr = TILE.k
    n0 = member % (N // BN) * BN
    chunks = ()
    for k in tl.static_range(0, K, BK):
        chunks += (load_chunk(weights, n0, N - 1, k, BN, K, BK, "pointer", TILE.split, ""),)
    return chunks


@triton.jit
def _multiply(
    x, held, out, squares, residual, out_squares, pending, member,
    N: tl.constexpr, K: tl.constexpr, EPILOGUE: tl.constexpr, TILE: tl.constexpr, G: tl.constexpr,
):  # fmt: skip
    """The member's tile of what `linear_kernel` computes, from the weights that it holds."""
    T: tl.constexpr = G.positions
    BM: tl.constexpr = TILE.m
    BN: tl.constexpr = TILE.n
    BK: tl.constexpr = TILE.k
    SPLIT: tl.constexpr = TILE.split
    MODE: tl.constexpr = "tma" if TILE.tma else "pointer"
    m0, n0 = member // (N // BN) * BM, member % (N // BN) * BN
    if m0 < T:
        rows = tl.minimum(m0 + tl.arange(0, BM), T - 1)
        partials = load_squares(squares, rows, G.partials)
        skip = load_skip(residual, rows, n0, N, BN, EPILOGUE)
        acc = tl.zeros((SPLIT, BM, BN) if SPLIT > 1 else (BM, BN), tl.float32)
        chunks = ()
        for i in tl.static_range(K // BK):
            for ahead in tl.static_range(len(chunks), min(i + TILE.stages, K // BK)):
                loaded = load_chunk(x, m0, T - 1, ahead * BK, BM, K, BK, MODE, SPLIT, "")
                chunks += (loaded,)
            if i == 0 and not TILE.tma:
                tl.debug_barrier()  # see `in_registers`
            chunk = chunks[i] if TILE.tma else in_registers(chunks[i])
            acc = accumulate(acc, chunk, held[i], False, SPLIT)
        y = sum_parts(acc) if SPLIT > 1 else acc
        scale = row_scale(partials, pending, G.eps)
        store_tile(y, scale, skip, out, out_squares, m0, n0, T, T, N, EPILOGUE,
                   G.width, G.head, G.head, G.log2_theta, G.partials, "pointer")  # fmt: skip


@triton.jit
def _inject(states, squares, x, out, member, is_low, G: tl.constexpr, TEAM: tl.constexpr):
    """The member's rows of a level's input: both states, and for the L level x too."""
    ROWS: tl.constexpr = triton.next_power_of_2(triton.cdiv(G.positions, TEAM))
    rows = tl.minimum(member * ROWS + tl.arange(0, ROWS), G.positions - 1)
    offsets = rows[:, None] * G.width + tl.arange(0, G.width)
    total = tl.where(is_low, tl.load(x + offsets).to(tl.float32), 0.0)
    for state in tl.static_range(2):
        partials = load_squares(squares, state * G.positions + rows, G.partials)
        values = tl.load(states + state * G.positions * G.width + offsets)
        total += values * row_scale(partials, 1, G.eps)
    tl.store(out + offsets, total.to(out.dtype.element_ty))


@triton.jit(do_not_specialize=["calls", "period", "only"])
def on_chip_kernel(
    w_qkv, w_out, w_gate_up, w_down, x, streams, squares, qkv, attended, hidden,
    into_qkv, into_out, into_gate_up, into_down, counter, calls, period, only,
    G: tl.constexpr, TEAM: tl.constexpr, QKV: tl.constexpr, OUT: tl.constexpr,
    GATE_UP: tl.constexpr, DOWN: tl.constexpr, QUERIES: tl.constexpr, BT: tl.constexpr,
):  # fmt: skip
    """Make `calls` level calls, of which the last of each `period` updates z_H.

    The weights are stacked by block. `streams` [4, T, D] and their `squares` hold z_L, z_H, a
    block's input and the stream in the middle of a block. Each `into_` is a matmul's input.
    """
    T: tl.constexpr = G.positions
    D: tl.constexpr = G.width
    block, member = tl.program_id(0) // TEAM, tl.program_id(0) % TEAM
    held_qkv = _hold(w_qkv + block * 3 * D * D, member, 3 * D, D, QKV)
    held_out = _hold(w_out + block * D * D, member, D, D, OUT)
    held_gate_up = _hold(w_gate_up + block * 2 * G.mlp * D, member, 2 * G.mlp, D, GATE_UP)
    held_down = _hold(w_down + block * D * G.mlp, member, D, G.mlp, DOWN)
    h, h_squares = streams + 2 * T * D, squares + 2 * T * G.partials
    mid, mid_squares = streams + 3 * T * D, squares + 3 * T * G.partials
    pending = (block > 0).to(tl.int32)  # the first block's input has no norm to wait for
    for call in tl.range(calls, disable_licm=True):  # hoisted addresses would spill
        is_low = call % period < period - 1
        phase = call * (1 + G.blocks * PHASES_A_BLOCK) + block * PHASES_A_BLOCK
        if block == 0:  # noqa: SIM102 - Triton would evaluate both sides of an `and`
            if _enter(counter, phase, only, TEAM):
                _inject(streams, squares, x, h, member, is_low, G, TEAM)
                _leave(counter)
        if _enter(counter, phase + 1, only, TEAM):
            _multiply(into_qkv, held_qkv, qkv, h_squares, h, squares, pending, member,
                      3 * D, D, "rotary", QKV, G)  # fmt: skip
            _leave(counter)
        if _enter(counter, phase + 2, only, TEAM):
            head, first_query = member % G.heads, member // G.heads * QUERIES
            if first_query < T:
                attend_queries(qkv, None, attended, tl.cast(0, tl.int32), head, first_query, 0,
                               T, G.heads, G.head, G.head, QUERIES, BT, True, False)  # fmt: skip
            _leave(counter)
        if _enter(counter, phase + 3, only, TEAM):
            _multiply(into_out, held_out, mid, h_squares, h, mid_squares, pending, member,
                      D, D, "residual", OUT, G)  # fmt: skip
            _leave(counter)
        if _enter(counter, phase + 4, only, TEAM):
            _multiply(into_gate_up, held_gate_up, hidden, mid_squares, mid, squares, 1, member,
                      2 * G.mlp, D, "swiglu", GATE_UP, G)  # fmt: skip
            _leave(counter)
        if _enter(counter, phase + 5, only, TEAM):
            target = tl.where(block < G.blocks - 1, 2, tl.where(is_low, 0, 1))
            _multiply(into_down, held_down, streams + target * T * D, mid_squares, mid,
                      squares + target * T * G.partials, 1, member,
                      D, G.mlp, "residual", DOWN, G)  # fmt: skip
            _leave(counter)
