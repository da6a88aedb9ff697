"""One look for every figure: labkit's settings, under a user's rcParams, under a paper's style."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import matplotlib as mpl
import seaborn as sns
from matplotlib.colors import to_hex
from matplotlib.rcsetup import cycler

from .paper_style import COLUMN_IN, DEFAULT, PAGE_IN, PaperStyle
from .styling import current_style

# Okabe and Ito's colour-blind safe palette; lightness also separates the usual pairs in grey.
PALETTE = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#999999")
PRINT_DPI = 300  # of a saved PNG
SCREEN_DPI = 130  # at which a notebook or a page shows a figure

_OF_THE_SESSION = ("backend", "backend_fallback", "interactive")
_TEXT_SIZES = {
    "axes.labelsize": "medium",
    "axes.titlesize": "medium",
    "figure.labelsize": "medium",
    "figure.titlesize": "large",
    "legend.fontsize": "medium",
    "legend.title_fontsize": None,
    "xtick.labelsize": "medium",
    "ytick.labelsize": "medium",
}
_ROOMY_FONT_SIZE = 8  # a figure's height leaves room for text up to this size
_SETTINGS = {
    **sns.axes_style("ticks"),
    "axes.prop_cycle": cycler(color=PALETTE),
    "axes.titlelocation": "left",
    "font.sans-serif": [DEFAULT.font],
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "0.9",
    "grid.linewidth": 0.5,
    "hatch.linewidth": 0.5,
    "legend.frameon": False,
    "lines.markersize": 4,
    "lines.linewidth": 1,
    "xtick.major.size": 2.5,
    "ytick.major.size": 2.5,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "image.cmap": "viridis",
    "text.parse_math": False,  # pass parse_math=True to a label that is mathematics
    "pdf.fonttype": 42,
    "svg.hashsalt": "labkit",
    "savefig.dpi": PRINT_DPI,
}


def themed() -> AbstractContextManager[Any]:
    """Put the theme in force. A matplotlibrc is ignored, since it differs between machines."""
    style = current_style()
    keys = [key for key in mpl.rcParamsDefault if key not in _OF_THE_SESSION]
    settings = {key: mpl.rcParamsDefault[key] for key in keys}
    settings |= _SETTINGS | font_settings(DEFAULT) | _size_settings(DEFAULT)
    settings |= {key: mpl.rcParams[key] for key in keys if _is_set_by_user(key)}
    if _is_set_by_user("font.sans-serif") and not _is_set_by_user("font.family"):
        settings["font.family"] = ["sans-serif"]  # matplotlib's default, on which that user relies
    if style.sets("font"):
        settings |= font_settings(style)
    if style.sets("font_size"):
        settings |= _size_settings(style)
    if style.palette:
        colors = [*style.palette, *PALETTE[len(style.palette) :]]
        settings["axes.prop_cycle"] = cycler(color=colors)
    settings["savefig.bbox"] = None  # cropping would change the figure's width
    return mpl.rc_context(settings)


def chosen_palette() -> tuple[str, ...]:
    """Return the style's palette, or else the colours of a user's `axes.prop_cycle`, or nothing."""
    if palette := current_style().palette:
        return palette
    colors = tuple(mpl.rcParams["axes.prop_cycle"].by_key().get("color", ()))
    if colors == PALETTE or not _is_set_by_user("axes.prop_cycle"):
        return ()
    return tuple(map(to_hex, colors))


def styled_size(width_in: float, height_in: float) -> tuple[float, float]:
    """Return the size, in the style in force, of a figure that was laid out for the default one."""
    style = current_style()
    if style.sets("font_size"):
        height_in *= max(1, style.font_size / _ROOMY_FONT_SIZE)
    if not (style.sets("column_in") or style.sets("page_in")):
        return width_in, height_in
    if width_in in {style.column_in, style.page_in} - {COLUMN_IN, PAGE_IN}:
        return width_in, height_in
    if width_in > (COLUMN_IN + PAGE_IN) / 2:
        return style.page_in, height_in
    if width_in > 0.75 * COLUMN_IN:
        return style.column_in, height_in
    return style.column_in * width_in / COLUMN_IN, height_in  # it shares its column


def font_settings(style: PaperStyle) -> dict[str, Any]:
    return {
        "font.family": list(dict.fromkeys([style.font, DEFAULT.font])),  # for glyphs that it lacks
        "mathtext.fontset": "dejavusans" if style.font == DEFAULT.font else "stix",
    }


def _size_settings(style: PaperStyle) -> dict[str, Any]:
    return {"font.size": style.font_size, **_TEXT_SIZES}


def _is_set_by_user(key: str) -> bool:
    """Whether the program has set this rcParam since matplotlib was imported."""
    value = mpl.rcParams[key]
    at_import = mpl.rcParamsOrig[key]
    if isinstance(value, float):
        # Setting one makes a new float, so a font.size of 10 counts though it is the default.
        return value is not at_import and value is not mpl.rcParamsDefault[key]
    return bool(value != at_import and value != mpl.rcParamsDefault[key])
