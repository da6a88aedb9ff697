"""The reference: the implicit gradient in float64, and its check by finite differences."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from .anderson import History, mixed
from .block import Block, Force, Weights, check_batch, embed, loss_slope, mean_loss
from .relaxation import free_step
from .settings import Settings
from .solver import Diverged, weight_gradient

_RESIDUAL, _ROUNDS, _MIXED_STEPS, _PLAIN_STEPS = 1e-11, 8, 200, 400


@dataclass(frozen=True)
class Exact:
    loss: float
    gradient: dict[str, Tensor]
    state: Tensor
    adjoint: Tensor  # of the summed loss
    contraction: float  # the factor by which a plain step shrinks the residual, late in the phase


@torch.no_grad()
def exact_gradient(block: Block, batch: Tensor, settings: Settings | None = None) -> Exact:
    """Plain steps choose the fixed point. Both equations are then solved to a residual of 1e-11."""
    s, batch = settings or Settings(), check_batch(block, batch)
    force, w = _in_float64(block)
    x, targets, residuals = embed(w, batch[:, :-1]), batch[:, 1:], list[float]()
    z = force.start(x)
    for _ in range(2 * s.free_steps + 1):
        z, pushed = free_step(force, s.eps, w, z, x)
        residuals.append((pushed.norm() / z.norm()).item())
        if len(residuals) > 1 and not residuals[-1] > 1e-8:
            break
    if not residuals[-1] <= s.diverged_above:
        raise Diverged("free", residuals[-1], len(residuals) - 1)
    late = max(1, len(residuals) // 3)
    contraction = (residuals[-1] / (residuals[-1 - late] or 1)) ** (1 / late)
    z = _solve("free", lambda state: force(w, state, x), z, force.damping)
    pull, slope = torch.func.vjp(lambda state: force(w, state, x), z)[1], loss_slope(w, z, targets)
    adjoint = _solve("adjoint", lambda a: pull(a)[0] + slope, force.start(slope), force.damping)
    gradient = weight_gradient(force, w, batch, z, adjoint)
    return Exact(mean_loss(w, z, targets).item(), gradient, z, adjoint, contraction)


@torch.no_grad()
def finite_difference_error(block: Block, batch: Tensor, exact: Exact, seed: int = 0) -> float:
    """The relative error of `exact`'s slope, against central differences of the settled loss.

    The direction moves every tensor by the same share of its size, half along its own gradient and
    half at random: a gradient that is wrong in any one of them shows.
    """
    batch, size, (force, w) = check_batch(block, batch), 1e-6, _in_float64(block)
    random, direction = torch.Generator(batch.device).manual_seed(seed), {}
    for name, value in w.items():
        parts = exact.gradient[name], torch.empty_like(value).normal_(generator=random)
        unit = sum(
            torch.nn.functional.normalize(part.flatten(), dim=0, eps=1e-300) for part in parts
        )
        direction[name] = value.norm().clamp(min=1) * torch.as_tensor(unit).view_as(value)

    def loss_at(shift: float) -> float:
        moved = {name: value + shift * direction[name] for name, value in w.items()}
        x = embed(moved, batch[:, :-1])
        z = _solve("free", lambda state: force(moved, state, x), exact.state, force.damping)
        return mean_loss(moved, z, batch[:, 1:]).item()

    slope = (loss_at(size) - loss_at(-size)) / (2 * size)
    return abs((flat(exact.gradient) @ flat(direction)).item() / slope - 1)


@torch.no_grad()
def true_residual(block: Block, batch: Tensor, z: Tensor) -> float:
    """|F| / |z| in float64, whatever precision `z` was found in."""
    (force, w), z = _in_float64(block), z.double()
    return (force(w, z, embed(w, check_batch(block, batch)[:, :-1])).norm() / z.norm()).item()


def flat(gradient: Mapping[str, Tensor]) -> Tensor:
    return torch.cat([gradient[name].flatten() for name in sorted(gradient)]).double()


def _in_float64(block: Block) -> tuple[Force, Weights]:
    w = {name: value.double() for name, value in block.weights().items()}
    return Force(block.heads, block.damping), w


def _solve(phase: str, push: Callable[[Tensor], Tensor], z: Tensor, damping: float) -> Tensor:
    """Anderson steps stall where the force is small but not zero. Plain steps pass through."""
    for _ in range(_ROUNDS):
        trial, history = z, History.like(z)
        for _ in range(_MIXED_STEPS):
            pushed = push(trial)
            if (residual := (pushed.norm() / trial.norm().clamp(min=1e-300)).item()) <= _RESIDUAL:
                return trial
            trial = mixed(history, trial, pushed, damping)
        for _ in range(_PLAIN_STEPS):
            z = z + push(z) / (2 + 2 * damping)
    raise Diverged(phase, residual, _ROUNDS * (_MIXED_STEPS + _PLAIN_STEPS))
