"""Rescale a wide tile's `acc` only where that changes it.

A thread there holds 128 floats of `acc`, and the tensor cores wait while it multiplies them.
Triton can branch only for a whole program, after a reduction that would cost as much.
"""

import triton
import triton.language as tl

from ..interpreter import COMPILED

_FLOATS = tl.constexpr(128)  # of a thread: 64 x 512 over 8 warps


@triton.jit
def decayed(acc, decay):
    """Return `acc * decay[:, None]`, for factors up to 1. A thread with only ones skips it."""
    tl.static_assert(acc.numel == 64 * 512)
    if COMPILED:
        operands = [acc, decay[:, None]]
        acc = tl.inline_asm_elementwise(
            _ptx(_FLOATS), _constraints(_FLOATS), operands, tl.float32, True, _FLOATS
        )
    else:
        acc *= decay[:, None]
    return acc


@triton.constexpr_function
def _constraints(count):
    """The results, then the elements in the same registers, and then the factors."""
    return ",".join(["=f"] * count + [str(i) for i in range(count)] + ["f"] * count)


@triton.constexpr_function
def _ptx(count):
    """The least factor comes from a tree, which ptxas folds, as a thread has only two rows."""
    lines = [f".reg .f32 least<{2 * count}>; .reg .pred all_ones;"]
    lines += [f"mov.f32 least{count + i}, ${2 * count + i};" for i in range(count)]
    lines += [f"min.f32 least{i}, least{2 * i}, least{2 * i + 1};" for i in range(count - 1, 0, -1)]
    lines += ["setp.eq.f32 all_ones, least1, 1.0; @all_ones bra DONE;"]
    lines += [f"mul.rn.f32 ${i}, ${i}, ${2 * count + i};" for i in range(count)]
    return "{" + " ".join(lines) + " DONE: }"
