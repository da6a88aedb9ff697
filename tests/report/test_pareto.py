"""The Pareto figure counts peers, and judges each variant by its worst batch."""

import pandas as pd
import pytest

from labkit import report
from labkit.results import Row

ROWS = [
    Row("base", "latency", 30.0, "us"),
    Row("base", "cosine", 0.99),
    Row("ours", "latency", 20.0, "us"),
    Row("ours", "cosine", 0.999),
    Row("rival", "latency", 10.0, "us"),
    Row("rival", "cosine", 0.9999),
]


def front(**options):
    """Return the times and the cosines of the front that is drawn."""
    (axes,) = report.ablation_figures(ROWS, peers=["rival"], **options)["pareto"].axes
    (line,) = [line for line in axes.lines if line.get_label() == "Pareto front"]
    times, gaps = line.get_xydata()[:-1].T  # the last point only extends the line
    return list(times), list(1 - gaps)


def test_a_peer_that_beats_everything_is_the_whole_front():
    times, cosines = front()
    assert times == [10]
    assert cosines == pytest.approx([0.9999])


def test_a_variant_is_placed_at_its_worst_batch():
    batches = pd.DataFrame({"base": [0.99, 0.98], "ours": [0.999, 0.95], "rival": [0.9999, 0.9]})
    times, cosines = front(cosines=batches)
    assert times == [10, 20, 30]
    assert cosines == pytest.approx([0.9, 0.95, 0.98])


def test_the_best_batches_are_in_the_key_and_do_not_stretch_the_axis():
    batches = pd.DataFrame({"base": [0.98, 0.99999], "ours": [0.99, 0.999]})
    (axes,) = report.ablation_figures(ROWS, cosines=batches)["pareto"].axes
    assert min(axes.get_ylim()) > 0.005
    assert "ours (best 0.9990)" in " ".join(" ".join(x.get_text() for x in axes.texts).split())


def test_cosines_without_times_draw_nothing():
    cosine_rows = [row for row in ROWS if row.metric == "cosine"]
    assert report.ablation_figures(cosine_rows) == {}


def test_figures_have_words_and_no_title_and_each_has_a_caption():
    rows = [*ROWS, Row("a+b", "latency", 25.0, "us")]
    options = {"peers": ["rival"], "words": {"a": "fused", "b": "bf16", "rival": "cuDNN"}}
    figures = report.ablation_figures(rows, **options)
    labels = [text.get_text() for text in figures["step_time"].axes[0].get_yticklabels()]
    assert labels == ["baseline", "ours", "cuDNN", "fused + bf16"]
    assert [figure.get_suptitle() for figure in figures.values()] == ["", ""]
    captions = report.ablation_captions(rows, "On a toy", **options)
    assert list(captions) == list(figures)
    assert captions["step_time"].startswith(
        "The fastest peer, “cuDNN”, takes 10.0 µs. "
        "The fastest configuration, “ours”, takes 20.0 µs. On a toy. "
    )


def test_a_style_drops_a_variant_from_the_front():
    with report.styled(report.PaperStyle(drop=("rival",))):
        assert front()[0] == [20]
