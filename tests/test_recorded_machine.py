"""The recorded H100 runs of the machine's studies: what is quoted agrees with them."""

import numpy as np
import pytest
import torch
from support import ROOT

from labkit.cost import CostModel, Roofline
from labkit.results import read_run

FIGURES = ROOT / "figures" / "h100"
POINT = ["model", "batch_size", "context", "rank", "active_share", "kv_bytes"]


def page(study):
    return (ROOT / "docs" / f"{study}.md").read_text()


@pytest.fixture(scope="module")
def held_out():
    rows = read_run(FIGURES / "cost_model").results.query("suite == 'held_out'")
    return rows.pivot(index=POINT, columns=["metric", "variant"], values="value")


def test_the_stored_calibration_gives_the_stored_predictions(held_out):
    model = CostModel.load(FIGURES / "cost_model")
    for point, row in held_out.iterrows():
        found = model.predict_latency(*point[:3], **dict(zip(POINT[3:], point[3:], strict=True)))
        stored = [row[metric, "predicted"] for metric in ("ttft", "tpot", "peak_memory")]
        assert [1e3 * found.ttft_ms, 1e3 * found.tpot_ms, found.peak_bytes] == pytest.approx(stored)
        measured = row["peak_allocated", "measured"]
        assert found.peak_allocated_bytes == pytest.approx(measured, rel=0.01)


@pytest.mark.parametrize(
    ("metric", "variants"),
    [("tpot", "measured predicted roofline"), ("ttft", "measured predicted roofline"),
     ("energy", "level_4 level_2 level_1")],
)  # fmt: skip
def test_the_manual_quotes_the_errors(held_out, metric, variants):
    truth, *guesses = (held_out[metric, name] for name in variants.split())
    ours, plain = (np.abs(guess / truth - 1) for guess in guesses)
    assert f"| {ours.mean():.1%} | {ours.max():.1%} | {plain.mean():.0%} |" in page("cost_model")
    assert metric == "energy" or f"{ours.mean():.1%}" in (ROOT / "README.md").read_text()


def test_the_manual_quotes_the_levels_and_the_ceilings():
    for table in ("levels", "matmul"):
        stored = (FIGURES / "memory_hierarchy" / f"{table}.md").read_text()
        assert stored[stored.index("|") :] in page("memory_hierarchy")
    roof = Roofline.from_probes(FIGURES / "roofline", torch.bfloat16)
    assert f"the ridge at {roof.ridge:.0f} FLOPs" in page("roofline")
