"""Rooflines: the most TFLOP/s that a device can give, against the FLOPs done for each byte."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ..errors import positive_number
from .charts import plain_log
from .curves import log_steps
from .labels import place_labels
from .series import Words, series_label, series_styles, shown_series
from .tables import significant


def draw_roofline(
    axes: Axes,
    peak_tflops: float,
    gb_s: float,
    points: Sequence[tuple[float, float, str]] = (),
    *,
    label: str | None = None,
    words: Words = None,
) -> None:
    """Draw a whole roofline on log-log axes, with its ridge marked.

    Args:
        axes: Where to draw. Its limits are set to hold the ridge and every point.
        peak_tflops: The height of the flat roof.
        gb_s: The memory bandwidth, which gives the slanted roof.
        points: Each is (FLOPs a byte, TFLOP/s, name), and gets a marker with its name beside it.
        label: The roof's entry in a legend. By default it gives the two peaks.
        words: What to call each name.
    """
    ridge = 1e3 * positive_number("peak_tflops", peak_tflops) / positive_number("gb_s", gb_s)
    for intensity, tflops, name in points:
        positive_number(f"the FLOPs a byte of {name}", intensity)
        positive_number(f"the TFLOP/s of {name}", tflops)
    names = shown_series(dict.fromkeys(name for _, _, name in points), words)
    points = [point for point in points if point[2] in names]

    left = min([ridge / 100, *(x / 3 for x, _, _ in points)])
    right = max([ridge * 10, *(x * 3 for x, _, _ in points)])
    bottom = min([left * gb_s / 1e3, *(y / 2 for _, y, _ in points)])
    top = 2.5 * max([peak_tflops, *(y for _, y, _ in points)])
    axes.set(xscale="log", yscale="log", xlim=(left, right), ylim=(bottom, top))
    axes.set(xlabel="arithmetic intensity (FLOPs per byte)", ylabel="throughput (TFLOP/s)")
    plain_log(axes.xaxis, log_steps(left, right))
    plain_log(axes.yaxis, log_steps(bottom, top))

    peaks = f"roof: {significant(peak_tflops)} TFLOP/s, {significant(gb_s)} GB/s"
    draw_roof(axes, peak_tflops, gb_s, color="black", label=peaks if label is None else label)
    axes.plot([ridge, ridge], [bottom, peak_tflops], ":", color="0.5", linewidth=0.6)
    above: dict[str, Any] = {
        "textcoords": "offset points",
        "ha": "center",
        "va": "bottom",
        "fontsize": "small",
    }
    axes.annotate(f"ridge at {significant(ridge)}", (ridge, peak_tflops), (0, 2), **above)

    styles = series_styles(axes.figure, names)
    for x, y, name in points:
        axes.plot(x, y, color=styles[name].color, marker=styles[name].marker, linestyle="none")
    place_labels(axes, [(x, y, series_label(name, words)) for x, y, name in points])


def draw_roof(axes: Axes, peak_tflops: float, gb_s: float, **look: Any) -> None:
    """Draw a roofline of TFLOP/s against FLOPs a byte, across the axes' present x limits."""
    left, right = axes.get_xlim()
    ridge = 1e3 * peak_tflops / gb_s
    x = np.unique([left, np.clip(ridge, left, right), right])
    axes.plot(x, np.minimum(peak_tflops, x * gb_s / 1e3), **look)
