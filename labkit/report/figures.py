"""Turn a figure into files: the same bytes for the same data, at exactly its stated size."""

from __future__ import annotations

import io

import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, get_font
from matplotlib.text import Text

from .fitting import check_fit, fits
from .paper_style import DEFAULT
from .plain_series import restyle_series
from .restyle import adopt, settle_text
from .styling import current_style, current_styling
from .theme import themed

_METADATA = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}


def render_figure(figure: Figure, formats: tuple[str, ...] = ("pdf", "png")) -> dict[str, bytes]:
    """Put the figure in the style in force, and return the files' contents by their suffix.

    It refuses a figure without data, with characters that its font lacks, or with clipped text.
    """
    if not isinstance(figure, Figure):
        raise TypeError(f"pass the Figure to save, not {type(figure).__name__}")
    adopt(figure)
    with themed():
        restyle_series(figure)
        _check_data(figure)
        _check_glyphs(figure)
        _lay_out(figure)
        if current_style() != DEFAULT and not fits(figure):
            _wrap_titles(figure)
            _lay_out(figure)
        figure.set_layout_engine(None)  # so that every format has the same layout
        check_fit(figure)
        files = {}
        for suffix in formats:
            content = io.BytesIO()
            figure.savefig(content, format=suffix, metadata=_METADATA[suffix])
            files[suffix] = content.getvalue()
    return files


def _lay_out(figure: Figure) -> None:
    settle_text(figure)
    if figure.get_layout_engine() is not None:
        for _ in range(2):
            figure.draw_without_rendering()
            settle_text(figure)  # a new layout may have more ticks


def _wrap_titles(figure: Figure) -> None:
    """They were written for another width, and a style must need no edit to a notebook."""
    for text in figure.texts:
        text.set_wrap(True)
    for axes in figure.axes:
        titles = [text for text in axes.get_children() if isinstance(text, Text)]
        for text in {*titles, axes.xaxis.label, axes.yaxis.label} - set(axes.texts):
            text.set_wrap(True)


def _check_data(figure: Figure) -> None:
    if any(axes.has_data() and np.isfinite(axes.dataLim.bounds).all() for axes in figure.axes):
        return
    style = current_style()
    if dropped := [name for name in style.drop if name in current_styling().asked["drop"]]:
        raise ValueError(
            f"the figure has no series left, since the style {style.name} drops "
            f"{', '.join(dropped)}; keep one of its series"
        )
    raise ValueError("the figure has no data: check the filter that chose its rows")


def _check_glyphs(figure: Figure) -> None:
    for text in figure.findobj(Text):
        label = text.get_text()
        if not (label and text.get_visible()):
            continue
        missing = [character for character in dict.fromkeys(label) if character != "\n"]
        wanted = text.get_fontproperties().copy()
        for family in text.get_fontfamily():  # each stands in for those before it
            wanted.set_family(family)
            font = get_font(findfont(wanted))
            missing = [c for c in missing if not font.get_char_index(ord(c))]
        if missing:
            raise ValueError(f"the font lacks {' '.join(missing)} in the label {label!r}")
