"""The study's figures. Each function yields a name, a figure and its caption, if it has rows."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from labkit.report import (
    COLUMN_IN,
    PAGE_IN,
    Style,
    current_style,
    draw_points,
    legend,
    log_steps,
    new_figure,
    paragraph,
    plain_log,
    series_label,
    series_styles,
    shown_series,
    significant,
    span_of,
)
from labkit.results import Run

from . import claims
from .reading import (
    MIB,
    contestants_in,
    efficiencies,
    grid_rows,
    kernels_in,
    of_kernel,
    of_variant,
    over_fastest_rival,
    page_size,
    parameters,
)
from .shapes import GRID, LAYOUT, SHAPE
from .variants import CONTROLS, HEURISTICS, PEERS, SDPA_PEERS, with_case
from .words import (
    INTERVALS,
    WORDS,
    counted,
    errors_note,
    label,
    layout_label,
    layouts_phrase,
    method,
    setting,
    tuning_note,
)

Figures = Iterator[tuple[str, Figure, str]]
_HOLLOW: dict[str, Any] = {"markerfacecolor": "none"}
_RULE: dict[str, Any] = {"color": "0.4", "linewidth": 0.6, "zorder": 1}  # a line to compare with
_MOST_SHAPES = 40  # that fit on a page
_LAYOUT_KEY = "A head layout is query heads/KV heads×head dimension."


def peers(run: Run) -> Figures:
    """A line for each shape: the latencies on the left, and the speed-ups on the right."""
    latencies = run.rows("latency", suite="peers")
    if latencies.empty:
        return
    shapes = latencies[list(SHAPE)].drop_duplicates().head(_MOST_SHAPES)
    ticks = [f"{layout_label(x)}, {x.context:,} × {x.batch_size}" for x in shapes.itertuples()]
    shapes["place"] = range(len(shapes))
    spaced = run.rows("speedup_spaced", suite="peers", variant="labkit")
    speedups = pd.concat(
        [run.rows("speedup", suite="peers"), spaced.assign(variant="labkit_spaced")]
    )
    kernels = kernels_in(latencies)
    timed = _shown(latencies, [*kernels, *PEERS])
    raced = _shown(speedups, [*kernels, "labkit_lengths", "labkit_roomy", "labkit_spaced"])
    if not timed:
        return

    height = 1.2 + 0.19 * max(len(shapes), 3)
    with new_figure(PAGE_IN, height, 1, 2, sharey=True) as (figure, (left, right)):
        styles = _styles(figure, run, [*timed, *raced])
        for ax, rows, names in ((left, latencies, timed), (right, speedups, raced)):
            for name, shift in zip(names, _side_by_side(len(names), 0.5), strict=True):
                own = of_variant(rows, name).merge(shapes)
                look = {"label": label(name), **({} if name in kernels else _HOLLOW)}
                _marks(ax, own["place"] + shift, own, styles[name], horizontal=True, **look)
            ax.set_yticks(np.arange(len(shapes)) + 0.5, minor=True)
            ax.tick_params(axis="y", which="both", length=0)
            ax.grid(axis="y", which="minor")
            ax.grid(axis="x")
        left.set_yticks(range(len(ticks)), ticks)
        left.set(xscale="log", xlabel="latency (µs)", ylim=(len(ticks) - 0.5, -0.5))
        _label_log_x(left)
        right.axvline(1, **_RULE)
        right.set_xlabel("speed-up over the best peer")
        if raced and right.get_xlim()[1] > 4 * min(1, speedups["value"].min()):
            right.set_xscale("log")
            _label_log_x(right)
        legend(figure)
    caption = paragraph(
        *(claims.on_own_shapes(run, name) for name in kernels),
        "Each line is a shape: query heads/KV heads×head dimension, then context × batch size.",
        _harder_calls_key(run, raced),
        method(run),
        INTERVALS,
        tuning_note(latencies),
        errors_note(run, "peers"),
    )
    yield "peers", figure, caption


def _harder_calls_key(run: Run, shown: Sequence[str]) -> str:
    meanings = {
        "labkit_lengths": "reads lengths and row indices",
        "labkit_roomy": f"reads them in rows with room for {parameters(run).capacity:,} tokens",
        "labkit_spaced": "follows a tiny kernel, as the peer then does",
    }
    cases = [meaning for name, meaning in meanings.items() if name in shown]
    if not cases:
        return ""
    return f"Hollow markers on the right are for a call that {', or '.join(cases)}."


def splits(run: Run) -> Figures:
    """A figure for each query length, with a panel for each context and batch size."""
    latencies = run.rows("latency", suite="splits")
    if latencies.empty:
        return
    for query_len, rows in latencies.groupby("query_len"):
        contexts, batches = _spread(rows["context"]), _spread(rows["batch_size"])
        width = PAGE_IN if len(contexts) > 2 else COLUMN_IN
        size = (width, 1 + 1.15 * len(batches), len(batches), len(contexts))
        with new_figure(*size, sharex=True, squeeze=False) as (figure, axes):
            for (i, j), ax in np.ndenumerate(axes):
                point = {"context": contexts[j], "batch_size": batches[i], "query_len": query_len}
                _splits_panel(ax, run, point)
                ax.set_title(f"{contexts[j]:,} × {batches[i]}")
                ax.set_xlabel("splits of a row" if i == len(batches) - 1 else "")
                ax.set_ylabel("latency (µs)" if j == 0 else "")
            legend(figure)
        if any(ax.has_data() for ax in axes.flat):
            yield f"splits_q{query_len}", figure, _splits_caption(run, rows)


def _splits_caption(run: Run, rows: pd.DataFrame) -> str:
    query_len = int(rows["query_len"].iloc[0])
    best = run.rows("splits", suite="splits", variant="best", query_len=query_len)
    tokens = f"With {counted(query_len, 'query token')}"
    if best.empty:
        finding = f"{tokens}, no number of splits could be timed."
    else:
        best = best.assign(value=best["value"].astype(int))
        ends = best[best["batch_size"].isin(best["batch_size"].agg(["min", "max"]))]
        counts = [f"{span_of(x)} at batch size {n}" for n, x in ends.groupby("batch_size")["value"]]
        finding = f"{tokens}, the best number of splits is {' and '.join(counts)}."
    has_contestants = bool(contestants_in(rows))
    return paragraph(
        finding,
        "Each panel is a context × batch size. Curves are labkit's kernel with each count forced,",
        "from six short samples, and hollow markers are the count that each rule chooses.",
        "A level line is a contestant, which chooses for itself." if has_contestants else "",
        setting(run),
        INTERVALS,
        tuning_note(rows),
        errors_note(run, "splits"),
    )


def _splits_panel(ax: Axes, run: Run, point: dict[str, Any]) -> None:
    """The sweep over split counts as two lines, and each heuristic's choice as a marker."""
    line: dict[str, Any] = {"markersize": 2.5, "linestyle": "-", "linewidth": 0.5}
    sweep = run.rows("sweep_latency", suite="splits", **point)
    greys = {"unpacked": "0.6", "packed": "black"}
    for packing in shown_series(greys, WORDS):
        if len(rows := sweep[sweep["variant"].str.startswith(packing)]):
            x = rows["variant"].str.removeprefix(f"{packing}_").astype(int)
            color = current_style().colors.get(packing, greys[packing])
            _marks(ax, x, rows, Style(color, "."), label=label(packing), **line)

    latencies = run.rows("latency", suite="splits", **point)
    chosen = run.rows("splits", suite="splits", **point)
    styles = _styles(ax.figure, run, HEURISTICS)
    sizes = {"fa2_heuristic": 7, "fa3_heuristic": 5.5, "labkit": 4}
    for name in _shown(latencies.merge(chosen["variant"]), sizes):
        look = {"label": label(name), "markersize": sizes[name], **_HOLLOW}
        x = of_variant(chosen, name)["value"]
        _marks(ax, x, of_variant(latencies, name), styles[name], **look)
    counts = parameters(run).split_counts
    for name in _shown(latencies, contestants_in(latencies)):
        both_ends = pd.concat([of_variant(latencies, name)] * 2)
        look = {"label": label(name), "linestyle": "-", "linewidth": 0.7, "markersize": 3}
        _marks(ax, [1, max(2, *counts)], both_ends, styles[name], **look)
    if not ax.has_data():
        ax.set_yticks([])
        return

    ax.set_xscale("log", base=2)
    ax.set_xticks([n for n in (1, 4, 16, 64) if n <= max(4, *counts)])
    ax.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:g}"))
    ax.set_yscale("log")
    low, high = ax.get_ylim()
    ax.set_ylim(low, max(high, 2.2 * low))  # so that noise does not fill a flat panel
    plain_log(ax.yaxis, log_steps(low, high))
    ax.yaxis.set_minor_locator(NullLocator())


