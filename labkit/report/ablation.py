"""The figures of an ablation: time, time against cosine, and the levers' effects."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from ..results import Row
from .charts import legend, new_figure, no_data, plain_log
from .curves import log_steps
from .labels import place_labels
from .paper_style import PAGE_IN
from .selection import select
from .series import nth_style
from .tables import significant

_CLOSEST = 1e-7  # to a cosine of 1, where a log axis has to end


def ablation_figures(
    rows: Iterable[Row] | pd.DataFrame,
    title: str = "",
    shown: Iterable[str] | None = None,
    peers: Iterable[str] = (),
    cosines: pd.DataFrame | None = None,
) -> dict[str, Figure]:
    """Draw `step_time`, `pareto` and `effects`, as far as the rows have data for them.

    Args:
        rows: What `bench.ablate` returned.
        title: The title of each figure.
        shown: The variants of the first two figures; by default all.
        peers: Variants that are drawn in grey. They compete for the Pareto front like any other.
        cosines: Cosines on several batches, with a row for each batch and a column for each
            variant. They replace those in `rows`, and a variant is judged by its worst batch.
    """
    table = rows if isinstance(rows, pd.DataFrame) else pd.DataFrame(map(vars, rows))
    table = table.astype(dict.fromkeys(["value", "low", "high"], float))
    times, cosine_rows, speedups, interactions = (
        select(table, metric, ["variant"]).set_index("variant")
        for metric in ("latency", "cosine", "speedup", "interaction")
    )
    if cosines is None:
        cosines = cosine_rows[["value"]].T
    if shown is not None:
        times = times.loc[[name for name in shown if name in times.index]]
    times = times.assign(
        worst_cosine=cosines.min().reindex(times.index),
        best_cosine=cosines.max().reindex(times.index),
        peer=times.index.isin(list(peers)),
    )
    figures = {}
    if times["value"].notna().any():
        figures["step_time"] = _time_figure(times, speedups["value"], title)
    if len(both := times.dropna(subset=["value", "worst_cosine"])):
        figures["pareto"] = _pareto_figure(both, len(cosines), title)
    if levers := list(speedups.index[speedups["note"].str.endswith("alone")]):
        figures["effects"] = _effects_figure(speedups.loc[levers], cosines, interactions, title)
    return figures


def pareto_front(times: pd.Series, cosines: pd.Series) -> list[str]:
    """Return the variants that are closer to the reference than every faster one, fastest first."""
    gaps = (1 - cosines).clip(lower=_CLOSEST)
    front = []
    least = np.inf
    for name in times.sort_values().index:
        if gaps[name] < 0.99 * least:  # or rounding would put equal results on the front
            front.append(name)
            least = gaps[name]
    return front


def _unit(times: pd.DataFrame) -> tuple[float, str]:
    return (1e-3, "ms") if times["value"].max() >= 1e3 else (1, "µs")


def _bars(axes: Axes, rows: pd.DataFrame, texts: list[str], scale: float, colors: Any) -> None:
    at = np.arange(len(rows))
    values = scale * rows["value"]
    axes.barh(at, values.fillna(0), 0.65, color=colors)
    axes.hlines(at, scale * rows["low"], scale * rows["high"], color="black", linewidth=0.7)
    _write_beside(axes, np.fmax(values, scale * rows["high"]).fillna(0), texts)
    axes.set_yticks(at, rows.index)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.margins(x=0.22)


def _write_beside(axes: Axes, ends: pd.Series, texts: list[str]) -> None:
    for y, (end, text) in enumerate(zip(ends, texts, strict=True)):
        axes.annotate(text, (end, y), (3, 0), textcoords="offset points", va="center", size=6.5)


def _time_figure(times: pd.DataFrame, speedups: pd.Series, title: str) -> Figure:
    scale, unit = _unit(times)
    texts = []
    for name, row in times.iterrows():
        if pd.isna(row["value"]):
            texts.append(row["status"].replace("_", " "))
        elif name in speedups:
            texts.append(f"{significant(scale * row['value'])} ({significant(speedups[name])}×)")
        else:
            texts.append(significant(scale * row["value"]))
    label = f"time ({unit})"
    if times["low"].notna().any():
        label += ", with 95% intervals"
    label += "; in brackets, the speed over base"
    if times["peer"].any():
        label += "; peers are grey"
    with new_figure(PAGE_IN, 1 + 0.17 * len(times)) as (figure, axes):
        _bars(axes, times, texts, scale, np.where(times["peer"], "#999999", nth_style(0).color))
        axes.set_xlabel(label)
        figure.suptitle(title, wrap=True)
    return figure


def _pareto_figure(times: pd.DataFrame, batches: int, title: str) -> Figure:
    scale, unit = _unit(times)
    x = scale * times["value"]
    gap = (1 - times["worst_cosine"]).clip(lower=_CLOSEST)
    least_gap = (1 - times["best_cosine"]).clip(lower=_CLOSEST)
    with new_figure(PAGE_IN, 3.6 if batches > 1 else 3.2) as (figure, axes):
        front = pareto_front(x, times["worst_cosine"])
        path = [*x[front], 1.15 * x.max()], [*gap[front], gap[front].iloc[-1]]
        axes.step(*path, where="post", color=nth_style(1).color, label="Pareto front")
        peer = times["peer"]
        if not peer.all():
            axes.plot(x[~peer], gap[~peer], "o", color=nth_style(0).color, label="configuration")
        if peer.any():
            hollow = {"markerfacecolor": "none", "markersize": 5.5, "markeredgewidth": 0.8}
            axes.plot(x[peer], gap[peer], "s", color="0.35", label="peer", **hollow)
        axes.hlines(gap, scale * times["low"], scale * times["high"], color="black", linewidth=0.6)
        axes.set(xscale="log", yscale="log", xlabel=f"time ({unit})")
        axes.set_ylabel("cosine with the reference")
        if batches > 1:
            _draw_ranges(axes, x, gap, least_gap)
            axes.set_ylabel(f"cosine with the reference, worst of {batches} batches")
        axes.set_xlim(x.min() / 1.4, 1.4 * x.max())
        axes.set_ylim(2.5 * gap.max(), least_gap.min() / 2.5)
        plain_log(axes.xaxis, log_steps(*axes.get_xlim()))
        bottom, top = axes.get_ylim()
        two_a_decade = 150 < bottom / top < 1000  # this axis is tall enough for more labels
        plain_log(axes.yaxis, (1, 3) if two_a_decade else log_steps(top, bottom))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda y, _: f"{1 - y:.10g}"))
        figure.suptitle(title, wrap=True)
        legend(figure)
        place_labels(axes, list(zip(x, gap, times.index, strict=True)))
    return figure


def _draw_ranges(axes: Axes, x: pd.Series, worst: pd.Series, best: pd.Series) -> None:
    """Draw a line from each variant's worst batch to a tick at its best."""
    for name in x.index:
        ends = [worst[name], best[name]]
        axes.plot([x[name], x[name]], ends, ":", color="0.45", linewidth=0.6, zorder=1)
    axes.plot(x, best, "_", color="0.4", markersize=4, label="best batch")


