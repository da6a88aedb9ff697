"""Puzzles with their answers, from files, and without any form of the held-out ones."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..sudoku.exact import solve_exactly
from ..sudoku.generator import COUNT_LIMIT
from ..sudoku.grids import CELLS, Grids, summary, to_array
from ..sudoku.reader import describe, scan
from ..sudoku.symmetry import fingerprints

_SIZE_LIMIT_BYTES = 2**31


def read_answered(
    path: Path, say: Callable[[str], None], first: int | None = None, verify: bool = False
) -> tuple[Grids, Grids]:
    """Of the file's `first` entries, those that can be scored. The others are reported.

    The exact solver supplies missing answers, where there is exactly one. With `verify`, it also
    makes sure that each given answer is the only one.
    """
    if first is None and path.is_file() and path.stat().st_size > _SIZE_LIMIT_BYTES:
        raise ValueError(f"{path} is larger than the 2 GiB limit for puzzles held in memory")
    entries = list(itertools.islice(scan(path), min(first or COUNT_LIMIT + 1, COUNT_LIMIT + 1)))
    if len(entries) > COUNT_LIMIT:
        raise ValueError(f"{path} has more than the limit of {COUNT_LIMIT:,} puzzles")
    bad = [entry for entry in entries if entry.fault]
    sound = [entry for entry in entries if entry.puzzle]
    puzzles = to_array([entry.puzzle or "" for entry in sound])
    answers = to_array([entry.answer or "0" * CELLS for entry in sound])
    unknown = np.flatnonzero((answers[:, 0] == 0) | verify)
    exact = solve_exactly(puzzles[unknown])
    answers[unknown] = exact.answers
    improper = exact.solutions != 1
    for index, count in zip(unknown[improper], exact.solutions[improper], strict=True):
        bad.append(
            sound[index]._replace(fault=f"it has {'several solutions' if count else 'no solution'}")
        )
    if bad:
        say(summary([describe(path, entry) for entry in sorted(bad, key=lambda e: e.line)]))
    if len(sound) == improper.sum():
        raise ValueError(f"{path} has no puzzle with exactly one solution")
    return np.delete(puzzles, unknown[improper], 0), np.delete(answers, unknown[improper], 0)


def unseen(puzzles: Grids, seen: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Whether each puzzle is, under every symmetry, none of those with the fingerprints `seen`."""
    return ~np.isin(fingerprints(puzzles), seen)