def heuristics(run: Run) -> Figures:
    """A strip for each rule and contestant, with its efficiency at every point, and their mean."""
    groups = [group for group in efficiencies(run) if shown_series(group.variants(), WORDS)]
    if not groups:
        return
    shown = [shown_series(group.variants(), WORDS) for group in groups]
    strips = [len(names) for names in shown]
    height = 0.5 + 0.25 * len(groups) + 0.2 * sum(strips)
    layout: dict[str, Any] = {"sharex": True, "squeeze": False, "height_ratios": strips}
    with new_figure(COLUMN_IN, height, len(groups), **layout) as (figure, axes):
        styles = _styles(figure, run, HEURISTICS)
        for ax, group, names in zip(axes.flat, groups, shown, strict=True):
            for place, name in enumerate(names):
                rows = of_variant(group.rows, name).sort_values([*GRID, *LAYOUT])
                y = place + _side_by_side(len(rows), 0.6)
                look = {"horizontal": True, "scale": 100, "markersize": 2.5, **_HOLLOW}
                _marks(ax, y, rows, styles[name], **look)
                ax.vlines(group.percents(name).mean(), place - 0.42, place + 0.42, color="black")
            ax.set_yticks(range(len(names)), map(label, names))
            ax.set_ylim(len(names) - 0.5, -0.5)
            ax.axvline(100, **_RULE)
            ax.grid(axis="x")
            subject = layouts_phrase(group.rows).removeprefix("the head layout ")
            ax.set_title(f"{subject}, {'tuned on' if group.tuned else 'not tuned on'}")
        axes[-1, 0].set_xlabel("speed (% of the best count's)")
        axes[-1, 0].set_xlim(left=0)
    caption = paragraph(
        *(claims.efficiency(groups[0], name) for name in kernels_in(groups[0].rows)),
        "Each marker is a ratio of medians at one context, batch size and query length, with its",
        "95% interval. Every rule drives labkit's kernel. A black bar is the mean, in which a rule",
        "counts as 100% at most.",
        _LAYOUT_KEY,
        method(run),
        errors_note(run, ["splits", "held_out"]),
    )
    yield "heuristics", figure, caption


