import functools
import hashlib
import itertools
import math
import re
import tempfile
from pathlib import Path

import matplotlib as mpl
import pandas as pd
import pytest
from matplotlib.image import imread
from support import python

from labkit import report
from labkit.report.figures import render_figure


def results(**columns):
    plain = {"size": [1, 2, 3], "variant": "tiered", "metric": "latency", "value": [1.0, 5, 9]}
    plain |= {"label": "MEASURED", "low": [0.5, 4, 8], "high": [2.0, 6, 11], "status": "ok"}
    return pd.DataFrame(plain | columns)


def chart(rows=None, title="", variants=("tiered",), draw=report.draw_points):
    with report.new_figure(report.COLUMN_IN, 2) as (figure, axes):
        draw(axes, results() if rows is None else rows, ["size"], variants)
        axes.set_title(title)
        report.legend(figure)
    return figure


def digest():
    return hashlib.sha256(
        b"".join(render_figure(chart(), ("pdf", "svg", "png")).values())
    ).hexdigest()


def test_another_process_with_a_matplotlibrc_gives_the_same_bytes(tmp_path):
    (tmp_path / "matplotlibrc").write_text("font.size: 20\nsavefig.bbox: tight\naxes.grid: True\n")
    program = "import runpy, sys; print(runpy.run_path(sys.argv[1])['digest']())"
    program = f"import sys; sys.path.append({str(Path(__file__).parents[1])!r}); {program}"
    other = python("-c", program, __file__, env={"MATPLOTLIBRC": str(tmp_path)}, check=True)
    assert other.stdout.strip() == digest()


@pytest.mark.parametrize("size", [9, 10])  # matplotlib's own default is 10
def test_rcparams_that_the_program_sets_are_honoured(size):
    settings = {"font.size": size, "font.family": "serif", "axes.prop_cycle": "cycler(color='rg')"}
    with mpl.rc_context(settings | {"savefig.bbox": "tight"}):
        figure = chart(title="mine")
        pdf = render_figure(figure)["pdf"]
    assert figure.axes[0].xaxis.label.get_fontsize() == size
    assert figure.axes[0].lines[0].get_color() == "#ff0000"
    assert b"DejaVuSerif" in pdf
    assert b"/MediaBox [ 0 0 237.6 144 ]" in pdf
    assert chart().axes[0].xaxis.label.get_fontsize() == 7


def test_the_stored_value_and_interval_are_what_is_drawn():
    axes = chart().axes[0]
    assert axes.lines[0].get_ydata().tolist() == [1, 5, 9]
    drawn = [segment[:, 1].tolist() for segment in axes.collections[0].get_segments()]
    assert drawn == [[0.5, 2], [4, 6], [8, 11]]


@pytest.mark.parametrize(
    ("sizes", "options", "scales"),
    [
        ([4096, 768, 1024], {}, ("linear", "linear")),
        ([4096, 768, 1024], {"log": True, "log_x": True}, ("log", "log")),
        ([4096, 16, 256], {}, ("log", "linear")),
        ([4096, 0, 256], {"log": True}, ("linear", "log")),
    ],
)
def test_numbers_get_a_numeric_axis_and_a_line(sizes, options, scales):
    figure = chart(results(size=sizes), draw=functools.partial(report.draw_points, **options))
    (axes,) = figure.axes
    (line,) = axes.lines
    assert line.get_xydata().tolist() == [[sizes[1], 5], [sizes[2], 9], [4096, 1]]
    assert line.get_linestyle() == "-"
    assert (axes.get_xscale(), axes.get_yscale()) == scales
    render_figure(figure, ())
    boxes = [label.get_window_extent() for label in axes.get_xticklabels()]
    assert len(boxes) > 1
    assert not any(a.overlaps(b) for a, b in itertools.pairwise(boxes))


def test_texts_are_spaced_evenly_and_not_joined():
    (line,) = chart(results(size=["S", "M", "XL"])).axes[0].lines
    assert line.get_xdata().tolist() == [0, 1, 2]
    assert line.get_linestyle() == "None"


def test_a_roofline_has_its_ridge_where_the_two_roofs_meet():
    with report.new_figure(report.COLUMN_IN, 2.4) as (figure, axes):
        report.draw_roofline(axes, 1000, 4000, [(0.5, 1.5, "norm")], words={"norm": "RMSNorm"})
    (left, low), ridge, (right, high) = axes.lines[0].get_xydata()
    assert ridge.tolist() == [250, 1000]
    assert (low, high) == (pytest.approx(4 * left), 1000)
    assert (left, right) == axes.get_xlim()
    assert left < 0.5
    assert (axes.get_xscale(), axes.get_yscale()) == ("log", "log")
    assert [text.get_text() for text in axes.texts] == ["ridge at 250", "RMSNorm"]
    assert render_figure(figure)["png"]
    with pytest.raises(ValueError, match="the TFLOP/s of idle is 0"):
        report.draw_roofline(axes, 1000, 4000, [(1, 0, "idle")])


def test_a_plain_log_axis_shows_powers_and_not_their_source():
    with report.new_figure(report.COLUMN_IN, 2) as (figure, axes):
        axes.semilogy([1, 1e4])
    render_figure(figure, ())
    assert all(label.get_window_extent().width < 30 for label in axes.get_yticklabels())


