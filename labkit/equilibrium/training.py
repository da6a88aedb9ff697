"""Train a block on a corpus with the `tuned` step, and find its validation loss."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable

import torch
from torch import Tensor

from .block import OUTSIDE, Block
from .corpus import Corpus
from .settings import Settings
from .solver import Diverged
from .step import Step

LEARNING_RATE = 3e-3
VALIDATION_SEQUENCES = 192  # at most
_SLOW_STEPS = 40  # of tuned's free phase
_RAISE, _LOWER, _MOST_PENALTY = 1.05, 1.02, 100.0
_WARM_UP, _REPORTS, _DIVERGED_IN_A_ROW = 30, 20, 10


def train(
    block: Block, corpus: Corpus, steps: int, batch_size: int = 24, *,
    learning_rate: float = LEARNING_RATE, frozen: bool = False, settings: Settings | None = None,
    seed: int = 0, say: Callable[[str], None] | None = None,
) -> None:  # fmt: skip
    """In place. With `frozen`, only the embeddings and the read-out learn.

    The slow penalty starts at the settings' own, and is higher while the free phase is slow. A
    step that diverges doubles it, and takes back the update before. After too many in a row it
    raises `Diverged`, and leaves the last weights that settled.
    """
    if min(steps, batch_size) < 1:
        raise ValueError(f"steps and batch_size must be at least 1, not {steps} and {batch_size}")
    corpus.require(block.length)
    step = Step(block, "tuned", settings, learning_rate=learning_rate, seed=seed)
    groups = step.optimizer.param_groups
    still = [name not in OUTSIDE and frozen for name in block.weights()]
    rates = [group["lr"] * (not held) for group, held in zip(groups, still, strict=True)]
    settled, least = copy.deepcopy(block.state_dict()), step._slow_penalty
    diverged = in_a_row = 0
    held_out = corpus.held_out(block.length, batch_size)
    held_out = held_out[torch.arange(batch_size) % len(held_out)]  # a new shape would compile again
    block.recipe = {
        "corpus": corpus.name, "corpus_hash": corpus.digest(), "steps": steps,
        "batch_size": batch_size, "learning_rate": learning_rate, "seed": seed, "frozen": frozen,
    }  # fmt: skip
    for at in range(steps):
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate * min((at + 1) / _WARM_UP, 1, 2.5 * (1 - at / steps))
        before = copy.deepcopy(block.state_dict())
        try:
            outcome = step(corpus.batch(batch_size, block.length, (seed * 7919 + at) % 2**32))
        except Diverged as error:
            block.load_state_dict(settled)
            diverged, in_a_row, factor, text = diverged + 1, in_a_row + 1, 2.0, str(error)
            if in_a_row == _DIVERGED_IN_A_ROW or diverged == steps:
                block.recipe["steps"] = at + 1
                raise
        else:
            settled, in_a_row = before, 0
            factor = _RAISE if outcome.free_steps > _SLOW_STEPS else 1 / _LOWER
            text = (
                f"loss {outcome.loss:.3f}, residual {outcome.residual:.1e}, {outcome.free_steps} "
                f"free and {outcome.nudged_steps} nudged steps, penalty {step._slow_penalty:.2g}"
            )
        if say and (in_a_row or (at + 1) % max(1, steps // _REPORTS) == 0):
            with contextlib.suppress(Diverged):
                text += f"; held-out loss {step.loss(held_out):.3f}"
            say(f"step {at + 1}/{steps}: {text}")
        step._slow_penalty = max(least, min(factor * step._slow_penalty, _MOST_PENALTY))
    block.recipe |= {"diverged": diverged, "slow_penalty": step._slow_penalty}


def fresh_block(width: int, heads: int, length: int, seed: int) -> Block:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return Block(width, heads, length)


def validation_loss(block: Block, sequences: Tensor, batch_size: int = 24) -> float:
    """Nats a byte, by the plain relaxation."""
    step = Step(block, "sd")
    return sum(step.loss(part) * len(part) for part in sequences.split(batch_size)) / len(sequences)
