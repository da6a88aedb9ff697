"""What every halting threshold would give, from one run in which nothing halts early."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .grids import CELLS, Grids
from .pool import Pool

THRESHOLDS = tuple(np.arange(0, 12.5, 0.5).tolist())  # Q logits; under 0 a grid is likely wrong
TOLERANCE = 0.0003  # of accuracy that halting early may cost, which is one puzzle in 4,096


@dataclass(frozen=True)
class Trace:
    """The Q logit, the grid, and whether that is the answer, after M steps of N puzzles."""

    q_halt: NDArray[np.float32]  # [M, N]
    grids: Grids  # [M, N, 81]
    correct: NDArray[np.bool_]  # [M, N]

    def halting(self, threshold: float) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Return each puzzle's halting step at `threshold`, and whether it was then solved."""
        halts = self.q_halt > threshold
        halts[-1] = True
        at = halts.argmax(0)
        return at + 1, self.correct[at, np.arange(len(at))]

    def threshold(self, tolerance: float = TOLERANCE) -> float:
        """Return the lowest threshold down to which halting keeps the best accuracy.

        The best need not be the last step's, since a model can leave a right grid again. Halting
        may lose the fraction `tolerance`. If no threshold will do, the result is infinity.
        """
        falling = [math.inf, *reversed(THRESHOLDS)]
        accuracy = np.array([self.halting(threshold)[1].mean() for threshold in falling])
        chosen = int(accuracy.argmax())
        while chosen + 1 < len(falling) and accuracy[chosen + 1] >= accuracy.max() - tolerance:
            chosen += 1
        return falling[chosen]

    def fewest_steps(self, tolerance: float) -> int:
        """Return the fewest fixed steps that keep the last step's accuracy, within `tolerance`."""
        accuracy = self.correct.mean(1)
        return int((accuracy >= accuracy[-1] - tolerance).argmax()) + 1


def some_nearly_full(puzzles: Grids, answers: Grids) -> Grids:
    """The `puzzles` [N, 81], of which every sixteenth is filled in but for up to three blanks.

    A model that was not trained on such grids can be wrongly sure of them, so its threshold must
    see them.
    """
    mixed = puzzles.copy()
    for turn, index in enumerate(range(15, len(puzzles), 16)):
        filled = np.flatnonzero(puzzles[index] == 0)[turn % 4 :]
        mixed[index, filled] = answers[index, filled]
    return mixed


def trace(pool: Pool, puzzles: Grids, answers: Grids, steps: int) -> Trace:
    """Run `puzzles` [N, 81] through `pool` for `steps` steps each, and record every step."""
    q_halt = np.empty((steps, len(puzzles)), np.float32)
    grids = np.empty((steps, len(puzzles), CELLS), np.uint8)
    for report in pool.run([puzzles], math.inf, steps):
        at = report["steps"] - 1, report["index"]
        q_halt[at], grids[at] = report["q_halt"], report["grid"]
    return Trace(q_halt, grids, (grids == answers).all(2))
