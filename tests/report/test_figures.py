import hashlib
import re
from pathlib import Path

import matplotlib as mpl
import pandas as pd
import pytest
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


def test_another_process_and_a_users_settings_give_the_same_bytes():
    program = "import runpy, sys; print(runpy.run_path(sys.argv[1])['digest']())"
    program = f"import sys; sys.path.append({str(Path(__file__).parents[1])!r}); {program}"
    with mpl.rc_context({"font.size": 20, "savefig.bbox": "tight", "lines.marker": "x"}):
        assert python("-c", program, __file__, check=True).stdout.strip() == digest()


def test_the_stored_value_and_interval_are_what_is_drawn():
    axes = chart().axes[0]
    assert [line.get_ydata()[0] for line in axes.lines] == [1, 5, 9]
    drawn = [bar.get_segments()[0][:, 1].tolist() for bar in axes.collections]
    assert drawn == [[0.5, 2], [4, 6], [8, 11]]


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


def test_missing_glyphs_and_clipped_text_are_refused():
    with pytest.raises(ValueError, match="lacks 延 迟 in the label 'x 延迟'"):
        render_figure(chart(title="x 延迟"))
    with pytest.raises(ValueError, match="off the figure"):
        render_figure(chart(title="long " * 40))


@pytest.mark.parametrize("draw", [report.draw_points, report.draw_bars])
def test_a_failed_point_leaves_a_named_gap(draw):
    rows = results(value=[1, None, 9], status=["ok", "out_of_memory", "ok"])
    axes = chart(rows, draw=draw).axes[0]
    assert len(axes.lines) + len(axes.patches) == 2
    assert [(text.get_text(), text.get_position()[0]) for text in axes.texts] == [
        ("out of memory", 1)
    ]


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
