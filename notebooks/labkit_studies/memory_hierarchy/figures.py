"""The study's figures. Each function returns a figure and its caption."""

from __future__ import annotations

from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from labkit import report
from labkit.report import (
    COLUMN_IN,
    grouped,
    ordered_styles,
    paragraph,
    series_label,
    shown_series,
    significant,
    span_of,
)

from . import findings
from .results import PRECISIONS, Results, bytes_text, middle_of, read_by_every_sm

_CURVES = {"chase": "dependent loads", "read_by_all": "read whole by every SM", "read": "read"}
_RATED: dict[str, Any] = {"linewidth": 0.6, "linestyle": "--"}
_DASH = 4  # the length of a dash, and of the gap after it, in line widths
_DODGE = 0.08  # in doublings of size, between the markers of two precisions
_INTERVALS = "Markers are medians, with 95% intervals."


def hierarchy(results: Results) -> tuple[Figure, str]:
    """Latency and bandwidth against the working set, with the levels found and the rated sizes."""
    whole = read_by_every_sm(results.bandwidth)
    latency = _shown_curves({"chase": results.latency})
    bandwidth = _shown_curves(
        {"read": results.bandwidth[~whole], "read_by_all": results.bandwidth[whole]}
    )
    with report.new_figure(COLUMN_IN, 4.1, 2, 1, sharex=True) as (figure, (top, bottom)):
        _draw_curves(top, latency, "load latency (ns)")
        _draw_curves(bottom, bandwidth, "read bandwidth (GB/s)")
        sizes = pd.concat([results.latency, results.bandwidth])["working_set"].astype(float)
        _size_axis(top, bottom, sizes, results.caches)
        labels = _draw_levels(top, results) if latency else []
        rated = results.rated("bandwidth")
        if pd.notna(rated) and bandwidth:
            bottom.axhline(rated, color="0.3", label="data-sheet bandwidth", **_RATED)
        report.legend(figure)
        report.place_labels(top, labels)

    reads = pd.concat([results.bandwidth.head(0), *bandwidth.values()])
    caption = paragraph(
        findings.latencies(results) if latency else findings.bandwidth_span(results, reads),
        "Top: the time of one dependent load, with a line through each plateau." if latency else "",
        "Bottom: the rate at which the set is read." if bandwidth else "",
        "Each SM reads its own part, or the whole of a set that is too small to share out."
        if "read_by_all" in bandwidth
        else "",
        _INTERVALS,
        "Caches are warm.",
    )
    return figure, caption


