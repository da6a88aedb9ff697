"""Measurements against a length that doubles."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from .theme import Style

_FITTED_POINTS = 3


def draw_curve(
    axes: Axes, rows: pd.DataFrame, x: str, style: Style, label: str | None = None,
    scale: float = 1, size: float = 3.5,
) -> None:  # fmt: skip
    """Markers with their intervals, joined to guide the eye."""
    look: dict[str, Any] = {"marker": style.marker, "markersize": size, "linewidth": 0.7}
    axes.plot(rows[x], scale * rows["value"], color=style.color, label=label, **look)
    bounded = rows.dropna(subset=["low", "high"])
    ends = scale * bounded["low"], scale * bounded["high"]
    axes.vlines(bounded[x], *ends, color=style.color, linewidth=0.7)


def context_axis(axes: Axes, contexts: pd.Series, most_ticks: int = 9) -> None:
    """A log axis over these lengths, with a label at each where there is room."""
    every = sorted(contexts.astype(int).unique())
    room = (every[-1] / every[0]) ** (1 / most_ticks)
    ticks = every[:1]
    for context in every[1:]:
        ticks += [context] * bool(context >= room * ticks[-1])
    axes.set(xscale="log", xlabel="context (tokens)", xlim=(every[0] / 1.3, every[-1] * 1.3))
    axes.set_xticks(ticks, [str(x) if x % 1024 else f"{x // 1024}K" for x in ticks])
    axes.set_xticks([], minor=True)
    axes.grid(axis="y")


def log_steps(low: float, high: float) -> tuple[float, ...]:
    """For `plain_log`: the sparsest steps that give three labels or so between two limits."""
    span = high / low
    return (
        (1,)
        if span > 150
        else (1, 3)
        if span > 12
        else (1, 2, 5)
        if span > 5
        else (1, 1.5, 2, 3, 5, 7)
    )


def exponent(x: pd.Series, y: pd.Series) -> float | None:
    """The slope of log y on log x over the last three points, if there are so many."""
    if len(x) < _FITTED_POINTS or (y <= 0).any():
        return None
    log_x, log_y = (np.log(values.to_numpy(float)[-_FITTED_POINTS:]) for values in (x, y))
    return float(np.polyfit(log_x, log_y, 1)[0])
