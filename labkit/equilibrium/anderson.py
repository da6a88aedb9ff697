"""Anderson acceleration in place, with no wait for the host, so that it fits a CUDA graph."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

MEMORY = 4  # earlier steps that are mixed
_REACH = 0.8  # of the step that would cancel the force's own decay
_RIDGE = 1e-4


class History(NamedTuple):
    """Each sequence of the batch is a problem of its own, with N numbers."""

    moved: Tensor  # (MEMORY, B, N): states, each after a plain step
    pushes: Tensor  # (MEMORY, B, N): the forces at them
    gram: Tensor  # (B, MEMORY, MEMORY): the forces' inner products; zero for an empty slot
    slot: Tensor  # (1,): the next to fill

    @classmethod
    def like(cls, state: Tensor) -> History:
        moved, pushes = (state.new_zeros(MEMORY, *state.flatten(1).shape) for _ in range(2))
        slot = torch.zeros(1, dtype=torch.long, device=state.device)
        return cls(moved, pushes, state.new_zeros(len(state), MEMORY, MEMORY), slot)

    def clear(self) -> None:
        for part in self:
            part.zero_()


def mixed(history: History, state: Tensor, pushed: Tensor, damping: float) -> Tensor:
    """The next state: the mix of the last steps whose forces come closest to cancelling."""
    moved, pushes, gram, slot = history
    push = pushed.flatten(1)
    moved.index_copy_(0, slot, (state.flatten(1) + _REACH / (1 + damping) * push)[None])
    pushes.index_copy_(0, slot, push[None])
    newest = torch.arange(MEMORY, device=slot.device) == slot
    products = (pushes * push).sum(2).T + 1e-30 * newest  # so that a zero force counts as filled
    gram.copy_(torch.where(newest[:, None], products[:, None], gram))
    gram.copy_(torch.where(newest, products[:, :, None], gram))
    slot.copy_((slot + 1) % MEMORY)
    return (_shares(gram).T[:, :, None] * moved).sum(0).view_as(state)


def _shares(gram: Tensor) -> Tensor:
    """Minimises aᵀ gram a where a sums to 1. torch's own solvers would wait for the host."""
    squares, one = gram.diagonal(dim1=1, dim2=2), torch.eye(MEMORY, device=gram.device)
    scale = torch.where(squares > 0, squares.rsqrt(), 0)
    cosines = gram * scale[:, None] * scale[:, :, None]
    system = torch.cat([cosines + _RIDGE * one, (scale / scale.amax(1, True))[:, :, None]], 2)
    for at in range(MEMORY):  # Gauss-Jordan; a positive definite matrix needs no pivoting
        row = system[:, at, None] / system[:, at, at, None, None]
        system = torch.where(one[at, :, None] > 0, row, system - system[:, :, at, None] * row)
    shares = system[:, :, -1] * scale
    return shares / shares.sum(1, keepdim=True)
