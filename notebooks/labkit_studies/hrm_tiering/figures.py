"""The figures of `hrm_tiering`. Each function returns a figure and its caption."""

from __future__ import annotations

import math

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from labkit.report import (
    COLUMN_IN,
    PAGE_IN,
    current_style,
    draw_bars,
    draw_points,
    grouped,
    legend,
    listed,
    new_figure,
    paragraph,
    plain_log,
    select,
    shown_series,
    style_of,
    two_panels,
)

from . import findings
from .results import MIB, POINT, POINT_LABEL, Results
from .variants import LADDER
from .words import LABELS, are_shown, label, phrase

_MOST_ROWS = 3  # of the ablation's panels, so that it stays on a page
_THREE_PANELS_IN = 6.5  # the least width of a page that holds three of them side by side
_LEVELS = {"l_level": "l_latency", "h_level": "h_latency"}  # a series, and its metric


def benchmark_comparison(results: Results) -> tuple[Figure, str]:
    """The step of the peer and of `tiered` at each point, and the speed-up of each level."""
    with two_panels(1.85, legend_height_in=0.3) as (figure, (step, levels)):
        draw_points(step, results.rows("latency"), POINT, results.pair, log=True, words=LABELS)
        step.set(title="(a) One ACT step", xlabel=POINT_LABEL, ylabel="latency (µs)")
        draw_points(levels, _level_speedups(results), POINT, list(_LEVELS), words=LABELS)
        levels.set(title="(b) Each level", xlabel=POINT_LABEL, ylabel="speed-up (×)")
        if levels.has_data():
            levels.axhline(1, color="black", linewidth=0.6)
            levels.margins(y=0.12)
        legend(figure)
    speedup = findings.speedup(results) if are_shown(*results.pair) else ""
    caption = paragraph(
        speedup,
        "Panel (b) is over the strongest baseline.",
        findings.level_speedups(results, briefly=True) if are_shown(*_LEVELS) else "",
        "Markers are median device times or their ratios, with 95% intervals.",
        results.conditions if speedup else results.setting,  # `speedup` says what was tuned on
    )
    return figure, caption


def memory_analysis(results: Results) -> tuple[Figure, str]:
    """What each variant holds, what each level takes from DRAM, and the two probes."""
    with new_figure(PAGE_IN, 4, 2, 3, width_ratios=(3, 3, 2)) as (figure, axes):
        (total, L_share, latency), (L_misses, H_misses, bandwidth) = axes
        _draw_mib(total, results, "peak_memory", "(a) Whole model", "peak memory")
        _draw_mib(L_share, results, "peak_memory_sram", "(b) L level", "peak memory")
        for size in results.run.rows("cache_size", variant="sram")["value"]:
            L_share.axhline(size / MIB, color="black", linestyle="--", label="size of L2")
        _draw_mib(L_misses, results, "dram_read_l", "(d) L-level call", "L2 misses")
        _draw_mib(H_misses, results, "dram_read_h", "(e) H-level call", "L2 misses")
        for pair in ((total, L_share), (L_misses, H_misses)):
            top = max(ax.get_ylim()[1] for ax in pair)
            for ax in pair:
                ax.set_ylim(0, top)
        for ax in (L_misses, H_misses):
            ax.set_xlabel(POINT_LABEL)
        _draw_probe(latency, results, "load_latency")
        latency.set(title="(c) Load probe", ylabel="latency (ns)")
        _draw_probe(bandwidth, results, "bandwidth")
        bandwidth.set(title="(f) Read probe", ylabel="bandwidth (GB/s)")
        legend(figure)
    shown = shown_series(results.pair, LABELS)
    residency = findings.residency(results, shown) if "tiered" in shown else ""
    caption = paragraph(
        residency or (findings.peak_memory(results) if shown == results.pair else ""),
        _source_of_misses(results),
        _probe_key(results),
        results.setting,
    )
    return figure, caption


def ablation(results: Results) -> tuple[Figure, str]:
    """A panel for each point, with the latency of every rung of the ladder."""
    measured = [name for name in LADDER if results.has("latency", variant=name)]
    names = shown_series(measured, LABELS)
    latencies = results.rows("latency", measured)
    gains = results.rows("lever_gain", measured)
    shapes = latencies[POINT].drop_duplicates()
    across, down = _panels(len(shapes))
    if shapes["seq_len"].nunique() != across:  # or else each length has a column to itself
        shapes = shapes.sort_values(["seq_len", "batch_size"])
    subset = ""
    if len(shapes) > across * down:
        subset = f"The panels show {across * down} of the {len(shapes)} shapes."
        shapes = shapes.iloc[np.linspace(0, len(shapes) - 1, across * down).round().astype(int)]

    width = COLUMN_IN if across == 1 else PAGE_IN
    height = 0.4 + down * (0.35 + 0.145 * len(names))
    shared = {"sharex": True, "sharey": True, "squeeze": False}
    with new_figure(width, height, down, across, **shared) as (figure, axes):
        _set_ladder_axes(axes.flat[0], latencies, names)  # the panels share their axes
        for ax, (size, length) in zip(axes.flat, shapes.itertuples(index=False), strict=False):
            here = f"batch_size == {size} and seq_len == {length}"
            _draw_ladder(ax, latencies.query(here), gains.query(here), names)
            ax.set_title(f"batch {size}, length {length}")
            ax.grid(axis="x")
        for ax in axes.flat[len(shapes) :]:
            ax.set_axis_off()
        figure.supxlabel("latency of one ACT step (µs)", size="medium")
    shows_hints = are_shown("dependent_launch", "tiered")
    caption = paragraph(
        findings.worth_of_hints(results, briefly=True) if shows_hints else "",
        "Each row adds one lever.",
        f"The hints come with {phrase('tiered')}." if "tiered" in names else "",
        "Markers are median device times, with 95% intervals. Brackets give the speed over the row "
        "above, and ≈1 is no measurable difference.",
        subset,
        results.setting,
    )
    return figure, caption


