"""What every configuration does in its own way: find the state, the adjoint and the gradient."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .block import MATRICES, Force, Weights, embed, mean_loss
from .compiling import Compiled
from .settings import Settings

Watch = Callable[[Tensor], None]  # sees a phase's estimate after each step


class Diverged(ArithmeticError):
    """A relaxation did not settle, so no update was applied. `residual` is where it ended."""

    def __init__(self, phase: str, residual: float, steps: int) -> None:
        super().__init__(phase, residual, steps)
        self.phase, self.residual, self.steps = phase, residual, steps

    def __str__(self) -> str:
        return (
            f"the {self.phase} phase diverged: its residual is {self.residual:.3g} after "
            f"{self.steps} steps, so no update was applied"
        )


@dataclass(frozen=True)
class Settled:
    """A free phase's residual is |F| / |z|. A nudged phase's is relative to its first."""

    value: Tensor
    residual: float
    steps: int


class Solver:
    """Call `free`, `adjoint` and `gradient` in that order, with the same weights."""

    def __init__(self, force: Force, settings: Settings) -> None:
        self.force, self.settings = force, settings
        self.compiled: set[Compiled] = set()  # what it has used, whoever compiled it

    def free(self, w: Weights, x: Tensor, watch: Watch | None = None) -> Settled:
        raise NotImplementedError

    def adjoint(
        self, w: Weights, x: Tensor, z: Tensor, targets: Tensor, watch: Watch | None = None
    ) -> Settled:
        """Lambda, for the summed loss."""
        raise NotImplementedError

    def gradient(
        self, w: Weights, batch: Tensor, z: Tensor, adjoint: Tensor, penalties: Penalties | None
    ) -> dict[str, Tensor]:
        return weight_gradient(self.force, w, batch, z, adjoint, penalties)


@dataclass(frozen=True)
class Penalties:
    """With J the drive's Jacobian and v unit noise, three terms:

    - `jacobian`: |Jᵀ v|², as a mean over the state's elements. It is Hutchinson's estimate.
    - `slow`: |(Jᵀ / (1 + c))⁴ v|², as a mean over tokens, differentiated in its last factor. It is
      near 1 for a token whose relaxation hardly contracts, and near 0 for the others. The first
      term barely sees one slow direction among hundreds, and alone lets the fixed point be lost.
    - `residual`: |F| / |z|.
    """

    noise: Tensor  # (2, B, T, D)
    jacobian: Tensor
    slow: Tensor
    residual: Tensor

    def of(
        self, force: Force, w: Weights, z: Tensor, x: Tensor, precise: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """F(z), and the penalties there. `precise` is F(z), where `w` is too coarse to give it."""
        z, decay = z.detach().requires_grad_(), 1 + force.damping
        drive = force.by_hand().drive(w, z)  # SDPA has no second derivative
        plain, slow = self.noise
        for _ in range(3):
            slow = torch.autograd.grad(drive, z, slow, retain_graph=True)[0] / decay
        # The two noises are independent, so one product estimates the sum of both terms.
        probe = self.jacobian.sqrt() * plain + (self.slow * z.shape[-1]).sqrt() / decay * slow
        (pulled,) = torch.autograd.grad(drive, z, probe, create_graph=True)
        pushed = x - decay * z.detach() + drive
        if precise is not None:
            pushed = pushed - pushed.detach() + precise
        return pushed, pulled.square().mean() + self.residual * pushed.norm() / z.detach().norm()


@torch.enable_grad()
def weight_gradient(
    force: Force, w: Weights, batch: Tensor, z: Tensor, adjoint: Tensor,
    penalties: Penalties | None = None, dtype: torch.dtype | None = None,
) -> dict[str, Tensor]:  # fmt: skip
    """Of the mean loss: the read-out's own, plus the adjoint times dF/dw."""
    leaves = {name: value.detach().requires_grad_() for name, value in w.items()}
    own, x, targets = lowered(leaves, dtype), embed(leaves, batch[:, :-1]), batch[:, 1:]
    precise = force(w, z, x.detach()) if penalties and dtype else None
    pushed, extra = penalties.of(force, own, z, x, precise) if penalties else (force(own, z, x), 0)
    total = mean_loss(leaves, z, targets) + (adjoint * pushed).sum() / targets.numel() + extra
    return dict(zip(leaves, torch.autograd.grad(total, list(leaves.values())), strict=True))


def lowered(w: Weights, dtype: torch.dtype | None) -> dict[str, Tensor]:
    """With the block's matrices in `dtype`, which the force then computes in."""
    return {**w, **{name: w[name].to(dtype) for name in MATRICES if dtype}}
