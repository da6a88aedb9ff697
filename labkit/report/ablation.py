"""The figures of an ablation: time, time against cosine, and the levers' effects."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from ..results import Row
from .ablation_results import CLOSEST, AblationResults, pareto_front
from .charts import legend, new_figure, plain_log
from .curves import log_steps
from .labels import place_labels
from .paper_style import COLUMN_IN, PAGE_IN
from .series import Words, nth_style, own_color
from .tables import significant

_LINE_CHARACTERS = 26  # of a variant's label
_MOST_CHARACTERS = 50  # of all the labels in a Pareto figure; with more, its points get numbers


def ablation_figures(
    rows: Iterable[Row] | pd.DataFrame,
    title: str = "",
    shown: Iterable[str] | None = None,
    peers: Iterable[str] = (),
    cosines: pd.DataFrame | None = None,
    words: Words = None,
) -> dict[str, Figure]:
    """Draw `step_time`, `pareto` and `effects`, as far as the rows have data for them.

    Args:
        rows: What `bench.ablate` returned.
        title: A title to draw. For a paper, leave it out and use `ablation_captions`.
        shown: The variants of the first two figures; by default all.
        peers: Variants that are drawn in grey. They compete for the Pareto front like any other.
        cosines: Cosines on several batches, with a row for each batch and a column for each
            variant. They replace those in `rows`, and a variant is judged by its worst batch.
        words: What to call each lever and variant. By default, `a+b` joins the words of its levers.
    """
    results = AblationResults(rows, shown, peers, cosines, words)
    figures = {}
    if results.times["value"].notna().any():
        figures["step_time"] = _time_figure(results, title)
    if len(results.placed):
        figures["pareto"] = _pareto_figure(results, title)
    if len(results.levers):
        figures["effects"] = _effects_figure(results, title)
    return figures


def _wrapped(results: AblationResults, names: Iterable[str]) -> list[str]:
    """A long combination gets a line for each lever."""
    labels = []
    for label in map(results.label, names):
        lines = [label] if len(label) <= _LINE_CHARACTERS else re.split(r" (?=\+ )", label)
        labels.append("\n".join(textwrap.fill(line, _LINE_CHARACTERS) for line in lines))
    return labels


def _colors(names: Iterable[str], peers: Iterable[str] = ()) -> list[str]:
    usual = dict.fromkeys(peers, "#999999")
    return [own_color(name) or usual.get(name, nth_style(0).color) for name in names]


def _draw_title(figure: Figure, title: str) -> None:
    if title:
        figure.suptitle(title, wrap=True)


def _bars(
    axes: Axes, at: np.ndarray, rows: pd.DataFrame, texts: list[str], scale: float, colors: Any
) -> None:
    values = scale * rows["value"]
    axes.barh(at, values.fillna(0), 0.65, color=colors, linewidth=0)
    axes.hlines(at, scale * rows["low"], scale * rows["high"], color="black", linewidth=0.7)
    ends = np.fmax(values, scale * rows["high"]).fillna(0)
    _write_beside(axes, at, ends, texts)
    axes.set_ylim(at[-1] + 0.6, at[0] - 0.6)
    axes.set_xlim(0, 1.3 * ends.max())


def _write_beside(axes: Axes, at: Iterable[float], ends: pd.Series, texts: list[str]) -> None:
    look: dict[str, Any] = {"textcoords": "offset points", "va": "center", "size": "small"}
    backing = {"facecolor": "white", "linewidth": 0, "pad": 0.5}  # a line may pass behind
    for y, end, text in zip(at, ends, texts, strict=True):
        axes.annotate(text, (end, y), (3, 0), bbox=backing, **look)


def _time_figure(results: AblationResults, title: str) -> Figure:
    times = results.times
    texts = []
    for row in times.itertuples():
        if pd.isna(row.value):
            texts.append(row.status.replace("_", " "))
        elif pd.notna(row.speedup):
            texts.append(f"{significant(results.scale * row.value)} ({significant(row.speedup)}×)")
        else:
            texts.append(significant(results.scale * row.value))
    labels = _wrapped(results, times.index)
    heights = np.array([1 + 0.7 * label.count("\n") for label in labels])
    at = heights.cumsum() - heights / 2
    colors = _colors(times.index, times.index[times["peer"]])
    with new_figure(COLUMN_IN, 0.6 + 0.17 * heights.sum() + 0.3 * bool(title)) as (figure, axes):
        _bars(axes, at, times, texts, results.scale, colors)
        axes.set_yticks(at, labels)
        axes.set_xlim(right=1.15 * axes.get_xlim()[1])  # for the speed-ups
        axes.set_xlabel(f"time ({results.unit}), and speed-up")
        _draw_title(figure, title)
    return figure


def _pareto_figure(results: AblationResults, title: str) -> Figure:
    placed = results.placed.sort_values("value")
    labels = [results.label(name) for name in placed.index]
    if len(results.cosines) > 1:  # on the axis, the best batches would squeeze the worst together
        bests = zip(labels, placed["best_cosine"], strict=True)
        labels = [f"{label} (best\N{NO-BREAK SPACE}{best:.4f})" for label, best in bests]
    is_crowded = len("".join(labels)) > _MOST_CHARACTERS
    key = [
        textwrap.fill(f"{number}. {label}", 40, subsequent_indent="     ")
        for number, label in enumerate(labels, 1)
    ]
    key_text = "\n".join(key)
    height = max(2.8, 0.8 + 0.15 * len(key_text.splitlines()))
    with new_figure(*((PAGE_IN, height) if is_crowded else (COLUMN_IN, 2.8))) as (figure, axes):
        x, gap = _draw_pareto(axes, results, placed)
        if is_crowded:
            beside = {"xycoords": "axes fraction", "va": "top"}
            axes.annotate(key_text, (1.03, 1), **beside)
            labels = [str(number) for number in range(1, len(labels) + 1)]
        _draw_title(figure, title)
        legend(figure)
        place_labels(axes, list(zip(x, gap, labels, strict=True)))
    return figure


def _draw_pareto(
    axes: Axes, results: AblationResults, placed: pd.DataFrame
) -> tuple[pd.Series, pd.Series]:
    """Return where the markers are: at a time, and at 1 - cosine."""
    scale = results.scale
    x = scale * placed["value"]
    gap = (1 - placed["worst_cosine"]).clip(lower=CLOSEST)
    front = pareto_front(x, placed["worst_cosine"])
    path = [*x[front], 1.15 * x.max()], [*gap[front], gap[front].iloc[-1]]
    axes.step(*path, where="post", color=nth_style(1).color, label="Pareto front")

    solid = {"marker": "o", "color": nth_style(0).color}
    hollow = {"marker": "s", "color": "0.35", "markerfacecolor": "none", "markersize": 5.5}
    for is_peer, group in placed.groupby("peer"):
        look: dict[str, Any] = {"linestyle": "none", "markeredgewidth": 0.8}
        look |= hollow if is_peer else solid
        axes.plot([], [], label="peer" if is_peer else "configuration", **look)
        for name in group.index:
            (marker,) = axes.plot(x[name], gap[name], **look)
            marker.set_color(own_color(name) or look["color"])
    axes.hlines(gap, scale * placed["low"], scale * placed["high"], color="black", linewidth=0.6)

    axes.set(xscale="log", yscale="log", xlabel=f"time ({results.unit})")
    which = "worst cosine" if len(results.cosines) > 1 else "cosine"
    axes.set_ylabel(f"{which} with the reference")
    axes.set_xlim(x.min() / 1.4, 1.4 * x.max())
    margin = max(1.2, (gap.max() / gap.min()) ** 0.12)
    axes.set_ylim(margin * gap.max(), gap.min() / margin)
    plain_log(axes.xaxis, log_steps(*axes.get_xlim()))
    bottom, top = axes.get_ylim()
    two_a_decade = 150 < bottom / top < 1000  # this axis is tall enough for more labels
    plain_log(axes.yaxis, (1, 3) if two_a_decade else log_steps(top, bottom))
    if bottom / top < 10:  # too short for multiples of a power of ten
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda y, _: f"{1 - y:.10g}"))
    return x, gap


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
        text = f"{gain:+.5f}".replace("-", "\N{MINUS SIGN}") if gain else "0"
        if len(cosines) > 1:
            text += f", n = {by_batch[lever].count()}"
        texts.append(text)
    return gains, texts


def _effects_figure(results: AblationResults, title: str) -> Figure:
    """The panels share their rows. The columns of the last one go by the rows' numbers."""
    levers = list(results.levers.index)
    labels = _wrapped(results, levers)
    has_pairs = not results.interactions.empty
    if has_pairs:
        labels = [f"{number}. {label}" for number, label in enumerate(labels, 1)]
    lines = max(label.count("\n") + 1 for label in labels)
    height = 0.8 + (0.14 + 0.1 * lines) * max(3, len(levers)) + 0.3 * bool(title)
    at = np.arange(len(levers)) + 0.5  # where a heat map has its rows
    with new_figure(PAGE_IN, height, 1, 2 + has_pairs) as (figure, panels):
        speed, accuracy = panels[:2]
        texts = [f"{x:.2f}×" for x in results.levers["value"]]
        _bars(speed, at, results.levers, texts, 1, _colors(levers))
        speed.axvline(1, color="black", linewidth=0.6)
        speed.set(title="(a) Speed alone", xlabel=f"speed-up over {results.label('base')} (×)")
        _draw_gains(accuracy, at, levers, results.cosines)
        if has_pairs:
            _draw_pairs(panels[2], levers, results.interactions)
        for panel in panels:
            panel.set(yticks=[], ylim=(len(levers), 0))
        speed.set_yticks(at, labels)
        _draw_title(figure, title)
    return figure