def speedup(run: Run) -> Figures:
    """Heat maps over context and batch: a row for each kernel, a column for each query length."""
    speedups = over_fastest_rival(run)
    kernels = shown_series(kernels_in(speedups), WORDS)
    if not kernels:
        return
    lengths = _spread(speedups["query_len"])
    contexts, batches = _spread(speedups["context"], 8), _spread(speedups["batch_size"], 5)
    width = PAGE_IN if len(lengths) * len(batches) > 5 else COLUMN_IN
    height = 0.6 + len(kernels) * (0.15 + 0.22 * max(4, len(contexts)))
    ratios = speedups.loc[speedups["variant"].isin(kernels), "value"]
    limit = 2 ** max(1, math.ceil(np.log2(ratios).abs().max()))  # of the colours
    whose = [""] if kernels == ["labkit"] else [f"{label(name)}\n" for name in kernels]
    size = (width, height, len(kernels), len(lengths))
    with new_figure(*size, sharex=True, sharey=True, squeeze=False) as (figure, axes):
        for (i, j), ax in np.ndenumerate(axes):
            rows = of_variant(speedups, kernels[i])
            _heat_map(ax, rows[rows["query_len"] == lengths[j]], contexts, batches, limit)
            ax.set_title(counted(lengths[j], "query token") if i == 0 else "")
            ax.set_xlabel("batch size" if i == len(kernels) - 1 else "")
            ax.set_ylabel(whose[i] + "context" if j == 0 else "")
        shades = axes[0, 0].collections[0]
        bar = figure.colorbar(shades, ax=axes, label="speed-up", aspect=12 * len(kernels))
        bar.set_ticks([1 / limit, 1, limit], labels=[f"1/{limit}", "1", str(limit)])
        bar.minorticks_off()
    caption = paragraph(
        *(paragraph(claims.on_grid(run, x), claims.with_several_tokens(run, x)) for x in kernels),
        "Each cell is a ratio of medians, over the fastest rival at that point, masked or not.",
        "Blue is faster than that rival.",
        setting(run),
        tuning_note(speedups),
        errors_note(run, "grid"),
    )
    yield "speedup", figure, caption


