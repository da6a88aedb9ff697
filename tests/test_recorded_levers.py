"""The recorded H100 run of speed_levers: what is quoted agrees with it."""

import hashlib

import pytest
from support import ROOT

from labkit.equilibrium import load_block
from labkit.equilibrium.exact import flat
from labkit.equilibrium.levers import EIGHT, OTHERS
from labkit.report import significant
from labkit.results import read_run

FOLDER = ROOT / "figures" / "h100" / "speed_levers"
PAGE = (ROOT / "docs" / "speed_levers.md").read_text()


@pytest.fixture(scope="module")
def run():
    return read_run(FOLDER)


def values(run, variant, metric):
    return run.results.query("variant == @variant and metric == @metric")["value"]


def manual_row(run, name):
    time, cosines = values(run, name, "latency").item(), values(run, name, "cosine")
    speed = values(run, "base", "latency").item() / time
    memory = values(run, name, "gradient_memory").max() / 2**20
    cells = f"{significant(time / 1e3)} | {significant(speed)}×"
    return f"| `{name}` | {cells} | {cosines.min():.5f} to {cosines.max():.5f} | {memory:.0f} |"


def test_the_shipped_block_is_the_one_that_was_measured(run):
    digest = hashlib.sha256(flat(load_block().weights()).numpy().tobytes()).hexdigest()
    assert digest[:16] == run.record["parameters"]["block_hash"]


def test_the_manual_quotes_the_run(run):
    assert "\n".join(manual_row(run, name) for name in EIGHT + OTHERS) in PAGE
    for model in ("trained", "frozen", "bigram"):
        assert f"{values(run, model, 'validation_loss').item():.3f}" in PAGE
    for name in ("tuned", "full"):
        speed = significant(values(run, name, "speedup").item())
        assert f"{speed}×" in (ROOT / "README.md").read_text()
