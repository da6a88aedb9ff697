"""Styles for series that have an order of their own, such as models, precisions or devices."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from .series import Style, Words, nth_style, own_color, style_of


def ordered_styles(
    names: Iterable[str], words: Words = None, fixed: Mapping[str, Style] | None = None
) -> dict[str, Style]:
    """Give the series the palette's colours and markers in turn, as `nth_style` does.

    A colour that the paper's style gives to a series by name comes first.

    Args:
        names: All the series, in order. With the dropped ones among them, dropping one leaves the
            others' colours as they were.
        words: What each name is called.
        fixed: The styles of series that stand apart, such as a baseline in grey.
    """
    styles = {}
    for index, name in enumerate(names):
        usual = (fixed or {}).get(name, nth_style(index))
        named = style_of(name, words).color
        styles[name] = Style(named if own_color(name) else usual.color, usual.marker)
    return styles
