"""The recorded H100 run: it opens whole, and its numbers follow from its rows."""

import json
from dataclasses import replace

import numpy as np
import pytest
from support import CPU, PAPER, ROOT, pretend_h100_cache, random_batch, random_model

from labkit.report import PaperStyle, styled
from labkit.report.view import View
from labkit.results import read_run
from labkit_studies.hrm_tiering import figures, findings, models, papers
from labkit_studies.hrm_tiering import hit_rate as hrm_hit_rate
from labkit_studies.hrm_tiering.results import Results
from labkit_studies.hrm_tiering.variants import build_variant

FOLDER = ROOT / "figures" / "h100" / "hrm_tiering"


@pytest.fixture(scope="module")
def run():
    return read_run(FOLDER)


def values(run, metric, variant):
    rows = run.results.query(f"metric == {metric!r} and variant == {variant!r}")
    rows = rows[rows["suite"].isin(["latency", "levels", "hit_rate"])]
    return rows.set_index(["batch_size", "seq_len"])["value"]


def answer(run):
    return next(findings.sentences(Results(run)))


def scaled(run, metric, factor):
    """The run, as if `tiered` had other values of one metric."""
    rows = run.results.copy()
    changed = (rows["metric"] == metric) & (rows["variant"] == "tiered")
    rows.loc[changed, ["value", "low", "high"]] *= factor
    return replace(run, results=rows)


def test_every_latency_is_the_median_of_its_stored_samples(run):
    assert run.record["finished"]
    entries = [entry for entry in run.samples() if entry["metric"] == "latency"]
    assert len(entries) == 6 * 8 + (15 + 6 + 6) * 2 + 1
    for entry in entries:
        point = ["suite", "variant", "model", "batch_size", "seq_len"]
        stored = run.value("latency", **{name: entry[name] for name in point if name in entry})
        assert np.median(entry["samples"]) == pytest.approx(stored, rel=1e-6)


def test_the_simulated_misses_of_tiered_are_within_a_fifth_of_the_counters(run, monkeypatch):
    pretend_h100_cache(monkeypatch)
    model = random_model(**PAPER)
    for at in values(run, "latency", "tiered").index:
        variant = build_variant("tiered", model, random_batch(model, *at), CPU)
        reads = hrm_hit_rate.simulate_reads(variant)
        for level, calls in (("L", 4), ("H", 2)):
            counted = values(run, f"dram_read_{level.lower()}", "tiered")[at]
            assert reads[level][1] / calls == pytest.approx(counted, rel=0.2)


def test_the_shapes_are_said_to_be_those_that_were_tuned_on(run):
    commands = [
        word
        for line in (ROOT / "docs" / "reference" / "kernels.md").read_text().splitlines()
        if "tools/tune_hrm.py" in line and "--" not in line
        for word in line.split()
    ]
    speedups = values(run, "speedup", "tiered")
    assert {f"{batch}x{length}" for batch, length in speedups.index} <= set(commands)
    numbers = json.loads((FOLDER / "numbers.json").read_text())
    assert numbers["shapes_tuned_on"] == numbers["shapes"] == "6"
    assert "held_out_speedup" not in numbers
    assert "tuned on all 6 shapes" in Results(run).setting
    assert "On the 6 shapes that the tiles were tuned on" in answer(run)


def test_the_unseen_shapes_are_those_of_the_recorded_seed(run):
    drawn = models.drawn_points("full", run.record["parameters"]["shape_seed"])
    rows = run.rows("speedup", suite="unseen_shapes")
    assert rows[["model", "seq_len", "batch_size"]].to_dict("records") == drawn


def test_the_kernel_on_the_chip_is_set_against_the_fused_ones_and_its_bound(run):
    times = run.values("latency", "variant", suite="residency", model="trm", batch_size=1)
    gain = times["resident"] / times["on_chip"]
    assert papers.numbers(run)["on_chip_gain"] == pytest.approx(gain)
    assert gain < papers.on_chip_bounds(run)["trm"]
    assert f"so it is {gain:.2f}× as fast" in papers.sentences(run)[-1]


