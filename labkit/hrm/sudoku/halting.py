"""What every halting threshold would give, from one run in which nothing halts early."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .grids import CELLS, Grids
from .pool import Pool

THRESHOLDS = tuple(np.arange(0, 12.5, 0.5).tolist())  # Q logits; under 0 a grid is likely wrong
TOLERANCE = 0.001  # of accuracy, that halting early may cost on the validation puzzles


@dataclass(frozen=True)
class Trace:
    """After each of M steps, for N puzzles."""

    q_halt: NDArray[np.float32]  # [M, N]
    grids: Grids  # [M, N, 81]
    correct: NDArray[np.bool_]  # [M, N]

    def halting(self, threshold: float) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Each puzzle's steps, and whether its grid was then the answer."""
        halts = self.q_halt > threshold
        halts[-1] = True
        at = halts.argmax(0)
        return at + 1, self.correct[at, np.arange(len(at))]

    def threshold(self, tolerance: float = TOLERANCE) -> float:
        """The lowest from which on halting keeps the last step's accuracy, or else infinity."""
        chosen, floor = math.inf, self.correct[-1].mean() - tolerance
        for threshold in reversed(THRESHOLDS):
            if self.halting(threshold)[1].mean() < floor:
                break
            chosen = threshold
        return chosen

    def fewest_steps(self, tolerance: float) -> int:
        """The fewest fixed steps that keep the last step's accuracy."""
        accuracy = self.correct.mean(1)
        return int((accuracy >= accuracy[-1] - tolerance).argmax()) + 1


def trace(pool: Pool, puzzles: Grids, answers: Grids, steps: int) -> Trace:
    q_halt = np.empty((steps, len(puzzles)), np.float32)
    grids = np.empty((steps, len(puzzles), CELLS), np.uint8)
    for report in pool.run([puzzles], math.inf, steps):
        at = report["steps"] - 1, report["index"]
        q_halt[at], grids[at] = report["q_halt"], report["grid"]
    return Trace(q_halt, grids, (grids == answers).all(2))
