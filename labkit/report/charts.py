"""Draw rows as they are: the stored value and its stored interval, never a new summary."""

from __future__ import annotations

import contextlib
import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from .curves import log_steps
from .plain_series import restyle_series
from .restyle import note_styled, settle_text
from .selection import point_labels
from .series import Style, Words, series_label, series_styles, shown_series
from .tables import significant
from .theme import styled_size, themed

_NOT_MEASURED = "/////"
_CHARACTER_EM = 0.65  # the width of a character, with some to spare
_CENTRED: dict[str, Any] = {"textcoords": "offset points", "ha": "center", "fontsize": "small"}
_SLANTED: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
_MOST_TICKS = 12  # more labels would collide
_MOST_GAPS_LISTED = 3  # of one series; more are counted
_GAPS = "gaps"  # the id of the note on them


@contextlib.contextmanager
def new_figure(
    width_in: float, height_in: float, rows: int = 1, columns: int = 1, **subplots: Any
) -> Iterator[tuple[Figure, Any]]:
    """Draw in labkit's theme, at exactly this size: `with new_figure(3.3, 2) as (figure, axes):`.

    In a paper's style, `COLUMN_IN` and `PAGE_IN` stand for that paper's widths. `rows`, `columns`
    and other keywords go to matplotlib's `Figure.subplots`.
    """
    with themed():
        figure = Figure(styled_size(width_in, height_in), layout="constrained")
        note_styled(figure)
        yield figure, figure.subplots(rows, columns, **subplots)


def draw_bars(
    axes: Axes,
    rows: pd.DataFrame,
    x: Sequence[str],
    variants: Sequence[str],
    *,
    scale: float = 1,
    values: bool = False,
    words: Words = None,
) -> None:
    """Draw a bar from zero for each row, with its interval. Hatched bars were not measured.

    Bars are grouped by the columns `x`, in the order of `variants`. `scale` multiplies every
    value, and `values` writes each above its bar. `words` says what to call each variant. Rows
    without a value are named under the axes.
    """
    rows, variants = _shown(axes, rows, x, variants, words)
    if rows.empty:
        return
    rows = rows.assign(place=_category_axis(axes, rows, x, words))
    grouped = list(x) != ["variant"]
    styles = series_styles(axes.figure, variants, markers=False)
    width = 0.8 / len(variants) if grouped else 0.6
    for index, variant in enumerate(variants):
        shift = (index - (len(variants) - 1) / 2) * width if grouped else 0
        look: dict[str, Any] = {
            "color": styles[variant].color,
            "edgecolor": "white",
            "linewidth": 0.3,
            "label": _label(variant, words) if grouped else None,
        }
        own = rows[rows["variant"] == variant].dropna(subset="value")
        for row in own.itertuples():
            hatch = None if row.label == "MEASURED" else _NOT_MEASURED
            height = row.value * scale
            axes.bar(row.place + shift, height, width, hatch=hatch, **look)
            if values:
                top = (row.place + shift, np.nanmax([height, row.high * scale]))
                axes.annotate(significant(height), top, (0, 1.5), va="bottom", **_CENTRED)
        _draw_intervals(axes, own["place"] + shift, own, scale, "black")
    axes.margins(y=0.12)
    _name_gaps(axes, rows, x, words)


def draw_points(
    axes: Axes,
    rows: pd.DataFrame,
    x: Sequence[str],
    variants: Sequence[str],
    *,
    scale: float = 1,
    log: bool = False,
    log_x: bool | None = None,
    words: Words = None,
) -> None:
    """Draw a marker for each row, with its interval. Hollow markers were not measured.

    The arguments are those of `draw_bars`, and `log` makes the y axis logarithmic. If `x` is one
    numeric column, the x axis is numeric, and a line joins each variant's markers. That axis is
    logarithmic if the values grow by factors, unless `log_x` says otherwise.
    """
    rows, variants = _shown(axes, rows, x, variants, words)
    if rows.empty:
        return
    is_numeric = len(x) == 1 and _is_numeric(rows[x[0]])
    if is_numeric:
        rows = rows.assign(place=rows[x[0]].astype(float))
    else:
        rows = rows.assign(place=_category_axis(axes, rows, x, words))
    places = np.unique(rows["place"])
    styles = series_styles(axes.figure, variants)
    share_places = not is_numeric and rows["place"].duplicated().any()
    spacing = min(0.2, 0.7 / len(variants)) if share_places else 0
    for index, variant in enumerate(variants):
        own = rows[rows["variant"] == variant].sort_values("place")
        if own["value"].notna().any():
            own = own.assign(place=own["place"] + (index - (len(variants) - 1) / 2) * spacing)
            _draw_series(axes, own, scale, styles[variant], _label(variant, words), is_numeric)
    if is_numeric:
        _numeric_axis(axes, places, log_x)
    if log and rows["value"].notna().any():
        axes.set_yscale("log")
        low, high = axes.get_ylim()
        plain_log(axes.yaxis, log_steps(low, high))
    _name_gaps(axes, rows, x, words)


