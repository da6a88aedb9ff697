"""The arithmetic of the online softmax, in base 2."""

import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice

from ..interpreter import COMPILED

INF = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def dot(a, b, total):
    if not COMPILED:  # the interpreter cannot multiply bfloat16
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total)


@triton.jit
def tanh(x):
    if COMPILED:  # noqa: SIM108 - Triton resolves only the statement at compile time
        y = libdevice.tanh(x)
    else:
        y = 2 / (1 + tl.exp(tl.minimum(-2 * x, 80.0))) - 1
    return y


@triton.jit
def rescaled(top, scores):
    """Each row's new maximum, its scores' weights, and the factor for what was summed before."""
    new_top = tl.maximum(top, tl.max(scores, 1))
    shift = tl.where(new_top == -INF, 0.0, new_top)
    return new_top, tl.exp2(scores - shift[:, None]), tl.exp2(top - shift)


@triton.jit
def normalised(total, top, weight):
    """The result and its natural log-sum-exp. With no key, they are 0 and +inf."""
    empty = weight == 0
    weight = tl.where(empty, 1.0, weight)
    log_sum = (top + tl.log2(weight)) * (1 / LOG2_E)
    return total * (1 / weight)[:, None], tl.where(empty, INF, log_sum)
