"""A paper's style: its file, and what it does to figures, however they were drawn."""

import re

import matplotlib as mpl
import pandas as pd
import pytest
import seaborn as sns
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.text import Text

from labkit import report
from labkit.errors import LabkitWarning, Refused
from labkit.report import PaperStyle, styled
from labkit.report.figures import render_figure

POINTS_AN_INCH = 72.27  # TeX's
# Each venue's column and text widths, as its LaTeX style defines them.
VENUES = {
    "neurips": (5.5, 5.5),
    "icml": ((6.75 - 0.25) / 2, 6.75),
    "ieee": (21 * 12 / POINTS_AN_INCH, 43 * 12 / POINTS_AN_INCH),
    "acm": ((8.5 - (108 + 24) / POINTS_AN_INCH) / 2, 8.5 - 108 / POINTS_AN_INCH),
}
ROWS = pd.DataFrame(
    {"size": [1, 2] * 3, "variant": list("aabbcc"), "value": [1.0, 2, 3, 4, 500, 600]}
).assign(label="MEASURED", low=0.5, high=0.6, status="ok")


@pytest.fixture
def style_file(tmp_path):
    def write(text, name="mine.yaml"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def svg_texts(figure):
    return re.findall(r"<!-- (.*) -->", render_figure(figure, ("svg",))["svg"].decode())


def by_labkit(draw=report.draw_points, words=None):
    with report.new_figure(report.COLUMN_IN, 2) as (figure, axes):
        draw(axes, ROWS, ["size"], list("abc"), words=words)
        report.legend(figure)
    return figure


def by_plot(axes):
    for name, own in ROWS.groupby("variant"):
        (line,) = axes.plot(own["size"], own["value"], label=name)
        axes.fill_between(own["size"], own["value"], 1.1 * own["value"], color=line.get_color())


def in_new_figure():
    with report.new_figure(report.COLUMN_IN, 2, 1, 2) as (figure, (left, right)):
        by_plot(left)
        for _, own in ROWS.groupby("variant"):
            right.plot(own["size"], own["value"])
        report.legend(figure)
    return figure


def plain(draw=by_plot, **legend):
    figure = Figure()
    axes = figure.subplots()
    draw(axes)
    axes.legend(**legend)
    return figure


def by_errorbar(axes):
    for name, own in ROWS.groupby("variant"):
        axes.errorbar(own["size"], own["value"], 0.1, label=name, capsize=2)


def by_seaborn(axes):
    sns.lineplot(ROWS, x="size", y="value", hue="variant", ax=axes)


@pytest.mark.parametrize("venue", VENUES)
def test_a_venue_has_its_widths_an_embedded_font_and_no_tiny_text(venue):
    for asked, wanted in zip([report.COLUMN_IN, report.PAGE_IN], VENUES[venue], strict=True):
        with styled(venue):
            with report.new_figure(asked, 2) as (figure, axes):
                axes.plot([0, 1])
                axes.text(0, 0, "µs × λ ✓", fontsize=4)  # only DejaVu has the tick
            pdf = render_figure(figure, ("pdf",))["pdf"]
        assert wanted - 0.002 < float(re.search(rb"/MediaBox \[ 0 0 (\S+)", pdf)[1]) / 72 <= wanted
        assert b"STIXGeneral" in pdf
        assert {text.get_fontsize() for text in figure.findobj(Text) if text.get_text()} == {6, 8}
    assert report.current_style().name == "default"


def test_small_text_is_six_points_by_default():
    with report.new_figure(report.COLUMN_IN, 2) as (figure, axes):
        axes.plot([0, 1])
        text = axes.text(0, 0, "note", fontsize="small")
    render_figure(figure, ())
    assert text.get_fontsize() == 6


def test_a_file_adds_to_its_base(style_file):
    style_file("base: IEEE\nfont_size: 9pt\nrename: {a: ours}\ndrop: b", "group.yaml")
    with styled(style_file("base: group.yaml\nrename: {c: no}\npalette: [red]"), print) as style:
        assert (style.name, style.font_size, style.column_in) == ("mine", 9, 3.486)
        assert [report.series_label(name) for name in "abc"] == ["ours", "b", "no"]
        assert report.shown_series("abc") == ["a", "c"]
        assert report.nth_style(0).color == report.style_of("labkit").color == "#ff0000"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("font: serif\nfontsize: 8", "line 2: a style has no key fontsize; did you mean font_size"),
        ("font: DejaVu Serf", "'DejaVu Serf' is not installed.*DejaVu Serif"),
        ("font_size: 4", "4 is not from 6"),
        ("font_size: nan", "nan is not from 6"),
        ("column_in: 8cm", "'8cm' is not a number"),
        ("column_in: 7.5", "cannot be wider than the page"),
        ("colors: {a: gren}", "colors: a: 'gren' is no colour.*green"),
        ("colors:\n  a: #ff0000", "in quotes"),
        ("rename: [a, b]", "one `series: value`"),
        ("drop: [[a]]", "give one value"),
        ("base: neurps", "did you mean neurips"),
        ("base: mine.yaml", "its own base"),
        ("", "sets nothing"),
    ],
)
def test_a_bad_file_is_refused_by_name(style_file, text, message):
    with pytest.raises(Refused, match=message), styled(style_file(text)):
        pass


