"""Lets a kernel avoid what Triton's interpreter cannot run: PTX, libdevice and bfloat16 dots."""

import triton
import triton.language as tl

COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)
