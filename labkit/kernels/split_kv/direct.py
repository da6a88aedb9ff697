"""Load and store in the tensor cores' own layout, by inline PTX.

`tl.load` and `tl.store` choose a layout for themselves. Moving a tile to it takes barriers and a
trip through shared memory, which a short call feels.
"""

import triton
import triton.language as tl

from ..interpreter import COMPILED

_IF_SET = "{ .reg .pred p; setp.ne.u32 p, $4, 0; mov.u32 $0, 0; @p "
_STORE_FLOATS = tl.constexpr(_IF_SET + "st.global.v2.f32 [$1], {$2, $3}; }")
_STORE_HALVES = tl.constexpr(_IF_SET + "st.global.v2.b16 [$1], {$2, $3}; }")


@triton.jit
def load_flags(at):
    """Load booleans."""
    if COMPILED:
        byte = tl.inline_asm_elementwise("ld.global.u8 $0, [$1];", "=r,l", [at], tl.int32, True, 1)
    else:
        byte = tl.load(at)
    return byte != 0


@triton.jit
def store_pairs(at, first, second, mask):
    """Store `first` at each address, and `second` after it. `at` is aligned to such a pair."""
    if COMPILED:
        operands = [at.to(tl.int64), first, second, mask.to(tl.int32)]
        if first.dtype == tl.float32:
            tl.inline_asm_elementwise(_STORE_FLOATS, "=r,l,f,f,r", operands, tl.int32, False, 1)
        else:
            tl.inline_asm_elementwise(_STORE_HALVES, "=r,l,h,h,r", operands, tl.int32, False, 1)
    else:
        tl.store(at, first, mask)
        tl.store(at + 1, second, mask)


@triton.jit
def store_rows(at, tile, is_row, WIDTH: tl.constexpr):
    """Store the first WIDTH columns of `tile` [M, V], in the rows that start at `at` [M]."""
    M: tl.constexpr = tile.shape[0]
    V: tl.constexpr = tile.shape[1]
    tile = tile.to(at.dtype.element_ty)
    if WIDTH % 2:  # the rows are not aligned to pairs
        column = tl.arange(0, V)
        tl.store(at[:, None] + column, tile, is_row[:, None] & (column < WIDTH))
    else:
        column = 2 * tl.arange(0, V // 2)
        even, odd = tl.split(tl.reshape(tile, (M, V // 2, 2)))  # a thread holds both of a pair
        store_pairs(at[:, None] + column, even, odd, is_row[:, None] & (column < WIDTH))
