"""Two figures of a profile's `operators`."""

from __future__ import annotations

import re
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator

from ... import report
from ...report import PAGE_IN, new_figure
from .subsystems import COMMUNICATION, SUBSYSTEMS

_SERIES = (*SUBSYSTEMS[:-1], COMMUNICATION)
_WORDS = {"cache": "rotary and cache"}
_OPERATOR_WORDS = {"to": "cast", "mm": "matmul", "cat": "concatenate", "mul": "multiply"}
_LARGEST_MARKER = 70  # in square points
_SMALLEST_MARKER = 4
_LONGEST_NAME = 26


def operator_roofline(operators: pd.DataFrame, peak_tflops: float | None, gb_s: float) -> Figure:
    """Draw a point for each row of a profile's `operators`, under a roof of these two ceilings.

    A point's area follows its time. A row without FLOPs has no place on a roofline, so the left
    panel shows its bandwidth. A row whose bytes are unknown is left out.
    """
    rows = operators[(operators["bytes"] > 0) & (operators["time_us"] > 0)]
    with new_figure(PAGE_IN, 2.5, 1, 2) as (figure, (left, right)):
        area = _LARGEST_MARKER * rows["time_us"] / rows["time_us"].max()
        rows = rows.assign(area=area.clip(lower=_SMALLEST_MARKER))
        _draw_bandwidths(left, rows[rows["flops"] == 0], gb_s)
        _draw_products(right, rows[rows["flops"] > 0], peak_tflops, gb_s)
        for name in _present(rows):  # so that the legend's markers are of one size
            color, marker = subsystem_style(name)
            right.plot([], [], marker, color=color, label=report.series_label(name, _WORDS))
        report.legend(figure)
    return figure


def operator_times(operators: pd.DataFrame, most: int = 12) -> Figure:
    """Draw the measured time of the first `most` rows of a profile's `operators`, and the floor."""
    rows = operators[operators["subsystem"].isin(_present(operators))].head(most)
    rows = rows.reset_index(drop=True)
    scale, unit = (1e3, "ms") if rows["time_us"].max() >= 1e3 else (1, "µs")
    with new_figure(PAGE_IN, 0.9 + 0.15 * len(rows)) as (figure, axes):
        for name in _present(rows):
            own = rows[rows["subsystem"] == name]
            label = report.series_label(name, _WORDS)
            axes.barh(
                own.index,
                own["time_us"] / scale,
                0.7,
                color=subsystem_style(name).color,
                label=label,
            )
        if rows["floor_us"].notna().any():
            look = {"color": "black", "markersize": 8, "markeredgewidth": 1.2, "clip_on": False}
            axes.plot(rows["floor_us"] / scale, rows.index, "|", label="floor", **look)
        axes.set_yticks(rows.index, operator_labels(rows))
        axes.set(xlabel=f"time of all calls ({unit})", ylim=(len(rows) - 0.5, -0.5), xlim=0)
        axes.grid(axis="x")
        report.legend(figure)
    return figure


def _draw_bandwidths(axes: Axes, rows: pd.DataFrame, gb_s: float) -> None:
    x = rows["bytes"] / rows["calls"]
    y = rows["bytes"] / rows["time_us"] / 1e3
    _scatter(axes, rows, x, y)
    axes.axhline(gb_s, color="black")
    axes.set(xscale="log", xlabel="traffic of a call", ylabel="bandwidth (GB/s)")
    axes.set_title("Operators without FLOPs")
    axes.set(yscale="log", ylim=(min([gb_s / 10, *y]) / 2, 2 * max([gb_s, *y])))
    axes.set_xlim(min([5e5, *x]) / 3, max([2e6, *x]) * 3)
    axes.xaxis.set_major_locator(LogLocator(base=1000))
    axes.xaxis.set_major_formatter(EngFormatter("B"))
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:,g}")
    axes.set_xticks([], minor=True)


