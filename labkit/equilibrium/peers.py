"""The gradient by other means than nudging."""

from __future__ import annotations

import torch
from torch import Tensor

from .anderson import History, mixed
from .block import Force, Weights, embed, loss_slope, mean_loss
from .correction import cotangent
from .relaxation import Estimates, Relaxation
from .settings import Settings
from .solver import Penalties, Settled, Watch
from .tuned import Tuned, noise_of


class Implicit(Relaxation):
    """`sd`, with the nudged phase replaced by as many steps on Jᵀ λ + ∇l = 0 itself."""

    def __init__(self, force: Force, settings: Settings) -> None:
        super().__init__(force, settings, ["sd"])

    def adjoint(
        self, w: Weights, x: Tensor, z: Tensor, targets: Tensor, watch: Watch | None = None
    ) -> Settled:
        pull = torch.func.vjp(lambda state: self.force(w, state, x), z)[1]
        slope, estimates = loss_slope(w, z, targets), Estimates(z)
        for _ in range(self.settings.nudged_steps):
            adjoint = estimates.latest
            estimates.add(adjoint.add(pull(adjoint)[0] + slope, alpha=self.settings.eps))
            if watch:
                watch(estimates.latest)
        return estimates.settled()


class ImplicitTuned(Tuned):
    """The same equation, with all that `tuned` has."""

    def adjoint(
        self, w: Weights, x: Tensor, z: Tensor, targets: Tensor, watch: Watch | None = None
    ) -> Settled:
        space = self.space
        dtype, own = next(iter(space.weights.items()))
        slope = space.hold("slope", loss_slope(w, z, targets))
        adjoint = space.hold("adjoint", self.force.start(slope))
        step = space.stepper(_adjoint_step, self.force, own, adjoint, z, slope)
        return self._adjoint(step, noise_of(dtype), adjoint.clone, watch)


def _adjoint_step(
    force: Force, w: Weights, adjoint: Tensor, z: Tensor, slope: Tensor, history: History
) -> Tensor:
    pushed = slope - (1 + force.damping) * adjoint + cotangent(force, w, z, adjoint)
    adjoint.copy_(mixed(history, adjoint, pushed, force.damping))
    return pushed.norm() / slope.norm().clamp(min=1e-30)


class Backprop(Relaxation):
    """`sd`, differentiated through exactly `free_steps` steps, all of which it has to keep."""

    def __init__(self, force: Force, settings: Settings) -> None:
        super().__init__(force, settings, ["sd"])
        self._tape: tuple[dict[str, Tensor], Tensor] | None = None

    def free(self, w: Weights, x: Tensor, watch: Watch | None = None) -> Settled:
        self._tape = None
        leaves = {name: value.detach().requires_grad_() for name, value in w.items()}
        leaves["x"] = x.detach().requires_grad_()
        with torch.enable_grad():
            z = self.force.start(leaves["x"])
            for _ in range(self.settings.free_steps):
                z = z.add(self.force(leaves, z, leaves["x"]), alpha=self.settings.eps)
                if watch:
                    watch(z.detach())
        self._tape, z = (leaves, z), z.detach()
        return Settled(z, (self.force(w, z, x).norm() / z.norm()).item(), self.settings.free_steps)

    def adjoint(
        self, w: Weights, x: Tensor, z: Tensor, targets: Tensor, watch: Watch | None = None
    ) -> Settled:
        return Settled(z.new_empty(0), 0.0, 0)

    @torch.enable_grad()
    def gradient(
        self, w: Weights, batch: Tensor, z: Tensor, adjoint: Tensor, penalties: Penalties | None
    ) -> dict[str, Tensor]:
        assert self._tape is not None
        (leaves, taped), self._tape = self._tape, None
        total, x = mean_loss(leaves, taped, batch[:, 1:]), leaves.pop("x")
        if penalties:
            total = total + penalties.of(self.force, leaves, z, x)[1]
        total.backward()
        embed(leaves, batch[:, :-1]).backward(x.grad)
        return {name: value.grad for name, value in leaves.items() if value.grad is not None}
