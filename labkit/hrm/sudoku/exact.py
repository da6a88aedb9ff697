"""An exact solver: depth-first search on many puzzles at once, with singles between guesses.

A cell's candidates are nine bits. States are [81, N], so that numpy runs along the puzzles. The
last few puzzles of a long search go to an integer program, which no known grid keeps for long.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .grids import CELLS, UNITS, Grids

Masks = NDArray[np.uint16]
ANY_DIGIT = np.uint16(511)
_CHUNK = 4096
_ROUNDS_A_PROGRAM = 3000  # of the search, which cost about as much as one integer program
_UNITS_OF = np.argsort(UNITS.reshape(3, CELLS), axis=1) // 9 + 9 * np.arange(3)[:, None]  # [3, 81]


class Exact(NamedTuple):
    answers: Grids  # one solution of each puzzle, or blanks where it has none
    solutions: NDArray[np.int64]  # how many it has, counted up to the limit
    guessed: NDArray[np.bool_]  # whether naked and hidden singles were not enough


def solve_exactly(puzzles: Grids, limit: int = 2) -> Exact:
    """With the default limit, `solutions` is 0, 1, or 2 for several."""
    starts = range(0, max(1, len(puzzles)), _CHUNK)
    parts = [search(candidates(puzzles[start : start + _CHUNK]), limit) for start in starts]
    return Exact(*map(np.concatenate, zip(*parts, strict=True)))


def candidates(puzzles: Grids) -> Masks:
    digits = np.ascontiguousarray(puzzles.T)
    return np.where(digits == 0, ANY_DIGIT, np.uint16(1) << digits >> 1)


def search(start: Masks, limit: int) -> Exact:
    """Count, up to `limit`, the grids within each column's candidates."""
    count = start.shape[1]
    answers, solutions = np.zeros((count, CELLS), np.uint8), np.zeros(count, np.int64)
    guessed, depth = np.zeros(count, bool), np.zeros(count, np.int64)
    untried = np.empty((CELLS, count, CELLS), np.uint16)  # by depth, so that few pages are touched
    state, owner = start, np.arange(count)
    for rounds in itertools.count():
        if rounds >= _ROUNDS_A_PROGRAM * len(owner):
            break
        before = state
        state, dead = _singles(state)
        still = np.flatnonzero((state == before).all(0) & ~dead)
        options = np.bitwise_count(state[:, still]) - np.uint8(2)  # a filled cell wraps to 255
        full = options.min(0) == 255
        solved, stuck = still[full], still[~full]
        answers[owner[solved]] = np.bitwise_count(state[:, solved].T - np.uint16(1)) + 1
        solutions[owner[solved]] += 1
        dead[solved] = True

        cell, guesser = options[:, ~full].argmin(0), owner[stuck]
        held = state[cell, stuck]
        rest = held & (held - np.uint16(1))
        untried[depth[guesser], guesser] = state[:, stuck].T
        untried[depth[guesser], guesser, cell] = rest
        state[cell, stuck] = held ^ rest
        depth[guesser] += 1
        guessed[guesser] = True

        ended = dead & ((depth[owner] == 0) | (solutions[owner] >= limit))
        back = np.flatnonzero(dead & ~ended)
        depth[owner[back]] -= 1
        state[:, back] = untried[depth[owner[back]], owner[back]].T
        if ended.any():
            state, owner = state.compress(~ended, axis=1), owner[~ended]
    for index in owner:
        answers[index], solutions[index] = integer_program(start[:, index], limit)
    return Exact(answers, solutions, guessed)


def integer_program(masks: Masks, limit: int) -> tuple[Grids, int]:
    """One puzzle's last solution and their count, from a 0 or 1 for each cell and digit."""
    from scipy.optimize import Bounds, LinearConstraint, milp  # slow to import, and seldom needed

    member = np.eye(CELLS)[UNITS].sum(1)
    once = np.concatenate([np.kron(np.eye(CELLS), np.ones(9)), np.kron(member, np.eye(9))])
    rules = [LinearConstraint(once, 1, 1)]
    allowed = Bounds(0, (masks[:, None] >> np.arange(9) & 1).ravel())
    answer = np.zeros(CELLS, np.uint8)
    for found in range(limit):
        result = milp(np.zeros(9 * CELLS), constraints=rules, integrality=1, bounds=allowed)
        if result.status == 2:  # infeasible
            return answer, found
        if not result.success:
            raise RuntimeError(f"the exact solver failed: {result.message}")
        chosen = result.x.round()
        answer = (chosen.reshape(CELLS, 9).argmax(1) + 1).astype(np.uint8)
        rules.append(LinearConstraint(chosen, 0, CELLS - 1))
    return answer, limit


def _singles(state: Masks) -> tuple[Masks, NDArray[np.bool_]]:
    """One round of naked and hidden singles, and whether each state is contradictory."""
    filled = state * (state & (state - np.uint16(1)) == 0)
    taken, twice = _seen(filled)
    state = state & ~_around(taken) | filled
    possible, several = _seen(state)
    only = state & _around(possible & ~several)
    state = state * (only == 0) | only
    dead = twice.any(0) | (possible != ANY_DIGIT).any(0) | (state == 0).any(0)
    return state, dead | (only & (only - np.uint16(1))).any(0)


def _seen(state: Masks) -> tuple[Masks, Masks]:
    """The digits [27, N] in at least one, and at least two, of each unit's cells."""
    once, *others = state[UNITS.T]
    twice = np.zeros_like(once)
    for cells in others:
        twice |= once & cells
        once |= cells
    return once, twice


def _around(units: Masks) -> Masks:
    """[27, N] -> [81, N]: the union over each cell's row, column and box."""
    return np.bitwise_or.reduce(units[_UNITS_OF], 0)
