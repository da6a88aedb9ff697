"""Figures and tables from a run's rows. Nothing here imports torch."""

from .ablation import ablation_figures
from .charts import draw_bars, draw_points, legend, new_figure, no_data
from .latex import Latex
from .selection import point_labels, select
from .tables import significant
from .theme import COLUMN_IN, PAGE_IN, style_of

__all__ = [
    "COLUMN_IN",
    "PAGE_IN",
    "Latex",
    "ablation_figures",
    "draw_bars",
    "draw_points",
    "legend",
    "new_figure",
    "no_data",
    "point_labels",
    "select",
    "significant",
    "style_of",
]
