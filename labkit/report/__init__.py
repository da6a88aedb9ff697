"""Figures and tables from a run's rows. Nothing here imports torch."""

from .ablation import ablation_figures
from .ablation_captions import ablation_captions
from .ablation_results import pareto_front
from .charts import draw_bars, draw_points, legend, new_figure, no_data, plain_log
from .curves import context_axis, draw_curve, exponent, log_steps
from .findings import RESOLUTION, geomean, span_of, tally
from .labels import place_labels
from .latex import Latex
from .ordered import ordered_styles
from .panels import two_panels
from .paper_style import COLUMN_IN, PAGE_IN, PaperStyle
from .prose import listed, paragraph
from .roofs import draw_roof, draw_roofline
from .selection import point_labels, select
from .series import Style, nth_style, series_label, series_styles, shown_series, style_of
from .styling import current_style, styled
from .tables import significant
from .thousands import grouped, grouped_span

__all__ = [
    "COLUMN_IN",
    "PAGE_IN",
    "RESOLUTION",
    "Latex",
    "PaperStyle",
    "Style",
    "ablation_captions",
    "ablation_figures",
    "context_axis",
    "current_style",
    "draw_bars",
    "draw_curve",
    "draw_points",
    "draw_roof",
    "draw_roofline",
    "exponent",
    "geomean",
    "grouped",
    "grouped_span",
    "legend",
    "listed",
    "log_steps",
    "new_figure",
    "no_data",
    "nth_style",
    "ordered_styles",
    "paragraph",
    "pareto_front",
    "place_labels",
    "plain_log",
    "point_labels",
    "select",
    "series_label",
    "series_styles",
    "shown_series",
    "significant",
    "span_of",
    "style_of",
    "styled",
    "tally",
    "two_panels",
]