def _heat_map(
    ax: Axes, rows: pd.DataFrame, contexts: list[int], batches: list[int], limit: float
) -> None:
    table = rows.pivot(index="context", columns="batch_size", values="value")
    table = table.reindex(index=contexts, columns=batches).astype(float)
    sns.heatmap(
        table.rename(index="{:,}".format, columns=str),
        cmap="RdBu",
        norm=LogNorm(1 / limit, limit),
        vmin=1 / limit,  # without these, seaborn looks for limits in a table that may be empty
        vmax=limit,
        annot=table.map(lambda x: f"{x:.2f}" if 0.01 <= x < 10 else significant(x, 1)),
        fmt="",
        annot_kws={"size": "small"},
        xticklabels=True,
        yticklabels=True,
        cbar=False,
        ax=ax,
    )
    ax.tick_params(rotation=0, length=0)


def bandwidth(run: Run) -> Figures:
    """Bandwidth against the bytes of a call, with the fewest and the most query tokens."""
    rows = grid_rows(run, "bandwidth")
    kernels = kernels_in(rows)
    if rows.empty:
        return
    lengths, peak = _spread(rows["query_len"], 2), parameters(run).peak_gb_s
    shows_cost_of_mask = rows["variant"].isin(SDPA_PEERS) & (rows["query_len"] > 1)
    rows = rows[rows["query_len"].isin(lengths) & ~shows_cost_of_mask]
    names = _shown(rows, [*kernels, *PEERS, *CONTROLS])
    if not names:
        return
    size = (COLUMN_IN, 0.9 + 1.25 * len(lengths), len(lengths))
    with new_figure(*size, sharex=True, sharey=True, squeeze=False) as (figure, axes):
        styles = _styles(figure, run, names)
        for ax, length in zip(axes.flat, lengths, strict=True):
            for name in names:
                own = of_variant(rows[rows["query_len"] == length], name)
                look = {"markersize": 3, "zorder": 3} if name in kernels else _HOLLOW
                _marks(ax, own["bytes"] / MIB, own, styles[name], label=label(name), **look)
            if peak:
                ax.axhline(peak, label="data sheet", **_RULE)
            ax.set(title=counted(length, "query token"), xscale="log", ylabel="bandwidth (GB/s)")
            ax.grid(axis="y")
        ax.set_xlabel("cache read by a call (MiB)")
        ax.set_ylim(0, 1.05 * max(ax.get_ylim()[1], peak or 0))
        _label_log_x(ax)
        legend(figure)
    caption = paragraph(
        *(claims.bandwidth(run, name) for name in kernels),
        "Bandwidth is the least traffic of a call over its time, at each context and batch size.",
        "With several query tokens, SDPA is spared its causal mask." if lengths[-1] > 1 else "",
        setting(run),
        INTERVALS,
        tuning_note(rows),
        errors_note(run, "grid"),
    )
    yield "bandwidth", figure, caption


def ragged(run: Run) -> Figures:
    """The bandwidth of one long row among short ones, beside an even batch's."""
    rows = run.rows("bandwidth", suite="ragged")
    contestants = contestants_in(rows)
    words = WORDS | {with_case(x, "even"): f"{label(x)}, even batch" for x in contestants}
    order = ["even", *HEURISTICS]
    for name in shown_series(contestants):
        order += [with_case(name, "even"), name]
    names = [name for name in shown_series(order, words) if name in set(rows["variant"])]
    if not names:
        return
    with new_figure(COLUMN_IN, 2 + 0.08 * len(names)) as (figure, ax):
        _styles(figure, run, [])
        draw_points(ax, rows, ["context"], names, words=words)
        ax.set_ylim(0, 1.05 * ax.get_ylim()[1])
        ax.set(xlabel="tokens in the long row", ylabel="bandwidth (GB/s)")
        legend(figure)
    caption = paragraph(
        *(claims.ragged(run, name) for name in kernels_in(rows)),
        "The even batch has the same bytes, and there is one query token. The rules give labkit's",
        "kernel one count for all rows.",
        setting(run),
        INTERVALS,
        tuning_note(rows),
        errors_note(run, "ragged"),
    )
    yield "ragged", figure, caption


