"""The study's figures. Each function yields a name, a figure and its caption, if it has rows.

A caption opens with the finding for the first kernel that is drawn, and names no dropped series.
"""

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
    context_axis,
    current_style,
    legend,
    listed,
    log_steps,
    new_figure,
    paragraph,
    plain_log,
    series_label,
    series_styles,
    shown_series,
    significant,
    span_of,
    style_of,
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
    tuned_on,
)
from .shapes import GRID, LATENT_DIM, LAYOUT, RACES, SHAPE
from .variants import CONTROLS, HEURISTICS, PEERS, SDPA_PEERS, with_case
from .words import (
    INTERVALS,
    WORDS,
    contestants_note,
    counted,
    fp8_queries_note,
    label,
    layout_label,
    layouts_phrase,
    method,
    older_rule_note,
    setting,
    third_party_note,
    tuning_note,
)

Figures = Iterator[tuple[str, Figure, str]]
_RULE: dict[str, Any] = {"color": "0.4", "linewidth": 0.6, "zorder": 1}  # a line to compare with
_ON_TOP: dict[str, Any] = {"markersize": 2.2, "zorder": 3}  # so that it hides no larger marker
_MOST_SHAPES = 40  # that fit on a page
_EACH_LINE = "Each line is query heads/KV heads×head dimension, then context × batch size."
_RACE_TITLES = {
    "unseen": "drawn shapes",
    "fp8": "fp8 cache",
    "latent": f"latent cache of {LATENT_DIM} channels",
}


def races(run: Run) -> Figures:
    """A row of panels for each of `RACES`, which is laid out as `peers` is."""
    latencies = run.rows("latency", suite=list(RACES))
    speedups = run.rows("speedup", suite=list(RACES))
    kernels = kernels_in(latencies)
    timed, raced = _shown(latencies, [*kernels, *PEERS]), _shown(speedups, kernels)
    suites = [suite for suite in RACES if _shown(latencies[latencies["suite"] == suite], timed)]
    if not suites:
        return
    most = _MOST_SHAPES // len(suites)
    shapes = [_shapes_of(latencies[latencies["suite"] == suite], most) for suite in suites]
    lines = [max(len(each), 2) for each in shapes]
    height = 0.9 + 0.3 * len(suites) + 0.17 * sum(lines)
    layout: dict[str, Any] = {"sharex": "col", "sharey": "row", "height_ratios": lines}
    with new_figure(PAGE_IN, height, len(suites), 2, squeeze=False, **layout) as (figure, axes):
        styles = _styles(figure, run, timed)
        for (left, right), suite, own in zip(axes, suites, shapes, strict=True):
            own["suite"] = suite
            _shape_panel(left, own, latencies, timed, styles)
            _shape_panel(right, own, speedups, raced, styles)
            left.set_title(_RACE_TITLES[suite])
            if suite in set(speedups["suite"]):
                right.axvline(1, **_RULE)
            else:
                right.text(0.5, 0.5, "no peer ran", transform=right.transAxes, ha="center")
            if suite == "unseen":
                stars = zip(own["tick"], tuned_on(own), strict=True)
                own["tick"] = [f"*{tick}" if is_tuned else tick for tick, is_tuned in stars]
            left.set_yticks(own["place"], own["tick"])
            left.set_ylim(len(own) - 0.5, -0.5)
        _label_race(left, right, speedups["value"] if raced else None)
        legend(figure)
    drawn = [name for name in kernels if name in timed]
    caption = paragraph(
        *(claims.on_unseen(run, name, _dropped(PEERS)) for name in drawn[:1]),
        _EACH_LINE,
        "A star marks a tuned layout." if tuned_on(shapes[0]).any() and "unseen" in suites else "",
        INTERVALS,
        method(run),
        "" if _dropped(["fa3"]) else fp8_queries_note(run),
        _third_party(run, suites),
        contestants_note(run, drawn, suite=suites),
    )
    yield "races", figure, caption


