"""Train a block on a corpus with the `tuned` step, and find its validation loss."""

from __future__ import annotations

import contextlib
import copy
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from .block import OUTSIDE, Block
from .corpus import Corpus
from .settings import Settings
from .solver import Diverged
from .step import Step

VALIDATION_SEQUENCES = 192  # at most
# Of the state: small enough to be nearly linear, and large enough to stand above TF32's rounding.
NUDGE = 0.006
_FOLLOW = 0.1  # how much of the way to that share beta goes in a step
_FEW_BYTES = 1024  # a batch with fewer costs as much time
_SLOW_STEPS = 40  # of tuned's free phase
_RAISE, _LOWER, _MOST_PENALTY = 1.05, 1.02, 100.0
_WARM_UP, _REPORTS, _FURTHER_BACK, _DIVERGED_IN_A_ROW = 30, 20, 25, 10


def train(
    block: Block, corpus: Corpus, steps: int, batch_size: int = 24, *,
    learning_rate: float = 1.5e-3, frozen: bool = False, settings: Settings | None = None,
    seed: int = 0, say: Callable[[str], None] | None = None,
) -> None:  # fmt: skip
    """In place. With `frozen`, only the embeddings and the read-out learn.

    The slow penalty starts at the settings' own, and is higher while the free phase is slow. Beta
    follows the block, so that the nudge stays a fixed share of the state, and the block is then
    rescaled to have that share at the settings' beta. A step that diverges takes back the update
    before, and the third in a row some dozens. After ten it raises `Diverged`, and leaves the last
    weights that settled.
    """
    if min(steps, batch_size) < 1:
        raise ValueError(f"steps and batch_size must be at least 1, not {steps} and {batch_size}")
    corpus.require(block.length)
    step = Step(block, "tuned", settings, learning_rate=learning_rate, seed=seed)
    groups = step.optimizer.param_groups
    still = [name not in OUTSIDE and frozen for name in block.weights()]
    rates = [group["lr"] * (not held) for group, held in zip(groups, still, strict=True)]
    settled, given = copy.deepcopy(block.state_dict()), step.settings
    older, diverged, in_a_row = deque([settled], maxlen=2), 0, 0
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
        if at % _FURTHER_BACK == 0:
            older.append(settled)
        try:
            outcome = step(corpus.batch(batch_size, block.length, (seed * 7919 + at) % 2**32))
        except Diverged as error:
            settled = older[0] if in_a_row >= 2 else settled
            block.load_state_dict(settled)
            diverged, in_a_row, text = diverged + 1, in_a_row + 1, str(error)
            factor, too_far = (1.0, 1.5) if error.phase == "nudged" else (2.0, 1.0)
            if in_a_row == _DIVERGED_IN_A_ROW or diverged == steps:
                block.recipe["steps"] = at + 1
                raise
        else:
            settled, in_a_row = before, 0
            factor = _RAISE if outcome.free_steps > _SLOW_STEPS else 1 / _LOWER
            too_far = min(max(outcome.nudge / NUDGE, 0.1), 10) ** _FOLLOW
            text = (
                f"loss {outcome.loss:.3f}, residual {outcome.residual:.1e}, {outcome.free_steps} "
                f"free and {outcome.nudged_steps} nudged steps, beta {step.settings.beta:.2g}, "
                f"penalty {step.settings.slow_penalty:.2g}"
            )
        if say and (in_a_row or (at + 1) % max(1, steps // _REPORTS) == 0):
            with contextlib.suppress(Diverged):
                text += f"; held-out loss {step.loss(held_out):.3f}"
            say(f"step {at + 1}/{steps}: {text}")
        penalty = max(given.slow_penalty, min(factor * step.settings.slow_penalty, _MOST_PENALTY))
        step._adjust(slow_penalty=penalty, beta=step.settings.beta / too_far)
    if not frozen:
        block._rescale((given.beta / step.settings.beta) ** 0.5)
    block.recipe |= {"diverged": diverged, "slow_penalty": step.settings.slow_penalty}


def fresh_block(width: int, heads: int, length: int, seed: int) -> Block:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return Block(width, heads, length)


def validation_loss(block: Block, sequences: Tensor, batch_size: int = 24) -> float:
    """Nats a byte, by the plain relaxation."""
    step, parts = Step(block, "sd"), sequences.split(max(batch_size, _FEW_BYTES // block.length))
    return sum(step.loss(part) * len(part) for part in parts) / len(sequences)