def _cosine_gains(cosines: pd.DataFrame, levers: list[str]) -> tuple[pd.Series, list[str]]:
    """Return each lever's least gain in cosine over `base`, and the text beside its bar."""
    known = cosines.reindex(columns=["base", *levers])
    by_batch = known[levers].sub(known["base"], axis=0)
    gains = by_batch.min().round(5) + 0.0  # adding zero turns -0.0 into 0.0
    texts = []
    for lever, gain in gains.items():
        if pd.isna(gain):
            texts.append("")
            continue
        text = f"{gain:+.5f}" if gain else "0"
        if len(cosines) > 1:
            text += f" ({by_batch[lever].count()})"
        texts.append(text)
    return gains, texts


def _effects_figure(
    speedups: pd.DataFrame, cosines: pd.DataFrame, interactions: pd.DataFrame, title: str
) -> Figure:
    levers = list(speedups.index)
    height = 1.3 + 0.26 * max(3, len(levers))
    with new_figure(PAGE_IN, height, 1, 3) as (figure, (speed, accuracy, pairs)):
        _bars(speed, speedups, [f"{x:.2f}×" for x in speedups["value"]], 1, nth_style(0).color)
        speed.axvline(1, color="black", linewidth=0.6, zorder=0)
        speed.set(title="Alone: speed", xlabel="speed over base (×)")
        _draw_gains(accuracy, levers, cosines)
        accuracy.set_ylim(speed.get_ylim())
        _draw_pairs(pairs, levers, interactions)
        figure.suptitle(title, wrap=True)
    return figure


def _draw_gains(axes: Axes, levers: list[str], cosines: pd.DataFrame) -> None:
    gains, texts = _cosine_gains(cosines, levers)
    gains = gains.fillna(0)
    axes.barh(range(len(levers)), gains, 0.65, color=nth_style(2).color)
    _write_beside(axes, gains.clip(lower=0), texts)
    axes.axvline(0, color="black", linewidth=0.6)
    reach = max(gains.abs().max(), 1e-4)
    left = min(0, gains.min()) - 0.1 * reach
    right = max(0, gains.max()) + 0.6 * reach
    label = "cosine less base's"
    if len(cosines) > 1:
        label += ", at worst;\nin brackets, of how many batches"
        right += 0.4 * reach  # for the longer texts
    axes.set(title="Alone: accuracy", xlabel=label, xlim=(left, right))
    axes.set_yticks(range(len(levers)), levers)
    axes.locator_params("x", nbins=2)
    axes.xaxis.set_major_formatter(lambda x, _: f"{x:.6f}".rstrip("0").rstrip("."))


def _draw_pairs(axes: Axes, levers: list[str], interactions: pd.DataFrame) -> None:
    axes.set_title("In pairs: interaction")
    if interactions.empty:
        no_data(axes, "no pair was timed")
        return
    shades = pd.DataFrame(np.nan, index=levers[1:], columns=levers[:-1])
    texts = shades.astype(object)
    for pair, row in interactions.iterrows():
        first, second = sorted(pair.split("+"), key=levers.index)
        is_clear = row["low"] > 1 or row["high"] < 1
        shades.loc[second, first] = np.log(row["value"]) if is_clear else 0
        texts.loc[second, first] = f"{row['value']:.2f}" if is_clear else f"({row['value']:.2f})"
    reach = 2 * max(0.2, np.log(interactions["value"]).abs().max())
    look = {"cmap": "RdBu", "vmin": -reach, "vmax": reach, "cbar": False}
    labels = {"xticklabels": True, "yticklabels": True, "annot_kws": {"size": 6.5}}
    sns.heatmap(shades, annot=texts, fmt="", ax=axes, **look, **labels)
    axes.tick_params(rotation=0)
    axes.set_xlabel("speed over the product of the two;\nin brackets, not shown to differ from 1")
