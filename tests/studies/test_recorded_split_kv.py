"""The recorded H100 run: it opens whole, and its numbers follow from its rows."""

import json

import numpy as np
import pandas as pd
import pytest
from support import ROOT

from labkit.attention import TUNED
from labkit.results import read_run
from labkit_studies.split_kv import figures
from labkit_studies.split_kv.shapes import draw_shapes
from labkit_studies.split_kv.words import older_rule_note

FOLDER = ROOT / "figures" / "h100" / "split_kv"
NUMBERS = json.loads((FOLDER / "numbers.json").read_text())
LAYOUT = ("heads", "kv_heads", "head_dim")
SHAPE = (*LAYOUT, "context", "batch_size")


@pytest.fixture(scope="module")
def run():
    return read_run(FOLDER)


def values(run, suite, metric, variant="labkit", where="context > 0"):
    rows = run.results.query(
        f"suite == {suite!r} and metric == {metric!r} and variant == {variant!r}"
    )
    return rows.query(where).set_index(list(SHAPE))["value"]


def geomean(ratios):
    return np.exp(np.log(ratios).mean())


def test_the_peers_latencies_are_the_medians_of_their_stored_samples(run):
    assert run.record["finished"]
    assert len(run.record["suites"]) == 10
    assert set(run.results["status"]) == {"ok", "unsupported"}
    entries = [e for e in run.samples() if (e["suite"], e["metric"]) == ("peers", "latency")]
    assert len(entries) == 12 * 7
    for entry in entries:
        stored = values(run, "peers", "latency", entry["variant"])[tuple(entry[k] for k in SHAPE)]
        assert np.median(entry["samples"]) == pytest.approx(stored, rel=1e-6)


def test_the_grids_speed_up_is_that_of_one_query_token(run):
    one_token = values(run, "grid", "speedup", where="query_len == 1")
    assert NUMBERS["grid_speedup"] == f"{geomean(one_token):.2f}"


def layouts(found):
    return found.index.droplevel(list(SHAPE[len(LAYOUT) :]))


@pytest.mark.parametrize("name", ["labkit", "fa3_heuristic"])
def test_the_held_out_efficiencies_leave_out_tuned_layouts(run, name):
    other = values(run, "held_out", "efficiency", name).clip(upper=1)
    held_out = other[~layouts(other).isin(TUNED)]
    assert layouts(held_out).nunique() == 7
    assert NUMBERS[f"held_out_{name}_percent"] == f"{100 * held_out.mean():.1f}"


def test_the_run_has_todays_form_of_flash_attention_3s_rule(run):
    assert older_rule_note(run) == ""


@pytest.mark.parametrize("suite", ["grid", "peers"])
def test_no_speed_up_on_tuned_shapes_passes_for_held_out(run, suite):
    assert layouts(values(run, suite, "speedup")).isin(TUNED).all()
    assert "labkit was tuned on" in (FOLDER / f"{suite}.md").read_text()


def test_the_headline_is_over_the_fastest_of_four_rivals_on_the_shapes_of_its_seed(run):
    rivals = ["sdpa_flash", "sdpa_cudnn", "fa3", "flashinfer"]
    times = pd.DataFrame({x: values(run, "unseen", "latency", x) for x in ["labkit", *rivals]})
    drawn = draw_shapes(run.record["parameters"]["unseen_seed"], 12, 1024)
    assert sorted(times.dropna().index) == sorted(tuple(shape.values()) for shape in drawn)
    speedups = times[rivals].min(axis="columns") / times["labkit"]
    assert NUMBERS["unseen_speedup"] == f"{geomean(speedups):.2f}"
    assert {"fa3-fwd", "flashinfer-python"} <= run.record["versions"].keys()


def test_the_heat_maps_show_no_lead_that_is_only_the_cost_of_a_mask(run):
    ((_, figure, _),) = figures.speedup(run)
    cells = [float(text.get_text()) for axes in figure.axes for text in axes.texts]
    grid = run.results.query("suite == 'grid' and metric == 'latency' and status == 'ok'")
    times = grid.pivot(index=[*SHAPE, "query_len"], columns="variant", values="value")
    over_fastest = times.drop(columns="labkit").min(axis="columns") / times["labkit"]
    assert sorted(cells) == pytest.approx(sorted(over_fastest), abs=0.0051)
