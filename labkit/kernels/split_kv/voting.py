"""Ask all threads of a program whether any holds a large weight, at the cost of one barrier.

`tl.max` would take ten shuffles and two barriers, while a wide tile's tensor cores wait. Triton has
no other way from a tensor to a scalar, so the ballot is a PTX register that is used by name.
"""

import triton
import triton.language as tl

from ..interpreter import COMPILED

_DECLARE = tl.constexpr(".reg .pred ballot; mov.pred ballot, 0; mov.u32 $0, 0;")
_MARK = tl.constexpr("setp.gtu.or.f32 ballot, $1, $2, ballot; mov.u32 $0, 0;")
_COUNT = tl.constexpr(
    "bar.red.or.pred ballot, 0, ballot; selp.u32 $0, 1, 0, ballot; mov.pred ballot, 0;"
)


@triton.jit
def declare_ballot():
    """Call this once, at the start of a kernel that calls `any_above`."""
    if COMPILED:
        tl.inline_asm_elementwise(_DECLARE, "=r", [], tl.int32, False, 1)


@triton.jit
def any_above(weights, limit):
    """Whether any of the float32 `weights` is above `limit`, or is NaN."""
    if COMPILED:
        tl.inline_asm_elementwise(_MARK, "=r,f,f", [weights, limit], tl.int32, False, 1)
        found = tl.inline_asm_elementwise(_COUNT, "=r", [], tl.int32, False, 1)
    else:
        found = tl.max(tl.where(weights <= limit, 0, 1))
    return found != 0