def plain_log(axis: Axis, steps: Sequence[float]) -> None:
    """Label a log axis with plain numbers, at these multiples of each power of ten."""
    axis.set_major_locator(LogLocator(subs=steps))
    axis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:,.10g}"))
    axis.set_minor_formatter(NullFormatter())


def no_data(axes: Axes, reason: str) -> None:
    """Leave a panel empty, but for the reason why."""
    text = textwrap.fill(reason, 28)
    axes.text(0.5, 0.5, text, transform=axes.transAxes, ha="center", va="center", color="0.35")
    axes.set(xticks=[], yticks=[])


def legend(figure: Figure) -> None:
    """Put one legend under the figure, with each label once, in as many columns as fit."""
    restyle_series(figure)
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True):
            entries.setdefault(label, handle)
    if any(bar.get_hatch() for axes in figure.axes for bar in axes.patches):
        entries["hatched: not measured"] = Patch(
            facecolor="0.6", edgecolor="w", hatch=_NOT_MEASURED
        )
    most_columns = min(len(entries), max(1, int(figure.get_figwidth())))
    for columns in range(most_columns, 0, -1):
        box = figure.legend(entries.values(), entries, loc="outside lower center", ncols=columns)
        restyle_series(figure)  # a new name may be longer
        settle_text(figure)
        if columns == 1 or box.get_window_extent().width <= figure.bbox.width:
            break
        box.remove()


def _label(variant: str, words: Words) -> str:
    """Matplotlib leaves a label that starts with an underscore out of the legend."""
    label = series_label(variant, words)
    return f" {label}" if label.startswith("_") else label


def _shown(
    axes: Axes, rows: pd.DataFrame, x: Sequence[str], variants: Sequence[str], words: Words
) -> tuple[pd.DataFrame, list[str]]:
    """Return the rows to draw and their variants. If there are none, the panel says why."""
    keys = list(dict.fromkeys([*x, "variant"]))
    if len(rows) and rows.duplicated(keys).any():
        raise ValueError(f"several rows share one {', '.join(keys)}; choose them with select()")
    if rows.empty or not rows["variant"].isin(variants).any():
        no_data(axes, "not measured in this run")
        return rows.iloc[:0], []
    shown = shown_series(variants, words)
    rows = rows[rows["variant"].isin(shown)]
    if rows.empty:
        no_data(axes, "the style drops every series of this panel")
    return rows, shown


def _is_numeric(column: pd.Series) -> bool:
    return pd.api.types.is_any_real_numeric_dtype(column) and bool(column.notna().all())


def _characters_across(axes: Axes) -> float:
    """Return about how many characters fit in the width of the axes."""
    width_in = axes.get_position().width * axes.figure.bbox.width / axes.figure.dpi
    return 72 * width_in / (_CHARACTER_EM * mpl.rcParams["font.size"])


def _category_axis(axes: Axes, rows: pd.DataFrame, x: Sequence[str], words: Words) -> list[int]:
    """Space the groups of rows evenly along x, and return each row's position."""
    labels = point_labels(rows, x)
    groups = list(dict.fromkeys(labels))
    step = 1 if list(x) == ["variant"] else math.ceil(len(groups) / _MOST_TICKS)
    ticks = groups[::step]
    if list(x) == ["variant"]:
        ticks = [series_label(name, words) for name in ticks]
    longest = max(len(line) for tick in ticks for line in tick.split("\n"))
    look = _SLANTED if len(ticks) * (1 + longest) > _characters_across(axes) else {}
    axes.set_xticks(range(0, len(groups), step), ticks, **look)
    axes.set_xlim(-0.6, len(groups) - 0.4)
    axes.grid(axis="y")
    return [groups.index(label) for label in labels]


