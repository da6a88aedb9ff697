"""Seeded puzzles that have exactly one solution."""

from __future__ import annotations

import zlib
from collections.abc import Iterator

import numpy as np

from .exact import ANY_DIGIT, candidates, search
from .grids import CELLS, UNITS, Grids, to_texts

_CHUNK, COUNT_LIMIT = 4096, 10_000_000


def generate_puzzles(count: int, seed: int = 0) -> list[str]:
    """Minimal puzzles: taking away any clue would allow a second solution.

    They have about 24 clues, and range from trivial to diabolical. A longer list with the same
    seed starts with the shorter one.
    """
    return [text for puzzles, _ in generate_chunks(count, seed) for text in to_texts(puzzles)]


def generate(count: int, seed: int, purpose: str = "") -> tuple[Grids, Grids]:
    """Puzzles and their answers. Each `purpose` has a sequence of its own for every seed."""
    chunks = [(np.empty((0, CELLS), np.uint8),) * 2, *generate_chunks(count, seed, purpose)]
    puzzles, answers = map(np.concatenate, zip(*chunks, strict=True))
    return puzzles, answers


def generate_chunks(count: int, seed: int, purpose: str = "") -> Iterator[tuple[Grids, Grids]]:
    if not 0 <= count <= COUNT_LIMIT:
        raise ValueError(f"the count of puzzles must be 0 to {COUNT_LIMIT:,}, not {count:,}")
    if seed < 0:
        raise ValueError(f"the seed must be at least 0, not {seed}")
    # numpy keeps a bit generator's raw stream the same across versions, but not its shuffles.
    source = np.random.PCG64([zlib.crc32(purpose.encode()), seed])
    sizes = (min(_CHUNK, count - start) for start in range(0, count, _CHUNK))
    return (_chunk(source.random_raw((size, 4 * 9 + CELLS))) for size in sizes)


def _chunk(noise: np.ndarray) -> tuple[Grids, Grids]:
    """Complete three random boxes that share no line, then drop clues in a random order."""
    size, every = len(noise), np.arange(len(noise))
    shuffles = noise[:, :36].reshape(size, 4, 9).argsort(-1).astype(np.uint8) + 1
    seeds = np.zeros((size, CELLS), np.uint8)
    seeds[:, UNITS[[18, 22, 26]]] = shuffles[:, :3]
    completed = search(candidates(seeds), 1).answers
    answers = np.take_along_axis(shuffles[:, 3], completed - 1, 1)  # the search favours low digits
    clues = candidates(answers)
    for cell in noise[:, 36:].argsort(1).T:
        other = clues.copy()
        other[cell, every] ^= ANY_DIGIT
        spare = search(other, 1).solutions == 0
        clues[cell[spare], every[spare]] = ANY_DIGIT
    return answers * (clues.T != ANY_DIGIT), answers
