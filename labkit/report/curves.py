"""Measurements against a length that doubles."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from .series import Style

_FITTED_POINTS = 3


def draw_curve(
    axes: Axes,
    rows: pd.DataFrame,
    x: str,
    style: Style,
    label: str | None = None,
    scale: float = 1,
    size: float = 3.5,
) -> None:
    """Draw the rows' values times `scale` against the column `x`, with their intervals.

    The markers are `size` points wide, and a thin line joins them to guide the eye.
    """
    look: dict[str, Any] = {"marker": style.marker, "markersize": size, "linewidth": 0.7}
    axes.plot(rows[x], scale * rows["value"], color=style.color, label=label, **look)
    bounded = rows.dropna(subset=["low", "high"])
    ends = scale * bounded["low"], scale * bounded["high"]
    axes.vlines(bounded[x], *ends, color=style.color, linewidth=0.7)


def context_axis(axes: Axes, contexts: pd.Series, most_ticks: int = 9) -> None:
    """Make x a log axis over these context lengths, with a label at each where there is room."""
    lengths = sorted(contexts.astype(int).unique())
    least_ratio = (lengths[-1] / lengths[0]) ** (1 / most_ticks)
    ticks = lengths[:1]
    for length in lengths[1:]:
        if length >= least_ratio * ticks[-1]:
            ticks.append(length)
    axes.set(xscale="log", xlabel="context (tokens)", xlim=(lengths[0] / 1.3, lengths[-1] * 1.3))
    axes.set_xticks(ticks, [str(x) if x % 1024 else f"{x // 1024}K" for x in ticks])
    axes.set_xticks([], minor=True)
    axes.grid(axis="y")


def log_steps(low: float, high: float) -> tuple[float, ...]:
    """Return the sparsest steps for `plain_log` that put about three labels between two limits."""
    span = high / low
    if span > 150:
        return (1,)
    if span > 12:
        return (1, 3)
    if span > 5:
        return (1, 2, 5)
    return (1, 1.5, 2, 3, 5, 7)


def exponent(x: pd.Series, y: pd.Series) -> float | None:
    """Return the slope of log y on log x over the last three points, or None with fewer."""
    if len(x) < _FITTED_POINTS or (y <= 0).any():
        return None
    log_x, log_y = (np.log(values.to_numpy(float)[-_FITTED_POINTS:]) for values in (x, y))
    return float(np.polyfit(log_x, log_y, 1)[0])