def _level_speedups(results: Results) -> pd.DataFrame:
    """Rows of each level's speed over the peer's. An interval joins the two times' far ends."""
    parts = []
    for series, metric in _LEVELS.items():
        rows = results.rows(metric).set_index(POINT)
        ours = rows[rows["variant"] == "tiered"]
        theirs = rows[rows["variant"] != "tiered"]
        speedups = ours.assign(
            variant=series,
            value=theirs["value"] / ours["value"],
            low=theirs["low"] / ours["high"],
            high=theirs["high"] / ours["low"],
        )
        parts.append(speedups.dropna(subset="value").reset_index())
    return pd.concat(parts)


def _draw_mib(ax: Axes, results: Results, metric: str, title: str, quantity: str) -> None:
    draw_bars(ax, results.rows(metric), POINT, results.pair, scale=1 / MIB, words=LABELS)
    ax.set(title=title, ylabel=f"{quantity} (MiB)")


def _draw_probe(ax: Axes, results: Results, metric: str) -> None:
    rows = select(results.run.results, metric, ["variant"], suite="probes")
    draw_bars(ax, rows, ["variant"], ["sram", "dram"], values=True, words=LABELS)


def _source_of_misses(results: Results) -> str:
    rows = results.rows("dram_read_l").dropna(subset="value")
    if rows.empty:
        return ""
    if (rows["label"] == "SIMULATED").any():
        return "Misses are simulated."
    return "Misses are from hardware counters."


def _probe_key(results: Results) -> str:
    sizes = results.run.values("working_set", "variant")
    tiers = shown_series(sizes.index, LABELS)
    if not tiers:
        return ""
    each = [f"{grouped(sizes[tier] / MIB)} MiB ({label(tier)})" for tier in tiers]
    return f"Probes are medians over {listed(each)}, with 95% intervals."


def _panels(count: int) -> tuple[int, int]:
    """How many panels go across the page and down it, for `count` shapes."""
    is_wide = current_style().page_in >= _THREE_PANELS_IN
    across = min(count, 3 if is_wide and count != 4 else 2)
    return across, min(_MOST_ROWS, math.ceil(count / across))


def _set_ladder_axes(ax: Axes, latencies: pd.DataFrame, names: list[str]) -> None:
    ends = latencies[["low", "value", "high"]]
    least, most = ends.min(axis=None), ends.max(axis=None)
    span = max(most / least, 4) ** 1.15
    left = math.sqrt(least * most / span)
    if (ends["high"] / ends["low"]).max() > span**0.1:  # a label may fit on neither side of it
        span **= 1.8
    ax.set(xscale="log", xlim=(left, left * span))
    ax.set_ylim(len(names) - 0.5, -0.5)
    ax.set_yticks(range(len(names)), [label(name) for name in names])
    plain_log(ax.xaxis, (1,) if span > 30 else (1, 2, 5))


def _draw_ladder(ax: Axes, latencies: pd.DataFrame, gains: pd.DataFrame, names: list[str]) -> None:
    """One point's rungs, each labelled with its latency and its gain, or with why it has none."""
    for row in latencies[latencies["variant"].isin(names)].itertuples():
        place = names.index(row.variant)
        if row.status != "ok":
            status = row.status.replace("_", " ")
            ax.text(0.03, place, status, va="center", transform=ax.get_yaxis_transform())
            continue
        color, marker = style_of(row.variant)
        ax.plot(row.value, place, marker, color=color)
        ax.plot([row.low, row.high], [place, place], color=color)
        text = f"{row.value:,.0f}"
        own = gains[gains["variant"] == row.variant]
        gain = own[own["note"] == f"over {names[place - 1]}"]
        if findings.is_unchanged(gain).any():
            text += " (≈1)"
        elif findings.differs(gain).any():
            text += f" ({gain['value'].item():.2f}×)"
        elif len(gain):
            text += " (unclear)"
        _write_beside(ax, [row.low, row.value, row.high], place, text)


def _write_beside(ax: Axes, interval: list[float], place: int, text: str) -> None:
    """Write on the side of the marker that has more room."""
    left, right = np.nanmin(interval), np.nanmax(interval)
    if left * right > math.prod(ax.get_xlim()):
        end, offset, align = left, -5, "right"
    else:
        end, offset, align = right, 5, "left"
    ax.annotate(
        text,
        (end, place),
        (offset, 0),
        textcoords="offset points",
        ha=align,
        va="center",
        size="small",
        bbox={"color": "white", "pad": 0.3},
    )
