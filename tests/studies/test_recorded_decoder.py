"""The recorded runs of decode_floor and cost_model bear out what is said of them."""

import numpy as np
import pytest
from support import ROOT

from labkit.cost import CostModel
from labkit.report import PaperStyle, styled
from labkit.results import read_run
from labkit_studies.decode_floor import figures
from labkit_studies.decode_floor.results import Results

RECORDED = ROOT / "figures" / "h100"


@pytest.mark.parametrize(
    ("dropped", "named"),
    [
        ((), "transformers, tuned torch.compile and labkit"),
        (("eager", "cuda_graph"), "tuned torch.compile and labkit"),
    ],
)
def test_the_ladders_caption_names_the_colours_that_are_drawn(dropped, named):
    with styled(PaperStyle(drop=dropped), say=str):
        _, caption = figures.ladder(Results(read_run(RECORDED / "decode_floor")))
    assert f"the colours stand for {named}." in caption


@pytest.mark.filterwarnings("ignore:extrapolating")  # a prompt of 127 tokens gives 128 keys
@pytest.mark.parametrize(
    ("variant", "weights", "mean", "worst", "outside"),
    [("labkit", None, 2.0, 4.3, 0), ("labkit_int8", "int8", 6.5, 14.4, 5)],
)
def test_the_cost_models_errors_on_the_floor_studys_steps(variant, weights, mean, worst, outside):
    model = CostModel.load(RECORDED / "cost_model")
    steps = read_run(RECORDED / "decode_floor").rows("tpot", suite="steps", variant=variant)
    errors, misses = [], 0
    for step in steps.itertuples():
        sizes = int(step.batch_size), int(step.context) - 1
        guess = model.predict_latency(step.model, *sizes, new_tokens=2, weights=weights)
        measured_ms = step.value / 1e3
        low, high = guess.tpot_interval_ms
        errors.append(100 * abs(guess.tpot_ms / measured_ms - 1))
        misses += not low <= measured_ms <= high
    assert (np.mean(errors), max(errors)) == pytest.approx((mean, worst), abs=0.06)
    assert misses == outside