def _draw_gains(axes: Axes, at: np.ndarray, levers: list[str], cosines: pd.DataFrame) -> None:
    gains, texts = _cosine_gains(cosines, levers)
    gains = gains.fillna(0)
    axes.barh(at, gains, 0.65, color=_colors(levers), linewidth=0)
    _write_beside(axes, at, gains.clip(lower=0), texts)
    axes.axvline(0, color="black", linewidth=0.6)
    reach = max(gains.abs().max(), 1e-4)
    left = min(0, gains.min()) - 0.1 * reach
    right = max(0, gains.max()) + reach
    axes.set(title="(b) Accuracy alone", xlabel="change in cosine", xlim=(left, right))
    axes.spines["left"].set_visible(False)
    axes.locator_params("x", nbins=2)
    axes.xaxis.set_major_formatter(lambda x, _: f"{x:.6f}".rstrip("0").rstrip("."))


def _draw_pairs(axes: Axes, levers: list[str], interactions: pd.DataFrame) -> None:
    shades = pd.DataFrame(np.nan, index=levers, columns=levers[:-1])
    texts = shades.astype(object)
    for pair, row in interactions.iterrows():
        first, second = sorted(pair.split("+"), key=levers.index)
        is_clear = row["low"] > 1 or row["high"] < 1
        shades.loc[second, first] = np.log(row["value"]) if is_clear else 0
        texts.loc[second, first] = f"{row['value']:.2f}" if is_clear else f"({row['value']:.2f})"
    reach = 2 * max(0.2, np.log(interactions["value"]).abs().max())
    look = {"cmap": "RdBu", "vmin": -reach, "vmax": reach, "cbar": False}
    labels = {"xticklabels": list(range(1, len(levers))), "annot_kws": {"size": "small"}}
    sns.heatmap(shades, annot=texts, fmt="", ax=axes, **look, **labels)
    axes.tick_params(rotation=0)
    axes.set(title="(c) Interaction in pairs", xlabel="paired with lever")
