"""The recorded H100 run of speed_levers: it is of the shipped block, and its findings are fair."""

import hashlib
import json

import pytest
from support import ROOT

from labkit.equilibrium import LEVERS, load_block
from labkit.equilibrium.exact import flat
from labkit.report import PaperStyle, significant, styled
from labkit.results import read_run
from labkit_studies.speed_levers import findings
from labkit_studies.speed_levers.results import Results
from labkit_studies.speed_levers.words import label, phrase

FOLDER = ROOT / "figures" / "h100" / "speed_levers"
NUMBERS = json.loads((FOLDER / "numbers.json").read_text())
FINDINGS = (FOLDER / "findings.md").read_text()


@pytest.fixture(scope="module")
def run():
    return read_run(FOLDER)


def values(run, variant, metric):
    return run.results.query("variant == @variant and metric == @metric")["value"]


def test_the_shipped_block_is_the_one_that_was_measured(run):
    digest = hashlib.sha256(flat(load_block().weights()).numpy().tobytes()).hexdigest()
    assert digest[:16] == run.record["parameters"]["block_hash"]


def test_tuned_is_compared_with_the_fastest_peer_first(run):
    ratio = values(run, "implicit_tuned", "latency").item() / values(run, "tuned", "latency").item()
    assert findings.numbers(Results(run))["fastest_peer"] == "tuned implicit"
    assert NUMBERS["tuned_over_fastest_peer"] == significant(ratio)
    low, high = NUMBERS["tuned_over_fastest_peer_low"], NUMBERS["tuned_over_fastest_peer_high"]
    assert float(low) < ratio < float(high)
    over_peer = FINDINGS.index(f"{significant(ratio)}× as fast as that peer (95% interval {low} to")
    assert over_peer < FINDINGS.index(f"{NUMBERS['tuned_speedup']}×")


def test_the_peer_is_on_the_pareto_front():
    assert "holds tuned implicit differentiation, tuned EP, EP with all five levers and" in FINDINGS


def test_the_answer_has_the_fastest_peer_and_every_lever(run):
    answer = FINDINGS.split("\n\n")[1]
    assert "the fastest peer, tuned implicit differentiation" in answer
    for lever in LEVERS:
        assert f"{values(run, lever, 'speedup').item():.2f}× for {phrase(lever)}" in answer


def test_a_combination_is_named_after_its_levers_as_a_style_calls_them():
    assert label("sd+cmp") == "SDPA + compiling"
    with styled(PaperStyle(rename={"sd": "Flash"})):
        assert phrase("sd+cmp") == "EP with Flash + compiling"


@pytest.mark.parametrize("name", ["base", "full", "tuned", "implicit_tuned"])
def test_a_cosine_is_of_all_four_batches(run, name):
    cosines = values(run, name, "cosine")
    assert len(cosines) == 4
    assert NUMBERS[f"{name}_worst_cosine"] == f"{cosines.min():.5f}"
    assert NUMBERS[f"{name}_best_cosine"] == f"{cosines.max():.5f}"
    assert f"{name}_cosine" not in NUMBERS
    assert f"| {cosines.min():.5f} | {cosines.max():.5f} |" in (FOLDER / "summary.md").read_text()
