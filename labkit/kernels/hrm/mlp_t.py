"""The first half of a TRM's `mlp_t` block: a SwiGLU along the sequence, its residual and its norm.

    y = x + down(silu(gate(x)) * up(x)),  out = y / rms(y),  for each channel's T positions

Channels do not meet here. So a program takes BM channels of one slot, with all their positions,
and walks over the hidden units, BN at a time. The hidden layer stays in registers, as the scores
do in attention, and the program has whole rows for the norm. x is read once and the result is
written once, both in the stream's own layout, so no transposed copy exists.

Every such program reads all 3 * INNER * BT weights from L2, which is slow for a few slots. There a
program takes only BN units, and `mlp_t_sum_kernel` adds up the parts and takes the norm.

BT is T padded to a power of two. The weights are padded with zeros, so y is zero past T.
"""

import triton
import triton.language as tl

from .device import (
    AFTER_MATMUL,
    AT_START,
    halves,
    in_turn,
    launch_next,
    load_squares,
    prefetch,
    row_scale,
    silu,
    wait_for_previous,
)


@triton.jit
def _place(program, T: tl.constexpr, WIDTH: tl.constexpr, BT: tl.constexpr, BM: tl.constexpr):
    """A program's rows [BT], the offsets [BT, BM] of its values, and which rows are real."""
    TILES_ACROSS: tl.constexpr = WIDTH // BM
    positions = tl.arange(0, BT)
    rows = (program // TILES_ACROSS).to(tl.int64) * T + tl.minimum(positions, T - 1)
    offsets = rows[:, None] * WIDTH + program % TILES_ACROSS * BM + tl.arange(0, BM)
    return rows, offsets, positions[:, None] < T


@triton.jit
def _load_units(
    gate_up, down, first,
    INNER: tl.constexpr, BT: tl.constexpr, BN: tl.constexpr, POLICY: tl.constexpr,
):  # fmt: skip
    """The weights [2 * BN, BT] and [BT, BN] of the hidden units from `first` on."""
    positions = tl.arange(0, BT)
    pairs, units = 2 * first + tl.arange(0, 2 * BN), first + tl.arange(0, BN)
    w_in = tl.load(gate_up + pairs[:, None] * BT + positions, eviction_policy=POLICY)
    w_out = tl.load(down + positions[:, None] * INNER + units, eviction_policy=POLICY)
    return w_in, w_out


@triton.jit
def _add_units(y, channels, w_in, w_out):
    gate, up = halves(tl.dot(channels, w_in.T, input_precision="ieee"))  # each [BM, BN]
    hidden = silu(gate, 1.0, channels.dtype) * up
    return tl.dot(hidden.to(channels.dtype), w_out.T, y, input_precision="ieee")


@triton.jit(do_not_specialize=["pending", "trigger", "backwards"])
def mlp_t_kernel(
    x, squares, gate_up, down, out, pending, trigger, backwards,
    T: tl.constexpr, WIDTH: tl.constexpr, INNER: tl.constexpr, EPS: tl.constexpr,
    PARTIALS: tl.constexpr, BT: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
    IN_PARTS: tl.constexpr, DEPENDENT: tl.constexpr, PREFETCH: tl.constexpr, POLICY: tl.constexpr,
):  # fmt: skip
    """x and out are [M, WIDTH], gate_up is [2 * INNER, BT] and down is [BT, INNER].

    IN_PARTS, the grid's second axis has the parts, and out is [parts, M, WIDTH] in float32.
    """
    launch_next(trigger, AT_START, DEPENDENT)
    program, part = in_turn(tl.program_id(0), tl.num_programs(0), backwards), tl.program_id(1)
    if IN_PARTS:  # the weights do not depend on the kernel before
        w_in, w_out = _load_units(gate_up, down, part * BN, INNER, BT, BN, POLICY)
    elif PREFETCH:
        prefetch(gate_up, program, tl.num_programs(0), 2 * INNER * BT, POLICY)
        prefetch(down, program, tl.num_programs(0), INNER * BT, POLICY)
    rows, offsets, live = _place(program, T, WIDTH, BT, BM)
    wait_for_previous(trigger, DEPENDENT)
    # The pending norm has a factor for each position. The matmul sums over those, so it goes first.
    values = tl.load(x + offsets, live, other=0)
    scale = row_scale(load_squares(squares, rows, PARTIALS), pending, EPS)
    channels = (values * scale).to(values.dtype).T  # [BM, BT]
    y = channels.to(tl.float32)
    if IN_PARTS:
        y = _add_units(tl.where(part == 0, y, 0.0), channels, w_in, w_out)
        launch_next(trigger, AFTER_MATMUL, DEPENDENT)
        tl.store(out + part * (tl.num_programs(0) * BM * T) + offsets, y.T, live)
    else:
        for first in range(0, INNER, BN):
            w_in, w_out = _load_units(gate_up, down, first, INNER, BT, BN, POLICY)
            y = _add_units(y, channels, w_in, w_out)
        launch_next(trigger, AFTER_MATMUL, DEPENDENT)
        y *= tl.rsqrt(tl.sum(y * y, 1) / T + EPS)[:, None]
        tl.store(out + offsets, y.to(values.dtype).T, live)


@triton.jit
def mlp_t_sum_kernel(
    parts, out, T: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr, EPS: tl.constexpr,
    BT: tl.constexpr, BM: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """Add up parts [PARTS, M, WIDTH], and take the norm over each slot's positions."""
    launch_next(AT_START, AT_START, DEPENDENT)
    _, offsets, live = _place(tl.program_id(0), T, WIDTH, BT, BM)
    wait_for_previous(AT_START, DEPENDENT)
    y = tl.zeros((BT, BM), tl.float32)
    for part in tl.static_range(PARTS):
        y += tl.load(parts + part * (tl.num_programs(0) * BM * T) + offsets, live, other=0)
    y *= tl.rsqrt(tl.sum(y * y, 0) / T + EPS)
    tl.store(out + offsets, y.to(out.dtype.element_ty), live)