def _draw_products(axes: Axes, rows: pd.DataFrame, peak_tflops: float | None, gb_s: float) -> None:
    if rows.empty or peak_tflops is None:
        report.no_data(axes, "no product has a known peak")
        return
    x = rows["flops"] / rows["bytes"]
    y = rows["flops"] / rows["time_us"] / 1e6
    ridge = 1e3 * peak_tflops / gb_s
    x_limits = min(x.min(), ridge / 10) / 3, max(x.max(), ridge) * 3
    y_limits = min(y.min(), x_limits[0] * gb_s / 1e3) / 2, max(y.max(), peak_tflops) * 2
    axes.set(xscale="log", yscale="log", xlim=x_limits, ylim=y_limits)
    axes.set_title("Matmuls, convolutions and attention")
    axes.set(xlabel="intensity (FLOPs a byte)", ylabel="throughput (TFLOP/s)")
    report.plain_log(axes.xaxis, (1,))
    if y_limits[0] > 1e-3:  # smaller numbers read better as powers
        report.plain_log(axes.yaxis, (1,))
    report.draw_roof(axes, peak_tflops, gb_s, color="black", label="roof")
    axes.plot([ridge, ridge], [y_limits[0], peak_tflops], ":", color="0.5", linewidth=0.6)
    _scatter(axes, rows, x, y)


def _scatter(axes: Axes, rows: pd.DataFrame, x: pd.Series, y: pd.Series) -> None:
    for name in _present(rows):
        own = rows["subsystem"] == name
        color, marker = subsystem_style(name)
        look: dict[str, Any] = {
            "marker": marker,
            "alpha": 0.75,
            "edgecolors": "white",
            "linewidths": 0.3,
        }
        axes.scatter(x[own], y[own], rows["area"][own], color=color, clip_on=False, **look)


def _present(rows: pd.DataFrame) -> list[str]:
    return report.shown_series([x for x in _SERIES if (rows["subsystem"] == x).any()], _WORDS)


def subsystem_style(subsystem: str) -> report.Style:
    """Return the colour and the marker that a `subsystem` has in the figures of a profile."""
    return report.nth_style(_SERIES.index(subsystem))


def operator_labels(operators: pd.DataFrame) -> list[str]:
    """Name each row of `operators` in brief, by the end of its module's name and its operator.

    Rows that would share a name also get the part in which their modules or their shapes differ.
    """
    rows = list(operators.itertuples())
    labels = list(map(_label, rows))
    told_apart = []
    for row, label in zip(rows, labels, strict=True):
        twins = [other for other, name in zip(rows, labels, strict=True) if name == label]
        part = _own_part(_path(row), [_path(twin) for twin in twins])
        in_one_module = [twin for twin in twins if _path(twin) == _path(row)]
        shape = _own_part(_shapes(row), [_shapes(twin) for twin in in_one_module])
        told_apart.append(" ".join(filter(None, [_cut(part), label, _cut(shape)])))
    return told_apart


def _label(row: Any) -> str:
    parts = [part for part in _path(row) if part != "*"]
    module = ".".join(parts[-2:]).removeprefix("layers.")
    if len(module) > _LONGEST_NAME:
        module = parts[-1]
    operator = _OPERATOR_WORDS.get(row.operator, row.operator.lstrip("_"))
    operator = re.sub("_$", " in place", operator)
    if "scaled_dot_product" in operator:
        operator = "SDPA"
    label = f"{_cut(module)}: {_cut(operator)}" if module else _cut(operator)
    return label if row.phase == "forward" else f"{label} ({row.phase})"


def _path(row: Any) -> list[str]:
    return [] if pd.isna(row.module) else row.module.split(".")


def _shapes(row: Any) -> list[str]:
    return [] if pd.isna(row.shapes) else re.findall(r"\[.*?\]", row.shapes)


def _own_part(own: list[str], everyones: list[list[str]]) -> str:
    """Return the part of `own` at the first place where the lists are not all the same."""
    for at, part in enumerate(own):
        if any(other[at : at + 1] != [part] for other in everyones):
            return part
    return ""


def _cut(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"