@pytest.mark.parametrize(
    "make",
    [
        by_labkit,
        lambda: by_labkit(report.draw_bars),
        in_new_figure,
        plain,
        lambda: plain(by_errorbar, ncols=3),
        lambda: plain(by_seaborn),
    ],
)
def test_series_are_renamed_dropped_and_coloured_however_they_were_drawn(make):
    style = PaperStyle(rename={"a": "b", "b": "first"}, drop=("c",), colors={"a": "#123456"})
    with styled(style, pytest.fail):
        figure = make()
        svg = render_figure(figure, ("svg",))["svg"].decode()
    assert re.findall(r"<!-- ([a-c]|first) -->", svg) == ["b", "first"]
    assert svg.count("#123456") >= 2  # in the axes and in the legend
    assert all(axes.get_ylim()[1] < 10 for axes in figure.axes)


def test_a_series_can_be_named_by_its_words():
    style = PaperStyle(rename={"Alpha": "ours"}, drop=("Gamma",), colors={"Beta": "#123456"})
    with styled(style, pytest.fail):
        figure = by_labkit(words={"a": "Alpha", "b": "Beta", "c": "Gamma"})
        assert svg_texts(figure)[-2:] == ["ours", "Beta"]
    assert to_hex(figure.axes[0].lines[1].get_color()) == "#123456"


def test_bars_are_renamed_under_the_axis():
    figure = Figure()
    axes = figure.subplots()
    axes.bar(["a", "b"], [1, 2])
    axes.set_yticks([1, 2], [1, 2])  # matplotlib keeps such labels as numbers
    with styled(PaperStyle(rename={"a": "ours"}), pytest.fail):
        assert svg_texts(figure)[:2] == ["ours", "b"]


def test_a_plain_figure_takes_the_width_the_font_and_the_palette(style_file):
    figure = plain()
    figure.suptitle("a title that was written for a much wider figure than this one " * 2)
    with styled(style_file("base: neurips\npalette: [red, blue]")):
        pdf = render_figure(figure, ("pdf",))["pdf"]
    assert figure.get_figwidth() == 5.5
    assert b"DejaVu" not in pdf
    assert {label.get_fontsize() for label in figure.axes[0].get_xticklabels()} == {8}
    assert [to_hex(line.get_color()) for line in figure.axes[0].lines[:2]] == ["#ff0000", "#0000ff"]


def test_a_style_beats_rcparams_only_in_what_it_sets():
    with mpl.rc_context({"axes.labelsize": 12, "lines.linewidth": 3}):
        for style, size in [("icml", 8), (PaperStyle(column_in=3), 12)]:
            with styled(style):
                (axes,) = by_labkit().axes
            assert (axes.xaxis.label.get_fontsize(), axes.lines[0].get_linewidth()) == (size, 3)


@pytest.mark.parametrize(
    ("setting", "verb"),
    [
        ({"rename": {"Alpa": "x"}}, "renames"),
        ({"drop": ("Alpa",)}, "drops"),
        ({"colors": {"Alpa": "#123456"}}, "colours"),
    ],
)
def test_a_name_that_no_figure_has_is_reported(setting, verb):
    warns = pytest.warns(LabkitWarning, match=f"{verb} 'Alpa'.*did you mean Alpha")
    with warns, styled(PaperStyle(**setting)):
        render_figure(by_labkit(words={"a": "Alpha"}), ())


def test_a_note_in_a_figure_is_not_offered_as_a_series():
    said = []
    with styled(PaperStyle(rename={"zzz": "Z", "beside": "Ours"}), said.append):
        figure = by_labkit()
        note, name = (figure.axes[0].text(1, 1, x) for x in ("unsupported: a at 4", "beside"))
        report.legend(figure)
    assert name.get_text() == "Ours"
    assert len(said) == 1 and note.get_text() not in said[0]


@pytest.mark.parametrize("make", [by_labkit, in_new_figure, plain])
def test_dropping_every_series_is_refused(make):
    refused = pytest.raises(ValueError, match="no series left, since the style mine drops a, b, c")
    with refused, styled(PaperStyle("mine", drop=tuple("abc"))):
        render_figure(make())