def _numeric_axis(axes: Axes, places: np.ndarray, log: bool | None) -> None:
    """Scale the x axis to `places`, which are sorted, and label those that there is room for."""
    if log and places[0] <= 0:
        raise ValueError(f"a logarithmic x axis cannot show {places[0]:g}")
    if log is None:
        log = _grows_by_factors(places)
    if log:
        axes.set_xscale("log")
    axes.update_datalim([(places[0], 1), (places[-1], 1)], updatey=False)  # gaps at the ends too
    axes.autoscale(axis="x")
    axes.grid(axis="y")
    if len(places) > 2 * _MOST_TICKS:
        if log:
            plain_log(axes.xaxis, log_steps(places[0], places[-1]))
        return
    along = np.log(places) if log else places
    characters = (along - along[0]) / (np.ptp(along) or 1) * 0.9 * _characters_across(axes)
    ticks = {}
    free_from = -math.inf
    for place, centre in zip(places, characters, strict=True):
        label = f"{place:,.10g}"
        if centre - len(label) / 2 >= free_from:
            ticks[place] = label
            free_from = centre + len(label) / 2 + 0.5
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.set_xticks(places, [""] * len(places), minor=True)


def _grows_by_factors(places: np.ndarray) -> bool:
    """Whether they span a wide range, which a log axis would fill more evenly."""
    if places[0] <= 0 or places[-1] < 8 * places[0]:
        return False
    linear, log = (np.diff(along).max() / np.ptp(along) for along in (places, np.log(places)))
    return bool(log < linear)


def _draw_series(
    axes: Axes, rows: pd.DataFrame, scale: float, style: Style, label: str, joined: bool
) -> None:
    """A row without a value breaks the line."""
    values = scale * rows["value"].astype(float)
    is_hollow = (rows["label"] != "MEASURED") & values.notna()
    look: dict[str, Any] = {"color": style.color, "marker": style.marker, "markeredgewidth": 0.6}
    (line,) = axes.plot(rows["place"], values, linestyle="-" if joined else "none", **look)
    line.set_label(label)
    if is_hollow.sum() == values.count():
        line.set_markerfacecolor("none")
    elif is_hollow.any():
        line.set_markevery(list(~is_hollow))
        hollow = rows["place"][is_hollow], values[is_hollow]
        axes.plot(*hollow, linestyle="none", markerfacecolor="none", **look)
    _draw_intervals(axes, rows["place"], rows, scale, style.color)


def _draw_intervals(
    axes: Axes, at: pd.Series, rows: pd.DataFrame, scale: float, color: str
) -> None:
    bounded = rows["low"].notna() & rows["high"].notna()
    if bounded.any():
        ends = scale * rows["low"][bounded], scale * rows["high"][bounded]
        axes.vlines(at[bounded], *ends, color=color, linewidth=0.7)


def _name_gaps(axes: Axes, rows: pd.DataFrame, x: Sequence[str], words: Words) -> None:
    """Say which rows have no value, and why. The note is under the axes, where it hides nothing."""
    lines = []
    for status, missing in rows[rows["value"].isna()].groupby("status", sort=False):
        names = []
        for variant, own in missing.groupby("variant", sort=False):
            name = series_label(variant, words)
            if len(own) == (rows["variant"] == variant).sum():
                names.append(name)
            elif len(own) > _MOST_GAPS_LISTED:
                names.append(f"{name} at {len(own)} points")
            else:
                names.append(f"{name} at {', '.join(point_labels(own, x))}")
        note = f"{status.replace('_', ' ')}: {'; '.join(names)}"
        lines += textwrap.wrap(note, max(16, int(1.2 * _characters_across(axes))))
    if lines:
        above = [axes.xaxis.label, *(text for text in axes.texts if text.get_gid() == _GAPS)][-1]
        look = {"va": "top", "color": "0.35", "gid": _GAPS, **_CENTRED}
        axes.annotate("\n".join(lines), (0.5, 0), (0, -3), xycoords=above, **look)
