"""The exact solver, the generator and the symmetries."""

import numpy as np
import pytest
import torch
from sudoku_support import GRADES, is_solution, sample, texts
from support import shared_file

from labkit.hrm import generate_puzzles, read_puzzles
from labkit.hrm.sudoku import exact
from labkit.hrm.sudoku.generator import generate
from labkit.hrm.sudoku.grids import solves, to_array, to_texts
from labkit.hrm.sudoku.symmetry import augment, fingerprints


def test_the_solver_finds_the_one_answer_of_every_puzzle_of_the_bank():
    puzzles = [p for grade in GRADES for p in read_puzzles(shared_file("sudoku", f"{grade}.txt"))]
    found = exact.solve_exactly(to_array(puzzles))
    assert len(puzzles) == len(set(fingerprints(to_array(puzzles)))) == 5000
    assert (found.solutions == 1).all()
    assert all(map(is_solution, to_texts(found.answers), puzzles))
    assert not found.guessed[:500].any() and found.guessed[1000:].all()


def test_the_search_and_the_integer_program_count_alike(monkeypatch):
    puzzles, answers = (grids[:6].copy() for grids in sample())
    for index in (2, 3):
        puzzles[index, puzzles[index].argmax()] = 0
    for index in (4, 5):
        blank = puzzles[index].argmin()
        puzzles[index, blank] = answers[index, blank] % 9 + 1
    searched = exact.solve_exactly(puzzles)
    monkeypatch.setattr(exact, "_ROUNDS_A_PROGRAM", 0)
    for found in (searched, exact.solve_exactly(puzzles)):
        assert found.solutions.tolist() == [1, 1, 2, 2, 0, 0]
        assert (found.answers[:2] == answers[:2]).all()
        assert solves(found.answers, puzzles).tolist() == [True] * 4 + [False] * 2


def test_generated_puzzles_are_unique_and_minimal():
    puzzles, answers = sample()
    found = exact.solve_exactly(puzzles)
    assert (found.solutions == 1).all() and (found.answers == answers).all()
    assert all(map(is_solution, *texts()[::-1]))
    fewer = [p * (np.arange(81) != cell) for p in puzzles[:5] for cell in np.flatnonzero(p)]
    assert (exact.solve_exactly(np.array(fewer)).solutions == 2).all()


def test_a_seed_fixes_the_sequence():
    assert generate_puzzles(2, seed=7) == texts()[0][:2]
    assert texts()[0][0].startswith("008000001600000240100058000040020670005009000")
    assert to_texts(generate(1, 7, "test")[0])[0] not in texts()[0]
    assert generate_puzzles(0) == []
    with pytest.raises(ValueError, match="10,000,000"):
        generate_puzzles(10**9)


def test_only_a_full_valid_grid_that_keeps_the_clues_solves():
    puzzles, answers = sample()
    gap, swapped = answers.copy(), answers.copy()
    gap[np.arange(40), puzzles.argmin(1)] = 0
    swapped[:, [0, 1]] = swapped[:, [1, 0]]
    latin = np.tile((np.add.outer(range(9), range(9)) % 9 + 1).astype(np.uint8).ravel(), (40, 1))
    assert solves(answers, puzzles).all()
    assert not solves(answers % 9 + 1, puzzles).any()
    for wrong in (gap, swapped, latin, 0 * answers):
        assert not solves(wrong, 0 * puzzles).any()


def test_a_symmetry_keeps_the_answer_and_the_fingerprint():
    puzzles, answers = (np.tile(grids, (10, 1)) for grids in sample())
    moved = [x.numpy().astype(np.uint8) for x in augment(*map(torch.tensor, (puzzles, answers)))]
    assert solves(moved[1], moved[0]).all()
    assert len(set(to_texts(moved[0]))) == 400
    assert (fingerprints(moved[0]) == fingerprints(puzzles)).all()
    assert len(set(fingerprints(puzzles))) == 40
    assert fingerprints(puzzles)[0] == 6463905680030171328  # checkpoints store these


def test_augmentation_reaches_every_line_and_digit():
    line = torch.zeros(600, 81, dtype=torch.uint8)
    line[:, :9] = 1
    moved = augment(line)[0]
    assert len((moved > 0).unique(dim=0)) == 18
    assert moved.unique().tolist() == list(range(10))