@pytest.mark.parametrize(
    ("asked", "suite"),
    [
        ({}, "latency"),
        ({"where": {"model": "trm"}}, "paper_shapes"),
        ({"where": {"seq_len": "243"}}, "unseen_shapes"),
        ({"variants": ["on_chip"]}, "residency"),
    ],
)
def test_a_plot_takes_the_first_suite_that_has_its_rows(run, asked, suite):
    assert View(run, "latency", **asked).suite == suite


def test_the_lead_shrinks_with_length(run):
    by_length = np.exp(np.log(values(run, "speedup", "tiered")).groupby("seq_len").mean())
    assert by_length[128] < by_length[64]


@pytest.mark.parametrize(
    ("metric", "factor", "verdict"),
    [
        ("lever_gain", 1, "makes no measurable difference"),
        ("lever_gain", 1.2, "speeds the step up at every shape"),
        ("lever_gain", 0.8, "slows the step down at every shape"),
        ("hints_set", 0, "cannot tell"),
    ],
)
def test_the_answer_follows_the_rows_and_names_the_peer(run, metric, factor, verdict):
    text = answer(scaled(run, metric, factor))
    assert verdict in text.partition(". ")[0]
    assert "1.76× as fast as the strongest baseline, torch.compile" in text


@pytest.mark.parametrize(("sign", "word"), [(1, "more"), (-1, "less")])
def test_memory_is_said_to_be_less_or_more(run, sign, word):
    text = findings.peak_memory(Results(scaled(run, "memory_saved", sign)))
    assert f"needs 0.0310 to 0.328 MiB {word} memory at every shape" in text


def test_the_comparison_has_the_steps_and_then_the_speedup_of_each_level(run):
    figure, _ = figures.benchmark_comparison(Results(run))
    steps, levels = ({line.get_label(): line.get_ydata() for line in x.lines} for x in figure.axes)
    assert list(steps["tiered model"]) == pytest.approx(list(values(run, "latency", "tiered")))
    for level in "lh":
        peer, ours = (values(run, f"{level}_latency", name) for name in ("compiled", "tiered"))
        assert list(levels[f"{level.upper()}-level call"]) == pytest.approx(list(peer / ours))


def test_a_style_renames_a_rung_and_no_gain_is_shown_over_one_that_it_drops(run):
    with styled(PaperStyle(rename={"tiered model": "Ours"}, drop=("fused",))):
        figure, caption = figures.ablation(Results(run))
    first = figure.axes[0]
    names = [tick.get_text() for tick in first.get_yticklabels()]
    assert names[3:6] == ["torch.compile", "dependent launch", "Ours"]
    assert {"663 (2.54×)", "301"} <= {text.get_text() for text in first.texts}
    assert "The hints come with Ours" in caption


def test_the_labels_of_wide_intervals_stay_inside_their_panel(run):
    rows = run.results.query("batch_size == 1 and seq_len == 64")
    noisy = rows.assign(low=rows["value"] / 4, high=rows["value"] * 4)
    noisy = noisy.query("variant in ['compiled', 'tiered']")
    figure, _ = figures.ablation(Results(replace(run, results=noisy)))
    figure.draw_without_rendering()
    (panel,) = figure.axes
    assert len(panel.texts) == 2
    for text in panel.texts:
        assert panel.bbox.count_contains(text.get_window_extent().corners()) == 4


def test_a_wide_interval_around_one_is_inconclusive(run):
    noisy = replace(run, results=run.results.assign(low=run.results["value"] / 4))
    assert "inconclusive" in findings.speedup(Results(noisy))
    assert "inconclusive" in findings.worth_of_hints(Results(noisy))
    assert "no measurable difference" not in answer(noisy)
    assert "inconclusive" not in answer(run)
