"""What a kernel may do under dependent launch, while the kernel ahead of it still runs.

It may compute addresses, and ask L2 for lines. L2 is coherent, so a later write is still seen.
"""

import triton
import triton.language as tl

_LINE = tl.constexpr(64)  # 16-bit channels in a line of L2
_PREFETCH = tl.constexpr("prefetch.global.L2 [$1]; mov.u32 $0, 0;")
_WAIT_UNLESS_ZERO = tl.constexpr(
    "{ .reg .pred p; setp.ne.u64 p, $1, 0; @p griddepcontrol.wait; mov.u32 $0, 0; }"
)


@triton.jit
def prefetch(start, at):
    """Ask L2 for the lines at `start + at`, unless `start` is None."""
    if start is not None:
        tl.inline_asm_elementwise(
            _PREFETCH, "=r,l", [(start + at).to(tl.int64)], tl.int32, False, 1
        )


@triton.jit
def prefetch_slots(first, slots, TOKEN: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr):
    """Ask L2 for one head of a 16-bit cache, at `slots` [N] from the slot `first`."""
    channels = tl.minimum(_LINE * tl.arange(0, max(1, BLOCK // _LINE)), DIM - 1)
    prefetch(first, slots.to(tl.int64)[:, None] * TOKEN + channels)


@triton.jit
def wait_with_addresses(q_at, k_at, v_at):
    """Wait for the kernel ahead, but compute these addresses first.

    ptxas would move a plain wait ahead of all arithmetic. This one depends on the addresses being
    other than null, which a query's always is.
    """
    bits = q_at.to(tl.int64) | k_at.to(tl.int64) | v_at.to(tl.int64)
    tl.inline_asm_elementwise(_WAIT_UNLESS_ZERO, "=r,l", [bits], tl.int32, False, 1)
