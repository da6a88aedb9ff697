"""The recorded H100 run of hrm_sudoku: it is of the shipped model, and its findings are fair."""

import json
from itertools import pairwise

import pytest
from support import ROOT, shared_file

from labkit.hrm import solve
from labkit.hrm.checkpoint import read_checkpoint
from labkit.hrm.sudoku.solving import SHIPPED
from labkit.report import PaperStyle, styled
from labkit.results import read_run
from labkit.study.provenance import file_hash
from labkit_studies.hrm_sudoku import figures
from labkit_studies.hrm_sudoku.results import Results, percent

FOLDER = ROOT / "figures" / "h100" / "hrm_sudoku"


@pytest.fixture(scope="module")
def run():
    return read_run(FOLDER)


def row(run, metric, variant="early_exit", **point):
    rows = run.results.query("variant == @variant and metric == @metric")
    for name, value in point.items():
        rows = rows[rows[name] == value]
    (found,) = rows.itertuples()
    return found


def test_the_shipped_model_and_its_threshold_are_those_that_were_measured(run):
    assert file_hash(SHIPPED) == run.record["files"]["checkpoint"]
    assert float(read_checkpoint(SHIPPED, {}).about["threshold"]) == row(run, "threshold").value
    assert row(run, "seen_in_training", "test").value == 0


def test_one_unsolved_puzzle_in_thousands_is_not_rounded_away():
    assert [percent(x) for x in (1999 / 2000, 1, 0.9764)] == ["99.95", "100.0", "97.6"]


@pytest.mark.parametrize("variant", ["compiled", "compiled_early_exit", "early_exit"])
def test_each_variant_was_timed_at_its_best_batch_size(run, variant):
    rows = run.results.query("metric == 'batch_throughput' and variant == @variant")
    best = rows.set_index("batch_size")["value"].idxmax()
    assert row(run, "best_batch_size", variant).value == best
    assert (best == rows["batch_size"].max()) == (variant == "compiled")
    caveat = "the largest that was tried for the compiled baseline with all steps."
    assert caveat in (FOLDER / "findings.md").read_text()
    seconds = row(run, "stream_time", variant).value / 1e6
    puzzles = row(run, "puzzles", "stream").value
    assert row(run, "throughput", variant, grade="all").value == pytest.approx(puzzles / seconds)


def test_a_million_puzzles_allocate_nothing_after_setting_up(run):
    assert row(run, "stream_memory", count=10**6).value == 0


def test_the_baseline_that_also_halts_comes_first(run):
    ours = row(run, "stream_time")
    theirs = row(run, "stream_time", "compiled_early_exit")
    ratio = f"{theirs.value / ours.value:.2f}"
    interval = f"{theirs.low / ours.high:.2f} to {theirs.high / ours.low:.2f}"
    assert json.loads((FOLDER / "numbers.json").read_text())["speedup_over_halting"] == ratio
    over_fixed = f"{row(run, 'speedup').value:.2f}×"
    findings = (FOLDER / "findings.md").read_text()
    assert findings.index(f"{ratio}× ({interval})") < findings.index(over_fixed)
    answer = findings.split("\n\n")[1]
    assert f"{row(run, 'speedup', 'compiled_early_exit').value:.2f}×" in answer
    assert "the strongest peer, which is the compiled baseline with halting" in answer


def test_each_variant_has_a_bar_of_its_own_which_a_style_can_drop(run):
    with styled(PaperStyle(drop=("compiled",), rename={"early_exit": "Ours"})):
        figure, _ = figures.tradeoff(Results(run))
    bars = figure.axes[0].patches
    names = ["compiled_fewest", "compiled_early_exit", "tiered", "early_exit"]
    assert [bar.get_width() for bar in bars] == [row(run, "throughput", x).value for x in names]
    assert not any(above.get_bbox().overlaps(below.get_bbox()) for above, below in pairwise(bars))
    assert "Ours (99.95% solved)" in [text.get_text() for text in figure.axes[0].texts]


@pytest.mark.slow
@pytest.mark.parametrize("grade", ["hardest", "top1465"])
def test_a_cpu_solves_about_as_many_of_the_hardest_puzzles(run, grade):
    """Other rounding takes other paths, so it need not solve the same ones."""
    puzzles = shared_file("sudoku", "extreme", f"{grade}.txt").read_text().split()[:40]
    solved = sum(solution.solved for solution in solve(puzzles, device="cpu")) / len(puzzles)
    assert solved == pytest.approx(row(run, "solver_accuracy", "solve", grade=grade).value, abs=0.1)