def peers(run: Run) -> Figures:
    """A line for each shape: the latencies on the left, and the speed-ups on the right."""
    latencies = run.rows("latency", suite="peers")
    if latencies.empty:
        return
    shapes = _shapes_of(latencies, _MOST_SHAPES)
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
        _shape_panel(left, shapes, latencies, timed, styles)
        _shape_panel(right, shapes, speedups, raced, styles)
        left.set_yticks(shapes["place"], shapes["tick"])
        left.set_ylim(len(shapes) - 0.5, -0.5)
        right.axvline(1, **_RULE)
        _label_race(left, right, speedups["value"] if raced else None)
        legend(figure)
    drawn = [name for name in kernels if name in timed]
    has_room = "labkit_roomy" in raced
    caption = paragraph(
        *(claims.on_own_shapes(run, name, _dropped(PEERS)) for name in drawn[:1]),
        _EACH_LINE,
        f"Spare capacity is room for {parameters(run).capacity:,} tokens." if has_room else "",
        "After another kernel, the peer follows one too." if "labkit_spaced" in raced else "",
        INTERVALS,
        tuning_note(latencies),
        method(run),
        _third_party(run, "peers"),
        contestants_note(run, drawn, suite="peers"),
    )
    yield "peers", figure, caption


def _shapes_of(rows: pd.DataFrame, most: int) -> pd.DataFrame:
    """The rows' shapes, each with its `place` on the y axis and its `tick`."""
    shapes = rows[list(SHAPE)].drop_duplicates().head(most)
    ticks = [f"{layout_label(x)}, {x.context:,} × {x.batch_size}" for x in shapes.itertuples()]
    return shapes.assign(place=range(len(shapes)), tick=ticks)


def _shape_panel(
    ax: Axes, shapes: pd.DataFrame, rows: pd.DataFrame, names: list[str], styles: dict[str, Style]
) -> None:
    """A line for each shape, with a marker for each of the variants `names`."""
    kernels = set(kernels_in(rows)) - {"labkit_spaced"}
    for name, shift in zip(names, _side_by_side(len(names), 0.5), strict=True):
        own = of_variant(rows, name).merge(shapes)
        look: dict[str, Any] = {"label": label(name), "markersize": 4 if name in kernels else 3}
        _marks(ax, own["place"] + shift, own, styles[name], horizontal=True, **look)
    ax.set_yticks(np.arange(len(shapes)) + 0.5, minor=True)
    ax.tick_params(axis="y", which="both", length=0)
    ax.grid(axis="y", which="minor")
    ax.grid(axis="x")


