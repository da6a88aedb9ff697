"""Pieces that the HRM kernels share.

Under dependent launch (Hopper and later) a kernel starts while the one before it still runs. Up
to `wait_for_previous` it may read weights and nothing else; every other read, and every write,
comes after. Each program of each kernel waits, so a finished kernel implies that all earlier ones
finished.
"""

import math

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait, libdevice

from ..interpreter import COMPILED

LOG2_E = tl.constexpr(math.log2(math.e))  # exp(x) = exp2(x * LOG2_E), and exp2 is an instruction
_TAU = tl.constexpr(math.tau)
# The points in a kernel at which it can let the next one start. A tile's `trigger` is one of them.
AT_START = tl.constexpr(0)
AFTER_WAIT = tl.constexpr(1)
AFTER_MATMUL = tl.constexpr(2)


@triton.jit
def launch_next(trigger, POINT: tl.constexpr, DEPENDENT: tl.constexpr):
    """Let the next kernel start, if this is the point that the tile's `trigger` names."""
    if DEPENDENT:  # noqa: SIM102 - the first test is at compile time, the second at run time
        if trigger == POINT:
            gdc_launch_dependents()


@triton.jit
def wait_for_previous(trigger, DEPENDENT: tl.constexpr):
    """Wait until the kernel before this one has finished, and its results can be read."""
    if DEPENDENT:
        gdc_wait()
    launch_next(trigger, AFTER_WAIT, DEPENDENT)


@triton.jit
def in_turn(index, count, backwards):
    """Which of `count` tiles comes at `index`. L2 still holds the last kernel's last rows."""
    return tl.where(backwards != 0, count - 1 - index, index)


@triton.jit
def prefetch(start, part, parts, ELEMENTS: tl.constexpr, POLICY: tl.constexpr):
    """Ask L2 for one of `parts` equal parts of ELEMENTS contiguous weights, under a policy.

    Triton's pipelined and TMA loads carry no policy, so this is where looped kernels set it.
    """
    BYTES: tl.constexpr = ELEMENTS * start.dtype.element_ty.primitive_bitwidth // 8
    size = tl.cdiv(BYTES // 128, parts) * 128  # whole cache lines
    offset = part * size
    size = tl.minimum(size, BYTES - offset)
    PRIORITY: tl.constexpr = "evict_normal" if POLICY == "" else POLICY
    # The program's first thread issues one bulk prefetch, unless its part is empty.
    tl.inline_asm_elementwise(
        "{ .reg .pred p; .reg .b32 t; .reg .b64 c; mov.u32 t, %tid.x; setp.eq.u32 p, t, 0;"
        " setp.gt.and.s32 p, $2, 0, p; createpolicy.fractional.L2::" + PRIORITY + ".b64 c, 1.0;"
        " @p cp.async.bulk.prefetch.L2.global.L2::cache_hint [$1], $2, c; mov.u32 $0, 0; }",
        "=r,l,r",
        [start.to(tl.int64) + offset, size],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def load_squares(squares, rows, PARTIALS: tl.constexpr):
    """[rows, PARTIALS]: the partial sums of each row's mean square."""
    return tl.load(squares + rows[:, None] * PARTIALS + tl.arange(0, PARTIALS))


@triton.jit
def row_scale(partials, pending, EPS: tl.constexpr):
    """The RMSNorm factor [rows, 1] from `load_squares`, or 1 if no norm is `pending`."""
    return tl.where(pending != 0, tl.rsqrt(tl.sum(partials, 1) + EPS), 1.0)[:, None]


@triton.jit
def in_registers(x):
    """Return `x` through a register move, which is then the first use of its load.

    With a barrier before this, a run of loads is in flight all at once. Left alone, the compilers
    stage each load to shared memory before issuing the next one, and the latencies add up.
    """
    if COMPILED:
        PACK: tl.constexpr = 32 // x.dtype.primitive_bitwidth
        x = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r", [x], dtype=x.dtype, is_pure=False, pack=PACK
        )
    return x


@triton.jit
def times_sigmoid(factor, x):
    denominator = 1 + tl.exp2(x * -LOG2_E)
    if COMPILED:  # noqa: SIM108 - Triton resolves only the statement at compile time
        y = libdevice.fast_dividef(factor, denominator)
    else:
        y = factor / denominator
    return y


@triton.jit
def silu(x, scale, dtype: tl.constexpr):
    """silu(x * scale), as exactly as a result in dtype needs it.

    The GPU's tanh is one instruction, and is good to 11 bits. That is enough for bfloat16's 8.
    """
    if COMPILED and dtype == tl.bfloat16:
        half = x * (0.5 * scale)
        tanh = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [half], dtype=tl.float32, is_pure=True, pack=1
        )
        y = tl.fma(half, tanh, half)
    else:
        y = times_sigmoid(x * scale, x * scale)
    return y


@triton.jit
def halves(x):
    """Undo `layout.interleave` on the columns. Both halves share a thread, so nothing moves."""
    M: tl.constexpr = x.shape[0]
    N: tl.constexpr = x.shape[1]
    a, b = tl.split(tl.permute(tl.reshape(x, (M, N // 16, 2, 8)), (0, 1, 3, 2)))
    return tl.reshape(a, (M, N // 2)), tl.reshape(b, (M, N // 2))


@triton.jit
def rotate(x, position, n0, HEAD_DIM: tl.constexpr, HEAD: tl.constexpr, LOG2_THETA: tl.constexpr):
    """Rotate the q and k columns of x, a tile of the packed qkv that starts at column n0.

    Computing the angles is cheaper than loading tables and moving them to the matmul's layout.
    """
    M: tl.constexpr = x.shape[0]
    N: tl.constexpr = x.shape[1]
    SPAN: tl.constexpr = min(N, HEAD)  # the columns of one q, k or v, which all have like angles
    pair = (n0 % HEAD if N < HEAD else 0) // 2 + tl.arange(0, SPAN // 2)  # that turn together
    turns_per_position = tl.exp2(pair * (-2 * LOG2_THETA / HEAD_DIM)) * (1 / _TAU)
    turns = position[:, None, None] * turns_per_position[None, None, :]
    angle = (turns - tl.floor(turns + 0.5)) * _TAU  # [M, 1, SPAN / 2], from -pi to pi
    if COMPILED:  # within one turn, these are good to 1e-6
        cos, sin = libdevice.fast_cosf(angle), libdevice.fast_sinf(angle)
    else:
        cos, sin = tl.cos(angle), tl.sin(angle)
    # A head's columns are q, k and v in turn, and v does not rotate.
    rotates = ((n0 // HEAD + tl.arange(0, N // SPAN)) % 3 < 2)[None, :, None]
    cos = tl.reshape(tl.where(rotates, cos, 1.0), (M, N // 2))
    sin = tl.reshape(tl.where(rotates, sin, 0.0), (M, N // 2))
    u, w = halves(x)
    both = tl.reshape(tl.join(u * cos - w * sin, w * cos + u * sin), (M, N // 16, 8, 2))
    return tl.reshape(tl.permute(both, (0, 1, 3, 2)), (M, N))
