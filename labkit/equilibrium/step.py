"""The whole training step: free phase, nudged phases, gradient and update."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..hardware.device import made_current, using_tf32
from .block import Block, Force, check_batch, embed, loss_slope, mean_loss
from .levers import levers_of
from .optimizer import make_optimizer
from .peers import Backprop, Implicit, ImplicitTuned
from .relaxation import Relaxation
from .settings import Settings
from .solver import Diverged, Penalties, Settled, Solver, Watch
from .tuned import Tuned

PHASES = ("free", "nudged", "gradient", "update")
_SOLVERS: dict[str, type[Solver]] = {
    "tuned": Tuned,
    "implicit": Implicit,
    "implicit_tuned": ImplicitTuned,
    "backprop": Backprop,
}


@dataclass(frozen=True)
class Outcome:
    loss: float  # nats a byte, before the update and without the penalties
    residual: float  # |F| / |z| at the end of the free phase
    nudge: float  # beta |∇l| / ((1 + c) |z|): about the share of the state by which it moves
    free_steps: int
    nudged_steps: int
    gradient: dict[str, Tensor]  # by the block's parameter names


class Step:
    """Call it with a batch of (B, T + 1) bytes to train `block` in place.

    `configuration` is `base`, `full`, levers joined by `+`, `tuned`, or one of the peers
    `implicit`, `implicit_tuned` and `backprop`. Only parameters that require a gradient move.
    """

    def __init__(
        self, block: Block, configuration: str = "tuned", settings: Settings | None = None,
        *, learning_rate: float = 0.0, seed: int = 0,
    ) -> None:  # fmt: skip
        self.block, settings = block, settings or Settings()
        self.optimizer = make_optimizer(block, learning_rate)
        force, kind = Force(block.heads, block.damping), _SOLVERS.get(configuration.strip().lower())
        self._solver = (
            kind(force, settings) if kind else Relaxation(force, settings, levers_of(configuration))
        )
        self._random = torch.Generator(block.token.device).manual_seed(seed)

    @property
    def settings(self) -> Settings:
        return self._solver.settings

    def _adjust(self, **changes: Any) -> None:
        self._solver.settings = replace(self.settings, **changes)

    def __call__(
        self, batch: Tensor, span: Callable[[str], Any] = contextlib.nullcontext
    ) -> Outcome:
        """With the penalties. Each phase runs inside `with span(name)`. May raise `Diverged`."""
        outcome = self._outcome(batch, True, span, {})
        with span("update"):
            moving = {n: value for n, value in self.block.named_parameters() if value.requires_grad}
            gradients = [outcome.gradient[name] for name in moving]
            size = torch.nn.utils.get_total_norm(gradients)
            if not size.isfinite():
                raise Diverged("gradient", size.item(), outcome.nudged_steps)
            for value, gradient in zip(moving.values(), gradients, strict=True):
                value.grad = (gradient / size.clamp(min=1)).contiguous()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return outcome

    def gradient(self, batch: Tensor, watch: Mapping[str, Watch] | None = None) -> Outcome:
        """Of the loss alone, with no update.

        After each step, `watch["free"]` is called with the state, and `watch["nudged"]` with the
        adjoint of the summed loss. Copy what you keep.
        """
        return self._outcome(batch, False, contextlib.nullcontext, watch or {})

    def loss(self, batch: Tensor) -> float:
        """Nats a byte, from the free phase alone."""
        with self._computing(batch) as batch:
            w = self.block.weights()
            return mean_loss(w, self._free(embed(w, batch[:, :-1])).value, batch[:, 1:]).item()

    def _outcome(
        self, batch: Tensor, penalised: bool, span: Callable[[str], Any], watch: Mapping[str, Watch]
    ) -> Outcome:
        with self._computing(batch) as batch:
            w, targets = self.block.weights(), batch[:, 1:]
            with span("free"):
                x = embed(w, batch[:, :-1])
                free = self._free(x, watch.get("free"))
                z = free.value
            with span("nudged"):
                nudged = self._solver.adjoint(w, x, z, targets, watch.get("nudged"))
            with span("gradient"):
                penalties = self._penalties(z) if penalised else None
                gradient = self._solver.gradient(w, batch, z, nudged.value, penalties)
                loss = mean_loss(w, z, targets).item()
            nudge = self.settings.beta * (loss_slope(w, z, targets).norm() / z.norm()).item()
        nudge /= 1 + self.block.damping
        return Outcome(loss, free.residual, nudge, free.steps, nudged.steps, gradient)

    def _free(self, x: Tensor, watch: Watch | None = None) -> Settled:
        free = self._solver.free(self.block.weights(), x, watch)
        if not free.residual <= self.settings.diverged_above:
            raise Diverged("free", free.residual, free.steps)
        return free

    def _penalties(self, z: Tensor) -> Penalties | None:
        s = self.settings
        weights = s.jacobian_penalty, s.slow_penalty, s.residual_penalty
        if not any(weights):
            return None
        noise = torch.randn(2, *z.shape, generator=self._random, dtype=z.dtype, device=z.device)
        return Penalties(noise, *z.new_tensor(weights))

    @contextlib.contextmanager
    def _computing(self, batch: Tensor) -> Iterator[Tensor]:
        batch = check_batch(self.block, batch)
        # Handing each small backward pass to autograd's own thread can double an eager step's time.
        one_thread = torch.autograd.set_multithreading_enabled(False)
        with one_thread, torch.no_grad(), made_current(batch.device), using_tf32(True):
            yield batch
