"""The same step, as fast as we can make it.

Both phases take Anderson steps and stop early, and the two nudged states are one batch. On a GPU
from Ampere on, each kind of step is compiled and replayed from a CUDA graph. It computes in float16
until rounding stops its progress, and the free phase then goes on in float32 without TF32.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..hardware.device import runs_triton, using_tf32
from ..kernels.graphs import capture
from .anderson import History, mixed
from .block import Force, Weights, loss_slope
from .compiling import Compiled, compiled
from .correction import asymmetry
from .settings import Settings
from .solver import (
    Diverged,
    Penalties,
    Settled,
    Solver,
    Watch,
    lowered,
    weight_gradient,
)

NUDGED_TOLERANCE = 1e-2  # of the nudge
_NOISE_ULPS = 4  # a residual below this many roundings that stops falling is rounding


class Tuned(Solver):
    """What it returns lies in its own buffers, which the next batch overwrites."""

    def __init__(self, force: Force, settings: Settings) -> None:
        if not (settings.corrected and settings.tracking and settings.refresh_every == 1):
            raise ValueError("tuned always corrects, at the midpoint and at every step")
        super().__init__(replace(force, fused=True), settings)
        self.space: Workspace

    def free(self, w: Weights, x: Tensor, watch: Watch | None = None) -> Settled:
        if not hasattr(self, "space") or not self.space.fits(x):
            self.space = Workspace(w, x, self.compiled)
        s, space, taken, residual = self.settings, self.space, 0, math.inf
        space.load(w)
        x, z = space.hold("x", x), space.hold("z", self.force.start(x))
        ahead = space.hold("ahead", z)
        for dtype, own in space.weights.items():
            ahead.copy_(z)
            step = space.stepper(_free_step, self.force, own, ahead, x, last=z)
            left = max(1, 2 * s.free_steps - taken)
            seen = watch and functools.partial(watch, z)
            residual, steps = settle(step, s.tolerance, noise_of(dtype), left, seen)
            taken += steps
        return Settled(z, residual, taken)

    def adjoint(
        self, w: Weights, x: Tensor, z: Tensor, targets: Tensor, watch: Watch | None = None
    ) -> Settled:
        space, beta = self.space, self.settings.beta
        dtype, own = next(iter(space.weights.items()))
        pair, targets = space.hold("pair", torch.stack([z, z], 1)), space.hold("targets", targets)
        nudge = (beta * loss_slope(w, z, targets).norm()).clamp(min=torch.finfo(z.dtype).tiny)
        noise = noise_of(dtype) * (z.norm() / nudge).item()
        sizes = space.hold("sizes", torch.stack([z.new_tensor(beta), nudge]))
        step = space.stepper(_nudged_step, self.force, own, pair, space.held["x"], targets, sizes)
        return self._adjoint(step, noise, lambda: (pair[:, 1] - pair[:, 0]) / (2 * beta), watch)

    def gradient(
        self, w: Weights, batch: Tensor, z: Tensor, adjoint: Tensor, penalties: Penalties | None
    ) -> dict[str, Tensor]:
        space = self.space
        if penalties:
            penalties = Penalties(*(space.hold(*item) for item in vars(penalties).items()))
        held = space.hold("batch", batch), z, space.hold("adjoint", adjoint), penalties
        dtype = torch.bfloat16 if space.fast else None  # gradients are too small for float16
        work = functools.partial(weight_gradient, self.force, space.weights[z.dtype], *held, dtype)
        found = space.replayed(("gradient", bool(penalties)), work)()
        return {name: value.clone() for name, value in found.items()}

    def _adjoint(
        self, step: Callable[[], Tensor], noise: float, estimate: Callable[[], Tensor],
        watch: Watch | None,
    ) -> Settled:  # fmt: skip
        seen = (lambda: watch(estimate())) if watch else None
        budget = 2 * self.settings.nudged_steps
        residual, steps = settle(step, NUDGED_TOLERANCE, min(noise, 0.5), budget, seen)
        if not residual < 1:
            raise Diverged("nudged", residual, steps)
        return Settled(estimate(), residual, steps)


def _free_step(force: Force, w: Weights, z: Tensor, x: Tensor, h: History) -> Tensor:
    pushed = force(w, z, x)
    residual = pushed.norm() / z.norm()
    z.copy_(mixed(h, z, pushed, force.damping))
    return residual


def _nudged_step(
    force: Force, w: Weights, pair: Tensor, x: Tensor, targets: Tensor, sizes: Tensor, h: History
) -> Tensor:
    """`pair` is (B, 2, T, D). Returns the force that parts its states, relative to the nudge."""
    beta, nudge, plus, minus = sizes[0], sizes[1], pair[:, 0], pair[:, 1]
    apart = (plus - minus) / (2 * beta)  # of a size that float16 holds
    correction = asymmetry(force, w, (plus + minus) / 2, apart)
    signed = beta * (1 - 2 * torch.arange(2, device=x.device))[:, None, None]
    slope = loss_slope(w, pair, targets[:, None])
    pushed = force(w, pair, x[:, None]) - signed * (slope + correction[:, None])
    pair.copy_(mixed(h, pair, pushed, force.damping))
    return (pushed[:, 0] - pushed[:, 1]).norm() / (2 * nudge)


def noise_of(dtype: torch.dtype) -> float:
    return _NOISE_ULPS * torch.finfo(dtype).eps


def settle(
    step: Callable[[], Tensor], goal: float, noise: float, budget: int,
    watch: Callable[[], None] | None = None,
) -> tuple[float, int]:  # fmt: skip
    """The last residual and the number of steps: until the goal, or a stall within the noise."""
    seen = [math.inf, math.inf]
    for _ in range(budget):
        seen.append(residual := step().item())
        if watch:
            watch()
        if not goal < residual < math.inf or noise > residual > 0.9 * seen[-3]:
            break
    return seen[-1], len(seen) - 2


class Workspace:
    """Buffers at fixed addresses for one shape of batch, and the CUDA graphs that use them."""

    def __init__(self, w: Weights, x: Tensor, used: set[Compiled]) -> None:
        self._case, self._used = (x.shape, x.dtype, x.device), used
        self.fast = runs_triton(x.device) and x.dtype == torch.float32
        own = {name: value.clone() for name, value in w.items()}
        self.weights = {torch.float16: lowered(own, torch.float16)} if self.fast else {}
        self.weights[x.dtype] = own  # the coarsest first
        self.held: dict[str, Tensor] = {}
        self._histories: dict[torch.Size, History] = {}
        self._graphs: dict[Any, Callable[[], Any]] = {}
        self._pool = torch.cuda.graph_pool_handle() if self.fast else None

    def fits(self, x: Tensor) -> bool:
        return self._case == (x.shape, x.dtype, x.device)

    def load(self, w: Weights) -> None:
        for own in self.weights.values():
            for name, value in w.items():
                own[name].copy_(value)

    def hold(self, name: str, value: Tensor) -> Tensor:
        if name not in self.held:
            self.held[name] = torch.empty_like(value, memory_format=torch.contiguous_format)
        return self.held[name].copy_(value)

    def stepper(
        self, function: Callable[..., Tensor], force: Force, w: Weights, state: Tensor,
        *rest: Tensor, last: Tensor | None = None,
    ) -> Callable[[], Tensor]:  # fmt: skip
        """`function(force, w, state, *rest, history)`, which moves `state`, from no history.

        `last` keeps the state that the returned residual belongs to.
        """
        if state.shape not in self._histories:
            self._histories[state.shape] = History.like(state)
        history, kind = self._histories[state.shape], (function, w["qkv"].dtype)
        if self.fast:
            self._used.add(function := compiled(*kind, force, *self._case))

        def work() -> Tensor:
            if last is not None:  # not in `function`, where torch 2.11 copies the state once moved
                last.copy_(state)
            with using_tf32(kind[1] == torch.float16):
                return function(force, w, state, *rest, history)

        start = None if kind in self._graphs else state.clone()
        step = self.replayed(kind, work)
        if start is not None:
            state.copy_(start)  # capturing takes a step
        history.clear()
        return step

    def replayed(self, name: Any, work: Callable[[], Any]) -> Callable[[], Any]:
        """The graphs share their memory, so a result lasts only until the next replay of any."""
        if name not in self._graphs:
            if self.fast:
                graph, result = capture(work, self._case[2], pool=self._pool)

                def replay() -> Any:
                    graph.replay()
                    return result

            self._graphs[name] = replay if self.fast else work
        return self._graphs[name]
