"""A linear layer as a tensor train of two cores (Novikov et al. 2015, arXiv:1509.06569).

With inputs n1 x n2 and outputs m1 x m2, the weight is a sum of `rank` Kronecker products of an
(m1, n1) and an (m2, n2) matrix. A token takes 2 * rank * n1 * m2 * (n2 + m1) FLOPs.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

CHUNK_TOKENS = 8192  # bounds the product with the first core, which is `rank` times as wide


@functools.cache
def factors(width: int) -> tuple[int, int]:
    """The squarest split, into multiples of 8 if there is one: tensor cores need those."""
    splits = [(a, width // a) for a in range(1, math.isqrt(width) + 1) if width % a == 0]
    return max(splits, key=lambda pair: (pair[0] % 8 == pair[1] % 8 == 0, pair[0]))


def normal(*shape: int, fan_in: int, **like: Any) -> nn.Parameter:
    """Weights that keep their input's variance."""
    return nn.Parameter(torch.empty(shape, **like).normal_(std=fan_in**-0.5), requires_grad=False)


def apply_outer(outer: Tensor, half: Tensor, out: Tensor | None = None) -> Tensor:
    """(m1, n1 * rank) times each token's (n1 * rank, m2)."""
    return torch.bmm(outer.expand(len(half), -1, -1), half, out=out)


class TensorTrainLinear(nn.Module):
    def __init__(self, outputs: int, inputs: int, rank: int, bias: bool, **like: Any) -> None:
        super().__init__()
        (self.m1, self.m2), (self.n1, self.n2) = factors(outputs), factors(inputs)
        self.inner = normal(rank * self.m2, self.n2, fan_in=self.n2, **like)
        self.outer = normal(self.m1, self.n1 * rank, fan_in=self.n1 * rank, **like)
        self.bias = normal(outputs, fan_in=inputs, **like) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        """(tokens, inputs) to (tokens, outputs)."""
        out = x.new_empty(len(x), self.m1, self.m2)
        for part, target in zip(x.split(CHUNK_TOKENS), out.split(CHUNK_TOKENS), strict=True):
            half = nn.functional.linear(part.reshape(-1, self.n2), self.inner)
            apply_outer(self.outer, half.view(len(part), -1, self.m2), target)
            del half
        return out.flatten(1) if self.bias is None else out.flatten(1).add_(self.bias)
