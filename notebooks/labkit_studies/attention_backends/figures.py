"""The figures of the attention backends study. Each function returns a figure and its caption."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from labkit import report
from labkit.report import COLUMN_IN, PAGE_IN, RESOLUTION, context_axis, draw_curve, significant

from . import captions, leaders
from .results import MASKED, PHASES, Results
from .words import legend_name, name_of, shown

Captioned = tuple[Figure, str]
_MOST_BATCH_SIZES = 4  # side by side on a page
_PHASE_LINES = {"prefill": "-", "decode": "--"}


def comparison(results: Results, batch_size: int) -> Captioned:
    """Each backend's time at the shortest, a middle and the longest context."""
    names = _shown_by_phase(results, batch_size)
    tried = {x: results.tried(x, batch_size).query("metric == 'latency'") for x in names}
    contexts = sorted({context for rows in tried.values() for context in rows["context"]})
    drawn = sorted({contexts[0], contexts[len(contexts) // 2], contexts[-1]})
    counts = [len(each) for each in names.values()]
    layout = (PAGE_IN, 0.3 + 0.65 * len(names) + 0.17 * sum(counts), len(names), len(drawn))
    options: dict[str, Any] = {"squeeze": False, "sharey": "row", "height_ratios": counts}
    with report.new_figure(*layout, **options) as (figure, grid):
        styles = _styles(results, figure, shown(results, *names))
        for (phase, rows), axes in zip(tried.items(), grid, strict=True):
            alone = results.wide(phase, "attention_latency", batch_size)
            labels = [legend_name(results, name, phase) for name in names[phase]]
            axes[0].set_yticks(range(len(labels)), labels)
            for context, ax in zip(drawn, axes, strict=True):
                ax.set_title(f"{phase.capitalize()}, {context:,} tokens")
                own = rows[(rows["context"] == context) & rows["variant"].isin(names[phase])]
                _draw_times(ax, own, alone, {name: styles[name] for name in names[phase]})
        grid[0, 0].plot([], [], "|", color="0.2", markersize=6, label="attention alone")
        grid[0, 0].plot([], [], "o", color="0.2", label="whole layer")
        report.legend(figure)
    return figure, captions.comparison(results, batch_size)


def _draw_times(
    ax: Axes, rows: pd.DataFrame, alone: pd.DataFrame, styles: dict[str, report.Style]
) -> None:
    """For each backend, a line from attention's time to the layer's, or why there is none."""
    ax.set(xscale="log", xlabel="time (µs)", ylim=(len(styles) - 0.4, -0.6))
    text: dict[str, Any] = {"size": "small", "va": "center"}
    for row in rows.itertuples():
        y = list(styles).index(row.variant)
        if row.status != "ok":
            reason = row.status.replace("_", " ")
            ax.text(0.03, y, reason, color="0.35", transform=ax.get_yaxis_transform(), **text)
            continue
        color, marker = styles[row.variant]
        ends = [alone.get(row.variant, {}).get(row.context, np.nan), row.value]
        ax.plot(ends, [y, y], "|-", color=color, markevery=[0], markersize=6)
        ax.plot(row.value, y, marker=marker, color=color)
        end = (np.nanmax(ends), y)
        ax.annotate(significant(row.value), end, (5, 0), textcoords="offset points", **text)
    low, high = ax.get_xlim()
    ax.set_xlim(low / 1.1, high * max(1.6, (high / low) ** 0.45))  # with room for the numbers
    _label_log_axis(ax.xaxis, sparse=True)
    ax.grid(axis="x")


def scaling(results: Results, batch_size: int) -> Captioned:
    """Time and memory against the context."""
    names = _shown_by_phase(results, batch_size)
    metrics = {  # the axis's label, and the scale to its unit
        "latency": ("layer time (µs)", 1),
        "attention_latency": ("attention time (µs)", 1),
        "peak_memory": ("layer memory (MiB)", 2**-20),
    }
    layout = (PAGE_IN, 0.55 + 1.75 * len(names), len(names), len(metrics))
    with report.new_figure(*layout, squeeze=False) as (figure, grid):
        styles = _styles(results, figure, shown(results, *names))
        labels = {name: legend_name(results, name, *names) for name in styles}
        for phase, axes in zip(names, grid, strict=True):
            tried = results.tried(phase, batch_size)
            for (metric, (label, scale)), ax in zip(metrics.items(), axes, strict=True):
                rows = results.rows(phase, metric, batch_size)
                _draw_curves(ax, rows, styles, labels, scale)
                _mark_out_of_memory(ax, tried, styles)
                ax.set(title=phase.capitalize(), ylabel=label, yscale="log")
                context_axis(ax, tried["context"], most_ticks=4)
                low, high = ax.get_ylim()
                ax.set_ylim(low, high * max(1.3, (high / low) ** 0.08))  # room for the crosses
                _label_log_axis(ax.yaxis)
        if any(len(_out_of_memory(results.tried(x, batch_size), styles)) for x in names):
            grid[-1, -1].plot([], [], "x", color="0.2", label="out of memory")
        report.legend(figure)
    return figure, captions.scaling(results, batch_size)


def _draw_curves(
    ax: Axes,
    rows: pd.DataFrame,
    styles: dict[str, report.Style],
    labels: dict[str, str],
    scale: float = 1,
) -> None:
    """Each marker is smaller than the one before, so that those that coincide all show."""
    for (name, style), size in zip(styles.items(), np.linspace(5, 2.5, len(styles)), strict=True):
        if len(own := rows[rows["variant"] == name]):
            draw_curve(ax, own, "context", style, labels[name], scale, size)


def _mark_out_of_memory(ax: Axes, tried: pd.DataFrame, styles: dict[str, report.Style]) -> None:
    """A cross on the top edge, in the backend's colour."""
    failed = _out_of_memory(tried, styles)
    look: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "clip_on": False}
    for at, (name, own) in enumerate(failed.groupby("variant")):
        ax.plot(own["context"], [0.98 - 0.05 * at] * len(own), "x", c=styles[name].color, **look)


def _out_of_memory(tried: pd.DataFrame, names: Collection[str]) -> pd.DataFrame:
    return tried[(tried["status"] == "out_of_memory") & tried["variant"].isin(names)]


def prefill_against_decode(results: Results, batch_size: int) -> Captioned:
    """The time a token and attention's share, with the fastest backend and with each contestant."""
    phases = results.phases(batch_size)
    contestants = report.shown_series(results.contestants(*phases))
    height = 3.3 + 0.3 * len(contestants)
    fastest = "fastest built-in backend" if results.contestants(*phases) else "fastest backend"
    shares = {}
    with report.new_figure(COLUMN_IN, height, 2, 1, sharex=True) as (figure, (top, bottom)):
        styles = _styles(results, figure, contestants) | {x: _phase_style(x) for x in phases}
        for phase in phases:
            layer = results.wide(phase, "latency", batch_size)
            tokens = layer.index.to_series() if phase == "prefill" else 1
            per_token = layer.div(batch_size * tokens, axis=0)
            curves = {}  # by series: its label, its time for a token, and attention's share
            if len(built_in := results.built_in(per_token)):
                shares[phase] = _share_of_fastest(results, phase, batch_size)
                label = report.series_label(phase, {phase: f"{phase}, {fastest}"})
                curves[phase] = (label, built_in.min(axis=1), shares[phase])
            for name in layer.columns.intersection(contestants):
                share = leaders.attention_share(results, phase, batch_size, name)
                label = f"{phase}, {legend_name(results, name, phase)}"
                curves[name] = (label, per_token[name].dropna(), share)
            for name in report.shown_series(list(curves)):
                label, times, share = curves[name]
                color, marker = styles[name]
                look = {"color": color, "marker": marker, "linestyle": _PHASE_LINES[phase]}
                top.plot(times, label=label, **look)
                bottom.plot(100 * share, **look)
        top.set(yscale="log", ylabel="time per token (µs)")
        _label_log_axis(top.yaxis)
        bottom.set(ylabel="attention's share (%)", ylim=(0, max(100, bottom.get_ylim()[1])))
        for ax in (top, bottom):
            context_axis(ax, results.run.rows("latency", suite=phases)["context"], most_ticks=5)
        top.set_xlabel("")
        figure.align_ylabels()
        report.legend(figure)
    drawn = {phase: shares[phase] for phase in report.shown_series(shares)}
    return figure, captions.prefill_against_decode(results, batch_size, drawn)


def _phase_style(phase: str) -> report.Style:
    """A colour and a marker that no backend has together."""
    if phase in report.current_style().colors:
        return report.style_of(phase)
    return report.nth_style(11 + PHASES.index(phase))


def _share_of_fastest(results: Results, phase: str, batch_size: int) -> pd.Series:
    """By context, attention's share with the built-in backend that makes the layer fastest."""
    layer = results.built_in(results.wide(phase, "latency", batch_size))
    alone = results.wide(phase, "attention_latency", batch_size)
    fastest = layer.idxmin(axis=1)
    return pd.Series({at: alone[name][at] / layer[name][at] for at, name in fastest.items()})


def roofline(results: Results, batch_size: int) -> Captioned:
    """Each backend's rate at its longest context under the roofs, and its share of the roof."""
    points = _longest_points(results, batch_size)
    by_phase = dict(list(points.groupby("phase", sort=False)))
    mosaic: Any = [["roofline", phase] for phase in by_phase]
    counts = [len(own) for own in by_phase.values()]
    with report.new_figure(PAGE_IN, max(3.2, 1.5 + 0.17 * len(points))) as (figure, unused):
        unused.remove()
        panels = figure.subplot_mosaic(mosaic, width_ratios=[2.2, 1], height_ratios=counts)
        styles = _styles(results, figure, list(points["variant"].unique()))
        for phase, own in by_phase.items():
            labels = [legend_name(results, name, phase) for name in own["variant"]]
            _draw_shares(panels[phase], own, styles, labels)
            panels[phase].set_title(phase.capitalize())
        panels[list(by_phase)[-1]].set_xlabel("share of the roof (%)")
        _draw_under_roofs(panels["roofline"], results, points, styles)
        report.legend(figure)
        _label_points(panels["roofline"], points)
    return figure, captions.roofline(results, batch_size)


def _draw_under_roofs(
    ax: Axes, results: Results, points: pd.DataFrame, styles: dict[str, report.Style]
) -> None:
    ridge = 1e3 * results.roof.tflops / results.roof.gb_s
    left = min(points["intensity"].min(), ridge)
    right = max(points["intensity"].max(), ridge)
    ax.set(xscale="log", yscale="log", xlim=(left / 2.5, right * 4))
    ax.set(xlabel="intensity (FLOPs per byte)", ylabel="rate of attention (TFLOP/s)")
    roofs = {"probes": ("measured roof", "-"), "data sheet": ("data sheet's roof", "--")}
    for name, (tflops, gb_s) in results.roofs.items():
        label, line = roofs[name]
        report.draw_roof(ax, tflops, gb_s, label=label, color="0.2", linewidth=0.7, linestyle=line)
    ax.axvline(ridge, color="0.6", linewidth=0.5, linestyle=":", label=f"ridge at {ridge:.3g}")
    for point in points.itertuples():
        color, marker = styles[point.variant]
        ax.plot(point.intensity, point.rate, marker=marker, color=color, linestyle="", zorder=3)
    _label_log_axis(ax.xaxis)
    _label_log_axis(ax.yaxis)


def _label_points(ax: Axes, points: pd.DataFrame) -> None:
    """Points that lie close together get one label, at the lowest of them."""
    column = np.log2(points["intensity"]).round()
    is_near_roof = points["rate"] > points["bound"] / 5
    lowest = points.loc[points.groupby(["phase", "context", column, is_near_roof])["rate"].idxmin()]
    places = [(x.intensity, x.rate, f"{x.phase},\n{x.context:,}") for x in lowest.itertuples()]
    report.place_labels(ax, places)


def _draw_shares(
    ax: Axes, points: pd.DataFrame, styles: dict[str, report.Style], labels: list[str]
) -> None:
    """A line to each backend's share of its roof. Its marker is the key to the roofline."""
    shares = 100 * points["rate"] / points["bound"]
    text: dict[str, Any] = {"textcoords": "offset points", "size": "small", "va": "center"}
    for y, (name, share) in enumerate(zip(points["variant"], shares, strict=True)):
        color, marker = styles[name]
        ax.plot([0, share], [y, y], color=color, marker=marker, markevery=[1])
        ax.annotate(significant(share, 2), (share, y), (5, 0), **text)
    ax.set_yticks(range(len(labels)), labels)
    ax.set(xlim=(0, 1.2 * max(100, shares.max())), ylim=(len(labels) - 0.4, -0.6))


def _longest_points(results: Results, batch_size: int) -> pd.DataFrame:
    points = []
    for phase, names in _shown_by_phase(results, batch_size).items():
        longest = results.rows(phase, "flop_rate", batch_size).groupby("variant")["context"].max()
        for name in filter(longest.__contains__, names):
            point = results.roofline_point(phase, batch_size, name, longest[name])
            place = {"phase": phase, "variant": name, "context": longest[name]}
            points.append(place | point._asdict())
    return pd.DataFrame(points)


def kv_cache(results: Results) -> Captioned:
    """The size of one sequence's KV cache, for each layout of the heads."""
    sizes = results.run.rows("cache_bytes", suite="kv_cache").sort_values("context", kind="stable")
    notes = sizes.groupby("variant", sort=False)["note"].first()
    words = {name: f"{name.replace('_', '-')}: {note}" for name, note in notes.items()}
    with report.new_figure(COLUMN_IN, 2.5) as (figure, ax):
        styles = report.series_styles(figure, words, words=words)
        names = report.shown_series(words, words)
        for name, dashes in zip(names, itertools.cycle((":", "-", "--", "-."))):
            own = sizes[sizes["variant"] == name]
            look = {"color": styles[name].color, "marker": "." if len(own) == 1 else ""}
            label = report.series_label(name, words)
            ax.plot(own["context"], own["value"] / 2**20, label=label, linestyle=dashes, **look)
        ax.set(yscale="log", ylabel="KV cache (MiB)")
        context_axis(ax, sizes["context"], most_ticks=5)
        _label_log_axis(ax.yaxis)
        report.legend(figure)
    return figure, captions.kv_cache(results, sizes)


def whole_model(results: Results) -> Captioned:
    """Each variant's time per output token, and below it the speed over the fair peers."""
    batch_sizes = results.model_batch_sizes[:_MOST_BATCH_SIZES]
    names = shown(results, "whole_model")
    is_narrow = len(batch_sizes) == 1
    width, legend_height = (COLUMN_IN, 0.15) if is_narrow else (PAGE_IN, 0.05)
    layout = (width, 3.4 + legend_height * len(names), 2, len(batch_sizes))
    with report.new_figure(*layout, squeeze=False, sharex="col") as (figure, grid):
        styles = _styles(results, figure, names)
        labels = {name: legend_name(results, name, "whole_model") for name in names}
        for batch_size, (top, bottom) in zip(batch_sizes, grid.T, strict=True):
            times = results.rows("whole_model", "tpot", batch_size)
            _draw_curves(top, _side_by_side(times, times, names), styles, labels, scale=1e-3)
            top.set(title=f"Batch {batch_size}", yscale="log")
            _label_log_axis(top.yaxis)
            for metric in ("speedup", "speedup_masked"):
                ratios = results.rows("whole_model", metric, batch_size)
                _draw_curves(bottom, _side_by_side(ratios, times, names), styles, labels)
            bottom.axhspan(1 / RESOLUTION, RESOLUTION, color="0.92", linewidth=0, zorder=0)
            bottom.axhline(1, color="0.2", linewidth=0.6)
            low, high = bottom.get_ylim()
            bottom.set_ylim(min(low, 0.97), max(high, 1.03))
            for ax in (top, bottom):
                context_axis(ax, times["context"], most_ticks=5 if len(batch_sizes) < 3 else 3)
            top.set_xlabel("")
        grid[0, 0].set_ylabel("time per token (ms)")
        grid[1, 0].set_ylabel(f"speed over\n{name_of(results, 'sdpa_best')} (×)")
        figure.align_ylabels()
        report.legend(figure)
    return figure, captions.whole_model(results, batch_sizes)


def _side_by_side(rows: pd.DataFrame, times: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """If `times` have one context, spread the variants around it, so that none hides another."""
    if times["context"].nunique() != 1 or len(names) < 2:
        return rows
    shifts = dict(zip(names, np.geomspace(1 / 1.2, 1.2, len(names)), strict=True))
    return rows.assign(context=rows["context"] * rows["variant"].map(shifts))


def _shown_by_phase(results: Results, batch_size: int) -> dict[str, list[str]]:
    names = {phase: shown(results, phase) for phase in results.phases(batch_size)}
    return {phase: own for phase, own in names.items() if own}


def _styles(results: Results, figure: Figure, names: list[str]) -> dict[str, report.Style]:
    """A contestant looks the same in every figure, since it picks after the same variants."""
    contestants = results.contestants(*PHASES, "whole_model")
    report.series_styles(figure, [*results.all_backends, "labkit_masked"])
    picked = dict(report.series_styles(figure, sorted(map(results.stem_of, contestants))))
    styles = {}
    for name in names:
        stem = results.stem_of(name)
        if name in picked:
            styles[name] = picked[name]
        elif stem == name or name in report.current_style().colors:
            styles[name] = report.style_of(name)
        else:
            color, marker = picked[stem]
            styles[name] = report.Style(color, "<" if name.endswith(MASKED) else marker)
    return styles


def _label_log_axis(axis: Axis, sparse: bool = False) -> None:
    """`sparse` suits an axis along which long labels stand side by side."""
    low, high = axis.get_view_interval()
    report.plain_log(axis, report.log_steps(low, high * (3 if sparse else 1)))
