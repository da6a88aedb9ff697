"""The shipped model, from Python and from a shell."""

import dataclasses
import json
import math
import re

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from sudoku_support import GRADES, is_solution, sample, texts
from support import DEVICES, ROOT, shared_file

from labkit.cli import labkit, main
from labkit.hrm import load_checkpoint, read_puzzles, solve
from labkit.hrm.checkpoint import read_checkpoint
from labkit.hrm.sudoku.grids import to_array, to_texts
from labkit.hrm.sudoku.halting import some_nearly_full
from labkit.hrm.sudoku.solving import SHIPPED
from labkit.hrm.training.data import unseen
from labkit.hrm.training.recipe import Recipe, sudoku_config


def bank(grade):
    return read_puzzles(shared_file("sudoku", f"{grade}.txt"))


@pytest.mark.parametrize("device", DEVICES)
def test_it_solves_easy_puzzles_and_halts_early(device):
    puzzles = bank("easy")[: 500 if device == "cuda" else 8]
    results = solve(puzzles, device=device)
    checked = [is_solution(r.grid, puzzle) for r, puzzle in zip(results, puzzles, strict=True)]
    assert [result.solved for result in results] == checked
    assert sum(checked) >= 0.9 * len(puzzles)
    assert sum(result.steps for result in results) < 3 * len(puzzles)


def test_it_solves_a_famous_puzzle_and_keeps_the_answer_without_halting():
    inkala = "800000000003600000070090200050007000000045700000100030001000068008500010090000400"
    assert is_solution(solve([inkala], device="cpu")[0].grid, inkala)
    results = solve(texts()[0][:4], device="cpu", threshold=math.inf, max_steps=24)
    assert [result.grid for result in results] == texts()[1][:4]


def test_it_leaves_full_and_nearly_full_grids_right():
    puzzles, answers = (np.repeat(grids, 16, 0) for grids in sample())
    nearly_full = some_nearly_full(puzzles, answers)[15::16]
    assert (nearly_full == 0).sum(1).tolist() == [0, 1, 2, 3] * 10
    results = solve(to_texts(nearly_full), device="cpu")
    assert [result.grid for result in results] == to_texts(answers[15::16])
    assert {result.steps for result in results} == {1}


def test_it_is_small_and_saw_no_test_puzzle():
    assert SHIPPED.stat().st_size <= 12e6
    trained_on = read_checkpoint(SHIPPED, {}).extras["trained_on"].numpy()
    for grade in GRADES:
        fresh = unseen(to_array(bank(grade)), trained_on)
        assert fresh[:500].all() and not fresh[500:].any()
    assert unseen(to_array(bank("extreme/top1465")), trained_on).all()
    fresh = unseen(to_array(bank("extreme/hardest")), trained_on)
    assert fresh[:500].all() and not fresh[500:20_200].any()


def test_the_manuals_commands_are_those_that_made_it():
    model, about, _ = read_checkpoint(SHIPPED, {})
    manual = (ROOT / "docs" / "guides" / "sudoku.md").read_text().replace("\\\n", "")
    commands = re.findall(r"^labkit train-hrm (.* --puzzles train\.txt .*)", manual, re.M)
    recipe, arch = {}, {}
    for command, run in zip(commands, [*about["earlier_runs"], about], strict=True):
        given = labkit.commands["train-hrm"].make_context(None, command.split()).params
        typed = {name: x for name, x in given.items() if f"--{name.replace('_', '-')} " in command}
        recipe = (recipe or given | {"average": 0.999}) | typed  # each continues the last
        arch |= {name: json.loads(value) for name, value in given["arch"]}
        names = [field.name for field in dataclasses.fields(Recipe)]
        assert [run["recipe"][name] for name in names] == [recipe[name] for name in names]
    assert model.config == sudoku_config(arch, "trm")


@pytest.mark.parametrize(("about", "message"), [({"format": 2}, "format 2"), ([], "damaged")])
def test_a_checkpoint_from_another_format_is_refused(tmp_path, about, message):
    with safe_open(SHIPPED, "pt") as file:
        (key,) = file.metadata()
    save_file({"x": torch.zeros(1)}, tmp_path / "model", {key: json.dumps(about)})
    with pytest.raises(ValueError, match=message):
        load_checkpoint(tmp_path / "model")


def test_the_command_solves_around_bad_lines(tmp_path, capfd):
    (puzzles, answers), file = texts(), tmp_path / "puzzles.csv"
    impossible = "023456789" + "100000000" + "0" * 63
    lines = ["My puzzles", "puzzle;solution", f"{puzzles[0]};", "5,3E+80;", f"{impossible};"]
    file.write_text("\r\n".join([*lines, "", f"{puzzles[1]};{answers[1]}"]), "utf-8-sig")
    assert main(["solve", str(file), "--device", "cpu", "--max-steps", "8"]) == 1
    printed, said = capfd.readouterr()
    header, *rows = (line.split(",") for line in printed.splitlines())
    assert header == ["line", "grid", "solved", "steps"]
    assert [row[::2] for row in rows] == [["3", "true"], ["5", "false"], ["7", "true"]]
    assert [rows[0][1], rows[2][1]] == answers[:2]
    assert "line 4: a spreadsheet" in said and "line 5: it has no solution" in said
    assert "Solved 2 of 3" in said


def test_the_commands_generate_and_refuse(capfd):
    assert main(["generate", "2", "--seed", "7"]) == 0
    assert capfd.readouterr().out.split() == texts()[0][:2]
    assert main(["generate", "-1"]) == main(["solve", "absent"]) == 2
    printed, said = capfd.readouterr()
    assert not printed and "absent does not exist" in said
