"""One ACT training step after another, from a state that can be saved and restored exactly."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from ...hardware.device import made_current, runs_triton
from ...kernels.graphs import capture
from ..config import HRMConfig
from ..losses import act_losses
from ..model import RecursiveModel, build_model
from ..sudoku.grids import CELLS, Grids
from ..sudoku.symmetry import augment
from .optimizer import Optimizer
from .recipe import Recipe

_SUMS = ("slots", "lm_loss", "q_halt_loss", "halted", "solved", "steps")
# A large prime, which keeps the sequences of nearby seeds apart in the low 32 bits. Those are
# all that a CPU generator reads.
_SEED_STRIDE = 0x9E3779B1


class Trainer:
    """Trains `model` in place, by `recipe`, on `puzzles` and `answers` [N, 81].

    A step's random numbers depend on the seed and its number alone, so a restored run goes on
    exactly as it would have. On a GPU, the whole step is one CUDA graph. If the model has
    been trained for `earlier_steps`, the schedules go on from there, with a new optimiser.
    """

    def __init__(
        self,
        model: RecursiveModel,
        recipe: Recipe,
        puzzles: Grids,
        answers: Grids,
        earlier_steps: int = 0,
    ) -> None:
        self.model = model.train()
        self.recipe = recipe
        self.step = earlier_steps
        self._device = device = model.device
        self._puzzles, self._answers = (torch.tensor(x, device=device) for x in (puzzles, answers))
        self._optimizer = Optimizer(model, recipe, earlier_steps)
        self._levels = None
        if runs_triton(device):
            from .levels import FastLevels  # Triton is absent on macOS

            self._levels = FastLevels(model, recipe.batch_size)
        if recipe.slot_clip:
            for level in {model.inner.level("H"), model.inner.level("L")}:
                clip_slots(level, recipe.slot_clip)
        empty = torch.zeros(recipe.batch_size, CELLS, dtype=torch.long, device=device)
        self._carry = model.initial_carry(_batch(empty, empty))
        self._sums = torch.zeros(len(_SUMS), device=device)
        self._most_steps = torch.ones((), dtype=torch.int32, device=device)
        self._run: Callable[[], object] | None = None

    def state(self) -> dict[str, Tensor]:
        """The live tensors that, with the weights and `step`, decide all later steps."""
        parts = {"optimizer": self._optimizer.state, "carry": self._carry.tensors()}
        return {f"{part}/{k}": v for part, tensors in parts.items() for k, v in tensors.items()}

    def restore(self, state: Mapping[str, Tensor], step: int) -> None:
        """Go on from what `state` gave after `step` steps. The caller restores the weights."""
        for name, tensor in self.state().items():
            tensor.copy_(state[name])
        self.step = step

    def result(self) -> RecursiveModel:
        """A copy of the model on the CPU, with the averaged weights if the recipe keeps them."""
        weights = self.model.state_dict() | self._optimizer.averages()
        return type(self.model).from_state_dict(weights, self.model.config)

    def advance(self, steps: int) -> dict[str, float]:
        """Take so many steps. Returns the mean losses, and the means over slots that halted."""
        on_gpu = self._device.type == "cuda"
        limit = self.model.config.halt_max_steps
        with made_current(self._device), torch.random.fork_rng([self._device] if on_gpu else []):
            if self._run is None:
                self._run = self._graphed() if on_gpu else self._step
            source = torch.default_generator
            if on_gpu:
                source = torch.cuda.default_generators[self._device.index]
            self._sums.zero_()
            for _ in range(steps):
                self.step += 1
                source.manual_seed(self.recipe.seed * _SEED_STRIDE + self.step)
                self._optimizer.prepare(self.step)
                self._most_steps.fill_(self.recipe.most_steps(self.step, limit))
                self._run()
        sums = dict(zip(_SUMS, self._sums.tolist(), strict=True))
        means = {name: sums[name] / sums["slots"] for name in ("lm_loss", "q_halt_loss")}
        return means | {name: sums[name] / max(1, sums["halted"]) for name in ("solved", "steps")}

    def _graphed(self) -> Callable[[], object]:
        live = [*self.model.state_dict().values(), *self.state().values()]
        before = [tensor.clone() for tensor in live]  # capturing takes a step, which is undone

        def undo() -> None:
            for tensor, kept in zip(live, before, strict=True):
                tensor.copy_(kept)

        with _deterministic():
            return capture(self._step, self._device, undo)[0].replay

    def _step(self) -> None:
        recipe, size = self.recipe, self.recipe.batch_size
        if self._levels:
            self._levels.repack()
        drawn = torch.randint(len(self._puzzles), (size,), device=self._device)
        puzzles, answers = augment(self._puzzles[drawn], self._answers[drawn])
        if recipe.hints:
            puzzles = with_hints(puzzles, answers, recipe.hints)
        carry, outputs = self.model(self._carry, _batch(puzzles, answers))
        loss_type = f"{recipe.loss}_cross_entropy"
        losses = act_losses(carry, outputs, loss_type, recipe.halting_weight)
        (losses["total"] / size).backward()
        self._optimizer.update()
        self.model.zero_grad()
        with torch.no_grad():
            carry.halted = carry.halted | (carry.steps >= self._most_steps)
            self._carry.copy_(carry)
            halted = carry.halted
            right = outputs["logits"].argmax(-1) == carry.current_data["labels"]
            terms = {
                "slots": torch.ones_like(halted),
                "lm_loss": losses["lm_loss"],
                "q_halt_loss": losses["q_halt_loss"],
                "halted": halted,
                "solved": right.all(1) & halted,
                "steps": carry.steps * halted,
            }
            self._sums += torch.stack([terms[name].sum(dtype=torch.float32) for name in _SUMS])


def with_hints(puzzles: Tensor, answers: Tensor, most: float) -> Tensor:
    """Fill in a share of each puzzle's blanks [B, 81]: `most` times a squared uniform number.

    A few hints turn a very hard puzzle into an ordinary one, so the batch has every difficulty.
    """
    shares = most * torch.rand(len(puzzles), 1, device=puzzles.device).square()
    return torch.where(torch.rand(puzzles.shape, device=puzzles.device) < shares, answers, puzzles)


def clip_slots(level: nn.Module, most: float) -> None:
    """At each result of `level`, limit a slot's gradient to `most` times the mean norm.

    A puzzle at a tipping point has a gradient many times the others', and would decide the step.
    """

    def clipped(gradient: Tensor) -> Tensor:
        norms = torch.linalg.vector_norm(gradient, dim=(1, 2), keepdim=True, dtype=torch.float32)
        limit = most * norms.mean()
        return gradient * torch.where(norms > limit, limit / norms, 1).to(gradient.dtype)

    def watch(_level: nn.Module, _inputs: object, result: Tensor) -> None:
        if result.requires_grad:
            result.register_hook(clipped)

    level.register_forward_hook(watch)


def one_slot_step(config: HRMConfig) -> None:
    """Run one slot's forward and backward pass in plain torch on the CPU, to count its FLOPs."""
    blank = torch.zeros(1, CELLS, dtype=torch.long)
    batch = _batch(blank, blank)
    with torch.random.fork_rng(devices=[]):
        model = build_model(dataclasses.replace(config, forward_dtype="float32")).train()
        act_losses(*model(model.initial_carry(batch), batch))["total"].backward()


def _batch(puzzles: Tensor, answers: Tensor) -> dict[str, Tensor]:
    identifiers = torch.zeros_like(puzzles[:, 0])
    return {"inputs": puzzles + 1, "labels": answers + 1, "puzzle_identifiers": identifiers}


@contextlib.contextmanager
def _deterministic() -> Iterator[None]:
    """Use torch's deterministic kernels, but without its filling of every new tensor."""
    settings = torch.utils.deterministic
    enabled = torch.are_deterministic_algorithms_enabled()
    lenient = torch.is_deterministic_algorithms_warn_only_enabled()
    filling = settings.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True)
    settings.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=lenient)
        settings.fill_uninitialized_memory = filling  # type: ignore[attr-defined]
