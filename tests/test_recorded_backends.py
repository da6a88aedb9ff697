"""The recorded H100 run of attention_backends: what is quoted agrees with it."""

from statistics import geometric_mean

import pytest
from support import ROOT

from labkit.results import read_run

FOLDER = ROOT / "figures" / "h100" / "attention_backends"


@pytest.mark.parametrize("metric", ["speedup", "speedup_masked", "speedup_over_sdpa"])
def test_the_manual_quotes_the_whole_models_ratios(metric):
    rows = read_run(FOLDER).results.query("suite == 'whole_model' and metric == @metric")
    longest = rows.query("context == 32768").sort_values("batch_size")
    figures = [geometric_mean(rows.value), rows.value.min(), *longest.value]
    cells = [f"{figure:.3f}×" for figure in figures]
    assert " | ".join(cells) in (ROOT / "docs" / "attention_backends.md").read_text()
    assert metric == "speedup_masked" or cells[0] in (ROOT / "README.md").read_text()
