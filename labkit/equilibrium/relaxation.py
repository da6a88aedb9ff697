"""Equilibrium propagation by small steps along the force, with the five levers."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .block import Force, Weights, loss_slope
from .compiling import compiled
from .correction import asymmetry
from .settings import Settings
from .solver import Diverged, Settled, Solver, Watch

# TF32 can hold the residual just above the tolerance. One that is below this noise, and has hardly
# fallen in so many steps, ends the free phase: more steps would only make `base` look slower.
_TF32_NOISE, _STALL = 1e-3, 10


class Relaxation(Solver):
    def __init__(self, force: Force, settings: Settings, levers: Collection[str] = ()) -> None:
        if "hf" in levers and not settings.tracking:
            raise ValueError("hf needs tracking: without it the two corrections are not opposites")
        super().__init__(replace(force, fused="sd" in levers), settings)
        self._levers = levers

    def free(self, w: Weights, x: Tensor, watch: Watch | None = None) -> Settled:
        s, z, step = self.settings, self.force.start(x), self._prepared(free_step, x)
        noise = min(_TF32_NOISE, 10 * s.tolerance) * _rounds_to_tf32(x)
        earlier = deque[Tensor](maxlen=_STALL + 1)
        for taken in range(2 * s.free_steps + 1):
            moved, pushed = step(self.force, s.eps, w, z, x)
            if taken >= s.free_steps - _STALL:
                earlier.append(pushed.norm() / z.norm())
            if taken >= s.free_steps:
                residual = earlier[-1].item()
                stalled = len(earlier) > _STALL and noise > residual > 0.98 * earlier[0]
                if not residual > s.tolerance or stalled or taken == 2 * s.free_steps:
                    break
            z = moved
            if watch:
                watch(z)
        return Settled(z, residual, taken)

    def adjoint(
        self, w: Weights, x: Tensor, z: Tensor, targets: Tensor, watch: Watch | None = None
    ) -> Settled:
        s, step = self.settings, self._prepared(nudged_step, x)
        nudges, states = (z.new_tensor(s.beta), z.new_tensor(-s.beta)), [z, z.clone()]
        corrections = [torch.zeros_like(z)] * 2
        estimates = Estimates(z, averaged="avg" in self._levers)
        for taken in range(s.nudged_steps * (2 if "t80" in self._levers else 1)):
            if s.corrected and taken and taken % s.refresh_every == 0:
                corrections = self._corrections(w, z, *states)
            states = [
                step(self.force, s.eps, w, state, x, targets, nudge, correction)
                for state, nudge, correction in zip(states, nudges, corrections, strict=True)
            ]
            estimates.add((states[1] - states[0]) / (2 * s.beta))
            if watch:
                watch(estimates.latest)
        return estimates.settled()

    def _corrections(self, w: Weights, z: Tensor, plus: Tensor, minus: Tensor) -> list[Tensor]:
        correct = self._prepared(asymmetry, z)
        middle = (plus + minus) / 2 if self.settings.tracking else z
        first = correct(self.force, w, middle, plus - middle)
        if "hf" in self._levers:
            return [first, -first]
        return [first, correct(self.force, w, middle, minus - middle)]

    def _prepared(self, function: Callable[..., Any], x: Tensor) -> Callable[..., Any]:
        if "cmp" not in self._levers:
            return function
        own = compiled(function, self.force, self.settings.eps, x.shape, x.dtype, x.device)
        self.compiled.add(own)
        return own


def _rounds_to_tf32(x: Tensor) -> bool:
    return (
        x.is_cuda
        and x.dtype == torch.float32
        and torch.cuda.get_device_capability(x.device)[0] >= 8
    )


def free_step(force: Force, eps: float, w: Weights, z: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    pushed = force(w, z, x)
    return z.add(pushed, alpha=eps), pushed


def nudged_step(
    force: Force, eps: float, w: Weights, z: Tensor, x: Tensor, targets: Tensor, nudge: Tensor,
    correction: Tensor,
) -> Tensor:  # fmt: skip
    return z.add(force(w, z, x) - nudge * loss_slope(w, z, targets) - correction, alpha=eps)


class Estimates:
    """Keeps the adjoint that changed least in its step, or its plateau's mean, in fixed memory.

    A plateau starts where the change falls below half of that at the last start, and holds every
    later step whose change is at most twice its own first. The host never waits for a step.
    """

    def __init__(self, like: Tensor, averaged: bool = False) -> None:
        self.latest = self._kept = torch.zeros_like(like)
        self._averaged, self._changes = averaged, list[Tensor]()
        self._bar, self._count = like.new_tensor(torch.inf), like.new_tensor(1.0)

    def add(self, estimate: Tensor) -> None:
        change = (estimate - self.latest).norm()
        self._changes.append(change)
        self.latest = estimate
        better = change < (self._bar / 2 if self._averaged else self._bar)
        self._bar = torch.where(better, change, self._bar)
        if self._averaged:
            level = change <= 2 * self._bar
            self._kept = torch.where(level, self._kept + estimate, self._kept)
            self._count = torch.where(better, 1, self._count + level)
        self._kept = torch.where(better, estimate, self._kept)

    def settled(self) -> Settled:
        """It has diverged if the change never halved, and ends above where it began."""
        changes = torch.stack(self._changes)
        changes = changes / changes[0].clamp(min=torch.finfo(changes.dtype).tiny)
        least, last = changes.nan_to_num(torch.inf).min().item(), changes[-1].item()
        if least > 0.5 and not last <= 1:
            raise Diverged("nudged", last, len(changes))
        return Settled(self._kept / self._count, least, len(changes))
