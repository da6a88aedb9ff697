"""The figures of the `profile` study. Each function returns a figure and its caption."""

from __future__ import annotations

import pandas as pd
from matplotlib.figure import Figure

from labkit import cost, report
from labkit.report import COLUMN_IN, new_figure

from .results import ACTIONS, WORDS, Results, Stored
from .stored import SUBSYSTEMS

_IDLE = "idle"
_MOST_BARS = 12
_LEAST_SHARE = 0.002  # of the time, for a point on a roofline


def shares(results: Results) -> tuple[Figure, str]:
    """Each workload's time without the profiler, divided among the subsystems."""
    totals = results.totals
    times = {name: results.run.values("time", "workload", variant=name) for name in SUBSYSTEMS}
    parts = pd.DataFrame(times).loc[totals.index]
    working = totals["busy"] + totals["copying"]
    parts = parts.div(parts.sum(axis=1), axis=0).mul(working, axis=0)  # since kernels may overlap
    whole = totals["latency"].fillna(totals["busy"] + totals["idle"])
    parts[_IDLE] = (whole - working).clip(lower=0)
    percent = 100 * parts.div(parts.sum(axis=1), axis=0)
    with new_figure(COLUMN_IN, 0.95 + 0.2 * len(percent)) as (figure, axes):
        left = pd.Series(0.0, percent.index)
        labels = [report.series_label(name, WORDS) for name in percent.index]
        for name in report.shown_series(name for name in percent if percent[name].any()):
            color = "0.88" if name == _IDLE else cost.subsystem_style(name).color
            look = {"color": color, "edgecolor": "white", "linewidth": 0.4}
            label = report.series_label(name, {"cache": "rotary and cache"})
            axes.barh(labels, percent[name], 0.7, left, label=label, **look)
            left = left + percent[name]
        axes.set(xlabel="share of the time (%)", xlim=(0, 100), ylim=(len(labels) - 0.5, -0.5))
        report.legend(figure)
    linear = report.span_of(percent["linear"], unit="%")
    caption = (
        f"Linear layers take {linear} of the time. Idle time is what the kernels leave of the "
        f"whole, which is timed without the profiler unless it is a trace's. {results.setting}."
    )
    return figure, caption


def operators(results: Results, stored: Stored) -> tuple[Figure, str]:
    rows = stored.operators
    has_floors = rows["floor_us"].notna().any()
    order = "furthest above their floors" if has_floors else "that take longest"
    floors = f" The floors are those of {stored.hardware}." if has_floors else ""
    share = rows["time_us"].head(_MOST_BARS).sum() / rows["time_us"].sum()
    caption = (
        f"The operators {order} take {share:.0%} of all operators' time. The workload is "
        f"{stored.description}. A label gives the module and the operator, and a bar sums the "
        f"layers.{floors} "
        f"{results.setting}, in one profiled run."
    )
    return cost.operator_times(rows, _MOST_BARS), caption


def roofline(results: Results, stored: Stored) -> tuple[Figure, str]:
    assert stored.gb_s is not None
    rows = stored.operators
    without_flops = rows["time_us"][rows["flops"] == 0].sum() / rows["time_us"].sum()
    caption = (
        f"Operators without FLOPs (left) take {without_flops:.0%} of the operators' time. "
        f"The workload is {stored.description}. Each point is one operator of one module, and its "
        f"area follows its time. Those under {_LEAST_SHARE:.1%} of the time are left out. "
        f"The roof is that of {stored.hardware}. L2 can lift a point above it. "
        f"{results.setting}, in one profiled run."
    )
    shown = rows[rows["time_us"] >= _LEAST_SHARE * rows["time_us"].sum()]
    return cost.operator_roofline(shown, stored.peak_tflops, stored.gb_s), caption


def fixes(results: Results) -> tuple[Figure, str]:
    """The saving that each first finding predicted, beside the one that was measured."""
    rows = results.fixes
    y = range(len(rows))
    predicted = 100 * rows["predicted"] / rows["before"]
    measured, low, high = (100 * (1 - 1 / rows[name]) for name in ("speedup", "low", "high"))
    with new_figure(COLUMN_IN, 0.9 + 0.3 * len(rows)) as (figure, axes):
        if report.shown_series(["measured"]):
            color = report.nth_style(0).color
            axes.barh(y, measured, 0.6, color=color, label=report.series_label("measured"))
            axes.hlines(y, low, high, color="black", linewidth=0.7)
        if report.shown_series(["predicted"]):
            look = {"markerfacecolor": "white", "color": "black", "markeredgewidth": 0.7}
            axes.plot(predicted, y, "D", label=report.series_label("predicted"), **look)
        labels = [f"{WORDS[name]}:\n{ACTIONS[kind]}" for name, kind in rows["kind"].items()]
        axes.set_yticks(y, labels)
        axes.set(xlabel="time saved (%)", ylim=(len(rows) - 0.5, -0.5))
        axes.grid(axis="x")
        report.legend(figure)
    ratios = report.span_of(rows["measured"] / rows["predicted"])
    caption = (
        f"Applying each workload's first finding saves {ratios} times what it predicted. The work "
        f"is timed warm by the wall clock, and lines are 95% intervals. {results.setting}."
    )
    return figure, caption
