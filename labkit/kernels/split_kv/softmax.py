"""The arithmetic of the online softmax, in base 2.

A query keeps three running values over the keys that it has seen: `row_max` is the largest score,
`row_sum` the sum of exp2(score - row_max), and `acc` the sum of the values with those weights.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice

from ..interpreter import COMPILED

INF = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def dot(a, b, acc):
    """Return a @ b + acc in float32."""
    if not COMPILED:  # the interpreter cannot multiply bfloat16
        a = a.to(tl.float32)
        b = b.to(tl.float32)
    return tl.dot(a, b, acc)


@triton.jit
def tanh(x):
    if COMPILED:  # noqa: SIM108 - Triton resolves only the statement at compile time
        y = libdevice.tanh(x)
    else:
        y = 2 / (1 + tl.exp(tl.minimum(-2 * x, 80.0))) - 1
    return y


@triton.jit
def rescaled(row_max, scores):
    """Return each row's new maximum, its scores' weights, and the factor for the earlier sums."""
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    shift = tl.where(new_max == -INF, 0.0, new_max)  # -inf minus itself would be NaN
    weights = tl.exp2(scores - shift[:, None])
    decay = tl.exp2(row_max - shift)
    return new_max, weights, decay


@triton.jit
def with_sink(acc, row_max, row_sum, sink):
    """Return the running values after one more key, of natural score `sink` and value zero."""
    row_max, weight, decay = rescaled(row_max, sink[:, None] * LOG2_E)
    return acc * decay[:, None], row_max, row_sum * decay + tl.sum(weight, 1)


@triton.jit
def normalised(acc, row_max, row_sum):
    """Return the result and its natural log-sum-exp. With no key, they are 0 and +inf."""
    empty = row_sum == 0
    row_sum = tl.where(empty, 1.0, row_sum)
    log_sum = (row_max + tl.log2(row_sum)) * (1 / LOG2_E)
    return acc * (1 / row_sum)[:, None], tl.where(empty, INF, log_sum)
