"""Puzzles and small models for the Sudoku tests."""

import functools

import torch
from support import random_model

from labkit.hrm.sudoku.generator import generate
from labkit.hrm.sudoku.grids import to_texts

GRADES = ("easy", "medium", "hard", "diabolical")


@functools.cache
def sample():
    """Forty puzzles and their answers, as arrays."""
    return generate(40, 7)


def texts():
    return tuple(map(to_texts, sample()))


def is_solution(grid, puzzle):
    """Written apart from labkit's own check."""
    rows = [grid[i : i + 9] for i in range(0, 81, 9)]
    columns = [grid[i::9] for i in range(9)]
    boxes = ["".join(r[j : j + 3] for r in rows[i : i + 3]) for i in (0, 3, 6) for j in (0, 3, 6)]
    kept = all(clue in ("0", ".", digit) for clue, digit in zip(puzzle, grid, strict=True))
    return kept and all(sorted(unit) == list("123456789") for unit in rows + columns + boxes)


def small_model(**changes):
    sizes = {"seq_len": 81, "vocab_size": 11, "hidden_size": 16, "halt_max_steps": 5}
    return random_model(**sizes | {"H_cycles": 1, "L_cycles": 1, "puzzle_emb_ndim": 16} | changes)


@torch.no_grad()
def every_step(model, puzzles):
    """The plain model's grids [steps][puzzle] and Q logits [steps, puzzles]."""
    inputs = torch.tensor([[int(digit) + 1 for digit in puzzle] for puzzle in puzzles])
    batch = {"inputs": inputs, "puzzle_identifiers": torch.zeros(len(inputs), dtype=torch.long)}
    carry, grids, logits = model.initial_carry(batch), [], []
    for _ in range(model.config.halt_max_steps):
        carry, outputs = model(carry, batch)
        tokens = outputs["logits"].argmax(-1).tolist()
        grids.append(["".join(str(max(0, token - 1)) for token in row) for row in tokens])
        logits.append(outputs["q_halt_logits"])
    return grids, torch.stack(logits)
