"""Lay out a figure's panels to suit the width of the paper's column."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from matplotlib.figure import Figure

from .charts import new_figure
from .paper_style import COLUMN_IN
from .styling import current_style

_TWO_PANELS_IN = 5  # the least width of a column that holds two panels side by side


def two_panels(
    panel_height_in: float, legend_height_in: float = 0
) -> AbstractContextManager[tuple[Figure, Any]]:
    """As `new_figure`, for two panels in one column: stacked, or side by side in a wide column."""
    if current_style().column_in >= _TWO_PANELS_IN:
        return new_figure(COLUMN_IN, 1.15 * panel_height_in + legend_height_in, 1, 2)
    return new_figure(COLUMN_IN, 2 * panel_height_in + legend_height_in, 2, 1)