def paged(run: Run) -> Figures:
    """The time with pages over the time without, in a panel for each kernel."""
    costs = run.rows("paging_cost", suite="paged")
    kernels = shown_series(kernels_in(costs), WORDS)
    if not kernels:
        return
    costs["page"] = costs["variant"].map(page_size)
    costs["tokens"] = costs["context"] * costs["batch_size"]
    sizes = {f"pages_{size}": size for size in _spread(costs["page"])}
    words = {name: f"pages of {size}" for name, size in sizes.items()}
    names, lengths = shown_series(sizes, words), _spread(costs["query_len"], 6)
    if not names:
        return

    size = (COLUMN_IN, 0.8 + 1.4 * len(kernels), len(kernels))
    with new_figure(*size, sharex=True, squeeze=False) as (figure, axes):
        styles = series_styles(figure, names, words=words)
        for ax, kernel in zip(axes.flat, kernels, strict=True):
            own = of_kernel(costs, kernel).sort_values("tokens", kind="stable")
            for name in names:
                for place, length in enumerate(lengths):
                    rows = own[(own["page"] == sizes[name]) & (own["query_len"] == length)]
                    look = {"label": series_label(name, words), "markersize": 2.5, **_HOLLOW}
                    _marks(ax, place + _side_by_side(len(rows), 0.7), rows, styles[name], **look)
            ax.axhline(1, **_RULE)
            ax.set_title(label(kernel) if kernels != ["labkit"] else "")
            ax.set_ylabel("time, paged / contiguous")
            ax.grid(axis="y")
        ax.set_xticks(range(len(lengths)), map(str, lengths))
        ax.set(xlabel="query tokens", xlim=(-0.5, len(lengths) - 0.5))
        legend(figure)
    caption = paragraph(
        *(claims.paging(run, name) for name in kernels),
        "Each marker is a ratio of medians at one context and batch size, with its 95% interval.",
        "Within a group, the cache grows from left to right.",
        setting(run),
        tuning_note(costs),
        errors_note(run, "paged"),
    )
    yield "paged", figure, caption


def _shown(rows: pd.DataFrame, names: Iterable[str]) -> list[str]:
    """Those of `names` that have rows, and that the style does not drop."""
    return shown_series([name for name in names if name in set(rows["variant"])], WORDS)


def _styles(figure: object, run: Run, names: Iterable[str]) -> dict[str, Style]:
    """The figure's styles. Contestants choose after the same series, so as to look alike in all."""
    if contestants := contestants_in(run.results):
        series_styles(figure, [*HEURISTICS, *SDPA_PEERS], words=WORDS)
        series_styles(figure, contestants)
    return series_styles(figure, names, words=WORDS)


def _marks(
    ax: Axes,
    at: Any,
    rows: pd.DataFrame,
    style: Style,
    scale: float = 1,
    horizontal: bool = False,
    **look: Any,
) -> None:
    """The rows' values with their intervals. `at` is their x, or if `horizontal` their y."""
    look = {"color": style.color, "marker": style.marker, "linestyle": "none"} | look
    if look.get("label", "").startswith("_"):  # matplotlib would leave it out of the legend
        look["label"] = f" {look['label']}"
    values, low, high = (scale * rows[column] for column in ("value", "low", "high"))
    ax.plot(*((values, at) if horizontal else (at, values)), markeredgewidth=0.6, **look)
    intervals = ax.hlines if horizontal else ax.vlines
    intervals(at, low, high, color=style.color, linewidth=0.6)


def _label_log_x(ax: Axes) -> None:
    low, high = ax.get_xlim()
    if high < 3 * low:  # too narrow for two ticks
        ax.set_xlim(low / 1.5, 1.5 * high)
    plain_log(ax.xaxis, log_steps(*ax.get_xlim()))


def _side_by_side(count: int, width: float) -> np.ndarray:
    """Offsets about 0 that keep `count` markers from covering each other."""
    return width * ((np.arange(count) + 0.5) / max(count, 1) - 0.5)


def _spread(values: Iterable[int], count: int = 4) -> list[int]:
    """At most `count` of the values, evenly spaced, so that a figure stays on a page."""
    distinct = sorted(set(values))
    return sorted({distinct[round(i)] for i in np.linspace(0, len(distinct) - 1, count)})
