"""The recorded H100 run of hrm_sudoku: it is of the shipped model, and the manual quotes it."""

import pytest
from support import ROOT

from labkit.hrm.checkpoint import read_checkpoint
from labkit.hrm.sudoku.solving import SHIPPED
from labkit.report import significant
from labkit.results import read_run
from labkit.study.provenance import file_hash

FOLDER = ROOT / "figures" / "h100" / "hrm_sudoku"
PAGE = " ".join((ROOT / "docs" / "hrm_sudoku.md").read_text().split())


@pytest.fixture(scope="module")
def run():
    return read_run(FOLDER)


def row(run, metric, variant="early_exit", **point):
    rows = run.results.query("variant == @variant and metric == @metric")
    for name, value in point.items():
        rows = rows[rows[name] == value]
    (found,) = rows.itertuples()
    return found


def test_the_shipped_model_and_threshold_are_those_that_were_measured(run):
    assert file_hash(SHIPPED) == run.record["files"]["checkpoint"]
    assert float(read_checkpoint(SHIPPED, {})[1]["threshold"]) == row(run, "threshold").value
    assert row(run, "seen_in_training", "test").value == 0


@pytest.mark.parametrize("variant", ["compiled", "early_exit"])
def test_each_variant_was_timed_at_its_best_batch_size(run, variant):
    rows = run.results.query("metric == 'batch_throughput' and variant == @variant")
    best = rows.set_index("batch_size")["value"].idxmax()
    assert row(run, "best_batch_size", variant).value == best < rows["batch_size"].max()
    seconds = row(run, "stream_time", variant).value / 1e6
    puzzles = row(run, "puzzles", "stream").value
    assert row(run, "throughput", variant, grade="all").value == pytest.approx(puzzles / seconds)


def test_the_manual_quotes_the_run(run):
    for table in ("summary", "accuracy"):
        _, cells = (FOLDER / f"{table}.md").read_text().split("\n\n")
        assert " ".join(cells.split()) in PAGE
    speed, change = row(run, "speedup"), row(run, "accuracy_change", grade="all")
    assert f"{speed.value:.2f}× ({speed.low:.2f} to {speed.high:.2f})" in PAGE
    assert f"{100 * change.value:.2f} points ({100 * change.low:.2f} to {change.high:.2f})" in PAGE
    assert row(run, "stream_memory", count=10**6).value == 0
    assert f"{row(run, 'streamed_throughput', count=10**6).value:,.0f} a second" in PAGE
    assert f"{row(run, 'setup_memory', count=10**6).value / 2**20:.0f} MiB" in PAGE
    alone = [row(run, "latency_p50", name, batch_size=1) for name in ("early_exit", "compiled")]
    ours, theirs = (significant(x.value / 1e3) for x in alone)
    assert f"{ours} ms at the median, against {theirs}" in PAGE
