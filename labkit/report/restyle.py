"""Give a finished figure the style's size and text, however it was made."""

from __future__ import annotations

import math
import statistics
from weakref import WeakKeyDictionary

from matplotlib.axis import Tick
from matplotlib.figure import Figure
from matplotlib.font_manager import font_scalings
from matplotlib.text import Text
from matplotlib.ticker import LogFormatter, ScalarFormatter

from .paper_style import DEFAULT, LEAST_FONT_SIZE, PaperStyle
from .plain_series import apply_palette
from .styling import current_style
from .theme import font_settings, styled_size

_LINE_SPACING = 1.2
_MADE_IN: WeakKeyDictionary[Figure, PaperStyle] = WeakKeyDictionary()


def note_styled(figure: Figure) -> None:
    """Record that the figure was made in the style in force, so that `adopt` leaves it alone."""
    _MADE_IN[figure] = current_style()


def adopt(figure: Figure) -> None:
    """Give a figure that was made elsewhere, such as by pyplot, whatever the style sets."""
    style = current_style()
    if _MADE_IN.get(figure, DEFAULT) == style:
        return
    texts = figure.findobj(Text)
    if style.sets("font"):
        settings = font_settings(style)
        for text in texts:
            text.set_fontfamily(settings["font.family"])
            text.set_math_fontfamily(settings["mathtext.fontset"])
    if style.sets("font_size") and texts:
        factor = style.font_size / statistics.median(_size(text) for text in texts)
        for text in texts:
            text.set_fontsize(factor * _size(text))
    apply_palette(figure)

    old_width, old_height = figure.get_size_inches()
    width, height = styled_size(old_width, old_height)
    if (width, height) != (old_width, old_height):
        figure.set_size_inches(width, height * min(1, width / old_width))
        if figure.get_layout_engine() is None:
            figure.set_layout_engine("tight")
    note_styled(figure)


def settle_text(figure: Figure) -> None:
    """Make the figure's text legible. Whatever measures that text calls this first."""
    style = current_style()
    small = DEFAULT.font_size * font_scalings["small"]
    for text in figure.findobj(Text):
        size = _size(text)
        # Without a style, a smaller size than labkit's least is the user's own wish.
        if size < LEAST_FONT_SIZE and (style != DEFAULT or math.isclose(size, small)):
            text.set_fontsize(LEAST_FONT_SIZE)
        if style.font != DEFAULT.font and ("\n" in text.get_text() or text.get_wrap()):
            text.set_linespacing(_LINE_SPACING)  # STIX asks for half a line between two lines
    # The theme takes text literally, but matplotlib writes its powers of ten as mathematics.
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        texts = []
        if isinstance(axis.get_major_formatter(), LogFormatter | ScalarFormatter):
            texts += [axis.get_offset_text(), *_labels_of(axis.get_major_ticks())]
        if isinstance(axis.get_minor_formatter(), LogFormatter):
            texts += _labels_of(axis.get_minor_ticks())
        for text in texts:
            text.set_parse_math(True)


def _size(text: Text) -> float:
    return text.get_fontproperties().get_size_in_points()


def _labels_of(ticks: list[Tick]) -> list[Text]:
    return [label for tick in ticks for label in (tick.label1, tick.label2)]