def test_a_pdf_has_embedded_fonts_and_exactly_the_width_asked_for():
    pdf = render_figure(chart())["pdf"]
    assert b"/Type3" not in pdf
    assert b"/FontFile2" in pdf
    assert re.search(rb"/MediaBox \[ 0 0 (\S+)", pdf)[1] == b"237.6"


@pytest.mark.parametrize("title", ["$2/h vs $4/h", "$a_b_c$"])
def test_dollars_are_not_mathematics(title):
    assert f"<!-- {title} -->" in render_figure(chart(title=title), ("svg",))["svg"].decode()
    assert not chart(title=title).axes[0].title.get_parse_math()


def test_a_variant_whose_name_starts_with_an_underscore_is_in_the_legend():
    figure = chart(results(variant="_mine"), variants=["_mine"])
    assert [text.get_text().strip() for text in figure.legends[0].get_texts()] == ["_mine"]


def test_missing_glyphs_are_refused():
    with pytest.raises(ValueError, match="lacks 延 迟 in the label 'x 延迟'"):
        render_figure(chart(title="x 延迟"))


@pytest.mark.filterwarnings("ignore:constrained_layout not applied")
def test_clipped_text_is_named_and_a_draft_shows_all_of_it(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(
        ValueError, match=r"^the text 'long long.* off the figure at the r"
    ) as error:
        render_figure(chart(title="long " * 40))
    (draft,) = tmp_path.iterdir()
    assert str(error.value).endswith(str(draft))
    assert str(error.value).count("the text") == 1
    height, width, _ = imread(draft).shape
    assert width / height > 1.5 * report.COLUMN_IN / 2


@pytest.mark.parametrize("draw", [report.draw_points, report.draw_bars])
def test_gaps_are_named_once_and_never_over_the_data(draw):
    failed = results(value=[1, None, 9], status=["ok", "out_of_memory", "ok"])
    absent = results(variant="flash", value=math.nan, status="unsupported")
    figure = chart(pd.concat([failed, absent]), variants=["tiered", "flash"], draw=draw)
    render_figure(figure, ())
    (axes,) = figure.axes
    (note,) = axes.texts
    assert note.get_text() == "out of memory: tiered at 2\nunsupported: flash"
    box = note.get_window_extent()
    assert box.y1 < axes.get_xticklabels()[0].get_window_extent().y0
    assert box.y0 > figure.legends[0].get_window_extent().y1
    drawn = [bar.get_height() for bar in axes.patches] or axes.lines[0].get_ydata()
    assert pd.Series(drawn).dropna().tolist() == [1, 9]


@pytest.mark.parametrize(
    ("lows", "clause"),
    [
        ([2], "faster at the one point"),
        ([0.5, 0.5], "slower at both points"),
        ([2, 2, 1], "faster at 2 of 3 points and no different at the other"),
        ([2, 0.5, 1, 1], "faster at 1 of 4 points, slower at 1 and no different at the other 2"),
    ],
)
def test_a_tally_is_a_clause(lows, clause):
    assert report.tally(pd.DataFrame({"low": lows, "high": lows})) == clause


def test_only_a_narrow_interval_is_no_different():
    ratios = pd.DataFrame({"low": [0.97, 0.023, 0.99, 0.5], "high": [1.04, 3.68, 2, 1]})
    assert report.tally(ratios) == "no different at 1 of 4 points and inconclusive at the other 3"


def test_what_was_not_measured_looks_different():
    rows = results(label=["MEASURED", "SIMULATED", "MEASURED"])
    bars = chart(rows, draw=report.draw_bars).axes[0].patches
    assert [bool(bar.get_hatch()) for bar in bars] == [False, True, False]
    assert chart(rows).axes[0].lines[1].get_markerfacecolor() == "none"


def test_rows_that_differ_in_another_column_are_never_pooled():
    rows = results(size=[1, 1, 2], dtype=["fp16", "bf16", "bf16"])
    with pytest.raises(ValueError, match="differ in dtype"):
        report.select(rows, "latency", ["size", "variant"])
    with pytest.raises(ValueError, match="several rows share"):
        chart(rows)
    assert report.select(rows, "latency", ["size"], dtype="bf16")["value"].tolist() == [5, 9]


def test_a_figure_without_data_is_refused():
    with pytest.raises(ValueError, match="no data"):
        render_figure(chart(report.select(results(), "latency", ["size"], variant="absent")))


def test_a_variant_keeps_its_look_when_another_is_left_out():
    rows = results(variant=["compiled", "mine", "tiered"])
    lines = [chart(rows, variants=v).axes[0].lines[-1] for v in (["compiled", "mine"], ["mine"])]
    assert len({(line.get_color(), line.get_marker()) for line in lines}) == 1


def test_a_legend_of_long_names_takes_fewer_columns():
    with report.new_figure(report.PAGE_IN, 2.5) as (figure, axes):
        for n in range(9):
            axes.plot([0, n], label=f"a variant with a long name, {n}")
        report.legend(figure)
    assert len(figure.legends) == 1
    assert render_figure(figure)["png"]
