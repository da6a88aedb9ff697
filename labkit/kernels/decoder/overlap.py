"""What lets a step's kernels overlap, so that DRAM is busy while they wait for one another.

Under dependent launch, a kernel starts while the ones ahead of it still run. Until its `wait`, it
may read only what no kernel of this step writes, and may write nothing. Each kernel has a program
that waits, so a finished kernel implies that all earlier ones have finished.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..split_kv.waiting import prefetch as prefetch_each


@triton.jit
def launch_next(DEPENDENT: tl.constexpr):
    """Let the next kernel start, once every program of this one has come this far."""
    if DEPENDENT:
        gdc_launch_dependents()


@triton.jit
def wait(DEPENDENT: tl.constexpr):
    """Wait until the kernel ahead has finished, and its results can be read."""
    if DEPENDENT:
        gdc_wait()


@triton.jit
def prefetch(start, size):
    """Ask L2 for `size` bytes from `start` on, without waiting. Both are multiples of 16."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; setp.eq.u32 p, t, 0;"
        " setp.gt.and.s32 p, $2, 0, p; @p cp.async.bulk.prefetch.L2.global [$1], $2;"
        " mov.u32 $0, 0; }",
        "=r,l,r",
        [start.to(tl.int64), size],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def prefetch_lines(starts, size):
    """Ask L2 for `size` bytes from each of `starts` [rows, 1] on, 1 KiB of each at a time."""
    offsets = tl.arange(0, 8)[None, :] * 128  # a cache line
    for first in range(0, size, 1024):
        prefetch_each(starts.to(tl.int64), tl.minimum(first + offsets, size - 1))