def _label_race(left: Axes, right: Axes, speedups: pd.Series | None) -> None:
    """Label the x axes: latency on the left, and on the right the `speedups`, if any are drawn."""
    left.set(xscale="log", xlabel="latency (µs)")
    _label_log_x(left)
    right.set_xlabel("speed-up over the best peer")
    if speedups is not None and right.get_xlim()[1] > 4 * min(1, speedups.min()):
        right.set_xscale("log")
        _label_log_x(right)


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
    curves = f"Curves force each count on {label('labkit')} (six short samples)."
    has_curves = len(best) and shown_series(["packed", "unpacked"], WORDS)
    return paragraph(
        finding,
        "Each panel is a context × batch size.",
        curves if has_curves else "",
        "Large markers are the rules' choices." if _shown(rows, HEURISTICS[:3]) else "",
        _older_rule(run, suite="splits", query_len=query_len),
        INTERVALS,
        setting(run),
        contestants_note(run, _shown(rows, kernels_in(rows)), suite="splits", query_len=query_len),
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
    sizes = {"fa2_heuristic": 8, "fa3_heuristic": 6, "labkit": 3.5}
    for name in _shown(latencies.merge(chosen["variant"]), sizes):
        look: dict[str, Any] = {"label": label(name), "markersize": sizes[name]}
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
                look: dict[str, Any] = {"horizontal": True, "scale": 100, "markersize": 1.8}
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
    drawn = shown_series(kernels_in(pd.concat([group.rows for group in groups])), WORDS)
    caption = paragraph(
        *(claims.efficiency(groups[0], name, _dropped(HEURISTICS)) for name in drawn[:1]),
        "Each marker is one shape's ratio of medians, with its 95% interval.",
        "Black bars are means, with every marker capped at 100%.",
        f"All rules drive {label('labkit')}." if set(HEURISTICS) & set(shown[0]) else "",
        _older_rule(run),
        method(run),
        contestants_note(run, drawn, suite=["splits", "held_out"]),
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
    timed = grid_rows(run, "latency")
    peers_timed = [name for name in PEERS if name in set(timed["variant"])]
    rivals = "the peers" if _dropped(peers_timed) else listed(map(label, peers_timed))
    spared = ", and SDPA may drop its causal mask" if timed["variant"].isin(CONTROLS).any() else ""
    caption = paragraph(
        claims.over_fastest(run, kernels[0]),
        f"The rivals are {rivals or 'unmasked'}{spared}.",
        "Cells are ratios of medians, and blue is faster.",
        setting(run),
        "" if _dropped(peers_timed) else _third_party(run, "grid"),
        contestants_note(run, kernels, suite="grid"),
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
                look = _ON_TOP if name in kernels else {"markersize": 3.5}
                _marks(ax, own["bytes"] / MIB, own, styles[name], label=label(name), **look)
            if peak:
                ax.axhline(peak, label="data sheet", **_RULE)
            ax.set(title=counted(length, "query token"), xscale="log", ylabel="bandwidth (GB/s)")
            ax.grid(axis="y")
        ax.set_xlabel("cache read by a call (MiB)")
        ax.set_ylim(0, 1.05 * max(ax.get_ylim()[1], peak or 0))
        _label_log_x(ax)
        legend(figure)
    drawn = [name for name in kernels if name in names]
    caption = paragraph(
        *(claims.bandwidth(run, name) for name in drawn[:1]),
        "Bandwidth is a call's least traffic over its time.",
        "Unmasked SDPA is spared the causal mask." if set(CONTROLS) & set(names) else "",
        INTERVALS,
        setting(run),
        _third_party(run, "grid"),
        contestants_note(run, drawn, suite="grid", query_len=lengths),
    )
    yield "bandwidth", figure, caption


def ragged(run: Run) -> Figures:
    """The bandwidth of one long row among short ones, beside an even batch's."""
    rows = run.rows("bandwidth", suite="ragged")
    names = _shown(rows, [*HEURISTICS, *contestants_in(rows)])
    if not names:
        return
    drawn = [name for name in names if name not in HEURISTICS[1:]]
    twins = {name: with_case(name, "even") for name in drawn}
    words = {twin: f"{label(name)}, even batch" for name, twin in twins.items() if twin != "even"}
    twins = {
        name: twin
        for name, twin in twins.items()
        if twin in set(rows["variant"]) and shown_series([twin], WORDS | words)
    }
    with new_figure(COLUMN_IN, 1.8 + 0.14 * (len(names) + len(twins))) as (figure, ax):
        styles = _styles(figure, run, names)
        own_colors = current_style().colors
        for name in names:
            own = of_variant(rows, name).sort_values("context")
            _marks(ax, own["context"], own, styles[name], label=label(name), linestyle="-")
            if twin := twins.get(name):
                own = of_variant(rows, twin).sort_values("context")
                text = series_label(twin, words) if twin in words else label(twin)
                color = style_of(twin).color if twin in own_colors else styles[name].color
                _marks(ax, own["context"], own, Style(color, "+"), label=text, linestyle=":")
        context_axis(ax, rows["context"], 5)
        ax.set_ylim(0, 1.05 * ax.get_ylim()[1])
        ax.set(xlabel="tokens in the long row", ylabel="bandwidth (GB/s)")
        legend(figure)
    caption = paragraph(
        *(claims.ragged(run, name) for name in drawn[:1]),
        "There is one query token.",
        "Even batches have the same bytes." if twins else "",
        INTERVALS,
        setting(run),
        contestants_note(run, drawn, suite="ragged"),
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
                    look: dict[str, Any] = {"label": series_label(name, words), "markersize": 1.8}
                    _marks(ax, place + _side_by_side(len(rows), 0.7), rows, styles[name], **look)
            ax.axhline(1, **_RULE)
            ax.set_title(label(kernel) if kernels != ["labkit"] else "")
            ax.set_ylabel("time, paged / contiguous")
            ax.grid(axis="y")
        ax.set_xticks(range(len(lengths)), map(str, lengths))
        ax.set(xlabel="query tokens", xlim=(-0.5, len(lengths) - 0.5))
        legend(figure)
    caption = paragraph(
        claims.paging(run, kernels[0], [sizes[name] for name in names]),
        "Markers are ratios of medians with 95% intervals.",
        "Within a group, the cache grows from left to right.",
        setting(run),
        contestants_note(run, kernels, suite="paged"),
    )
    yield "paged", figure, caption


def _shown(rows: pd.DataFrame, names: Iterable[str]) -> list[str]:
    """Those of `names` that have rows, and that the style does not drop."""
    return shown_series([name for name in names if name in set(rows["variant"])], WORDS)


def _third_party(run: Run, suites: str | list[str]) -> str:
    return "" if _dropped(["fa3"]) else third_party_note(run, suite=suites)


def _older_rule(run: Run, **equal: Any) -> str:
    return "" if _dropped(["fa3_heuristic"]) else older_rule_note(run, **equal)


def _dropped(names: Sequence[str]) -> set[str]:
    return set(names) - set(shown_series(names, WORDS))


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
