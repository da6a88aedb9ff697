"""A Triton kernel that is not labkit's."""

import triton
import triton.language as tl


@triton.jit
def first_kernel(x):
    tl.store(x, 1)