def _shown_curves(curves: dict[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    return {name: curves[name] for name in shown_series(curves, _CURVES) if len(curves[name])}


def _draw_curves(ax: Axes, curves: dict[str, pd.DataFrame], ylabel: str) -> None:
    ax.set_ylabel(ylabel)
    if not curves:
        report.no_data(ax, "not measured, or left out by the style")
        return
    styles = ordered_styles(_CURVES, _CURVES)
    for name, rows in curves.items():
        color, marker = styles[name]
        sizes = rows["working_set"].astype(float)
        label = series_label(name, _CURVES)
        ax.plot(sizes, rows["value"], marker, color=color, markersize=2.5, label=label)
        ax.vlines(sizes, rows["low"], rows["high"], color=color, linewidth=0.5)
    ax.set_yscale("log")
    low, high = ax.get_ylim()
    ax.set_ylim(low / 1.1, max(1.25 * high, 3 * low))  # with room for the levels' labels
    report.plain_log(ax.yaxis, (1, 2, 5))


def _size_axis(top: Axes, bottom: Axes, sizes: pd.Series, caches: dict[str, float]) -> None:
    """Set up the x axis that the panels share, with a line at each cache's rated size."""
    bottom.set_xscale("log", base=2)
    bottom.set(xlabel="working set", xlim=(sizes.min() / 1.6, sizes.max() * 1.6))
    powers = range(12, 35, 2) if sizes.max() <= 2**22 else range(14, 35, 4)
    ticks = [2**power for power in powers if sizes.min() <= 2**power <= sizes.max()]
    bottom.set_xticks(ticks, [bytes_text(size) for size in ticks])
    for name, size in caches.items():
        if sizes.min() < size < sizes.max():
            for ax in (top, bottom):
                ax.axvline(
                    size, color="0.5", linewidth=0.6, linestyle=":", label="rated cache size"
                )
            top.text(size, 1, name, transform=top.get_xaxis_transform(), ha="center", va="bottom")


def _draw_levels(ax: Axes, results: Results) -> list[tuple[float, float, str]]:
    """Draw a line through each plateau, and return the labels to place."""
    labels = []
    for name, level in results.levels.items():
        span = [level.first, level.last]
        ax.plot(span, [level.latency] * 2, color="black", linewidth=0.6, label="level found")
        labels.append((middle_of(level), level.latency, f"{name}\n{significant(level.latency)} ns"))
    return labels


def matmul(results: Results) -> tuple[Figure, str]:
    """The rate in a burst against the size, under the data sheet's peaks."""
    rates = results.run.rows("matmul_rate")
    names = shown_series(rates["variant"].unique(), PRECISIONS)
    if not names:
        raise ValueError("the style drops every precision that this run has timed")
    rates = rates[rates["variant"].isin(names)]
    peaks = pd.Series({name: results.rated(f"peak_{name}") for name in names}).dropna()
    with report.new_figure(COLUMN_IN, 2.7) as (figure, ax):
        styles = ordered_styles(PRECISIONS, PRECISIONS)
        for index, name in enumerate(names):
            rows = rates[rates["variant"] == name]
            x = rows["size"].astype(float) * 2 ** (_DODGE * (index - (len(names) - 1) / 2))
            color, marker = styles[name]
            label = series_label(name, PRECISIONS)
            ax.plot(x, rows["value"], marker, color=color, markersize=3.5, label=label)
            ax.vlines(x, rows["low"], rows["high"], color=color, linewidth=0.6)
        _draw_peaks(ax, peaks, styles)
        ax.set_xscale("log", base=2)
        ax.set(yscale="log", xlabel="matrix size", ylabel="throughput in a burst (TFLOP/s)")
        ticks = sorted(rates["size"].unique())
        ax.set_xticks(ticks, [str(size) for size in ticks])
        low, high = ax.get_ylim()
        ax.set_ylim(min(low, high / 4), high)
        report.plain_log(ax.yaxis, (1, 2, 5) if high / low < 1000 else (1,))
        report.legend(figure)

    caption = paragraph(
        _largest_rates(rates, peaks, results.device),
        "The matrices are square and unit normal, and each is timed in a short burst.",
        "A long matmul starts after a rest and with a cold L2, and a short one is warm."
        if (rates["cache"] == "cold").any()
        else "Caches are warm.",
        _INTERVALS,
        "They are moved sideways so as not to overlap." if len(names) > 1 else "",
    )
    return figure, caption


def _draw_peaks(ax: Axes, peaks: pd.Series, styles: dict[str, report.Style]) -> None:
    """Precisions that share a peak take turns along its line, so that none hides another."""
    for peak, sharing in peaks.groupby(peaks):
        period = 2 * _DASH * len(sharing)
        for turn, name in enumerate(sharing.index):
            dashes = (2 * _DASH * turn, (1.4 * _DASH, period - 1.4 * _DASH))
            ax.axhline(peak, color=styles[name].color, linewidth=0.7, linestyle=dashes)
    if len(peaks):
        ax.plot([], [], color="0.3", label="data-sheet peak", **_RATED)


def _largest_rates(rates: pd.DataFrame, peaks: pd.Series, device: str) -> str:
    size = rates["size"].max()
    largest = rates[rates["size"] == size].set_index("variant")["value"]
    ends = dict.fromkeys([largest.idxmin(), largest.idxmax()])
    each = [f"{grouped(largest[x])} TFLOP/s in {series_label(x, PRECISIONS)}" for x in ends]
    span = f"from {each[0]} to {each[1]}" if len(each) > 1 else each[0]
    text = f"At size {size:,}, a matmul on {device} reaches {span}."
    if len(shares := (100 * largest / peaks).dropna()):
        percent = span_of(shares.round().astype(int), unit="%")
        text += f" Each precision's rate there is {percent} of its dense peak in the data sheet."
    return text
