"""Rename, drop and colour the series of a finished figure, such as those of `plot(label=...)`.

A series is found by its label. What has no label but has the series' colour, such as an error
band, belongs to it too.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from weakref import WeakSet

import matplotlib as mpl
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import Collection
from matplotlib.colors import to_hex, to_rgb, to_rgba_array
from matplotlib.container import Container
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.offsetbox import HPacker, PackerBase, TextArea
from matplotlib.patches import Patch
from matplotlib.text import Text

from .series import nth_style, own_color
from .styling import current_style, current_styling

Series = dict[str, list[Artist]]  # by label

_RENAMED: WeakSet[Any] = WeakSet()  # or a style that swaps two names would swap them back


def restyle_series(figure: Figure) -> None:
    """Do to the figure what the style in force says of its series."""
    style = current_style()
    if style.drop or style.colors:
        series = _series_of(figure)
        for label, artists in series.items():
            if color := own_color(label):
                _paint(artists, {_color_of(artists[0]): color})
        _drop(figure, series)
    if style.rename:
        _rename(figure)


def apply_palette(figure: Figure) -> None:
    """Replace the colours that matplotlib's cycle gave out with the style's palette."""
    if current_style().palette:
        cycle = mpl.rcParams["axes.prop_cycle"].by_key().get("color", [])
        new = {to_hex(color): nth_style(index).color for index, color in enumerate(cycle)}
        _paint(figure.findobj(lambda artist: not isinstance(artist, Text)), new)


def _series_of(figure: Figure) -> Series:
    """Return all that is drawn for each label. The first artist of each has the series' colour."""
    labelled = {axes: _labelled(axes) for axes in figure.axes}
    in_figure: Series = {}
    for own in labelled.values():
        in_figure = _joined(in_figure, own)
    for legend in figure.findobj(Legend):
        in_figure = _joined(in_figure, _keys_of(legend))

    series = in_figure
    claimed = {artist for artists in in_figure.values() for artist in artists}
    for axes, own in labelled.items():
        unlabelled = [artist for artist in _marks(axes) if artist not in claimed]
        own_legend = axes.get_legend()
        owners = _owners(_joined(own, _keys_of(own_legend) if own_legend else {}))
        shared = _owners(in_figure)
        if not owners and len(shared.keys() & set(map(_color_of, unlabelled))) > 1:
            owners = shared  # this panel repeats the series that another one labels
        for artist in unlabelled:
            if label := owners.get(_color_of(artist)):
                series = _joined(series, {label: [artist]})
    return series


def _joined(first: Series, second: Series) -> Series:
    return {label: first.get(label, []) + second.get(label, []) for label in first | second}


def _labelled(axes: Axes) -> Series:
    series: Series = {}
    for handle, label in zip(*axes.get_legend_handles_labels(), strict=True):
        if parts := handle.get_children() if isinstance(handle, Container) else [handle]:
            series.setdefault(label.strip(), []).extend(parts)
    return series


def _keys_of(legend: Legend) -> Series:
    """Return the sample lines and patches that a legend shows for each label."""
    series: Series = {}
    for label, row in _rows(legend):
        series.setdefault(label, []).extend(row.findobj(_is_mark))
    return {label: artists for label, artists in series.items() if artists}


def _rows(legend: Legend) -> list[tuple[str, HPacker]]:
    """Return the legend's entries with their labels, but for those that are already restyled."""
    return [
        (child.get_text().strip(), row)
        for row in legend.findobj(HPacker)
        for child in row.get_children()
        if isinstance(child, TextArea) and row.get_visible()
        if child.get_children()[0] not in _RENAMED
    ]


def _is_mark(artist: Artist) -> bool:
    return isinstance(artist, Line2D | Patch | Collection)


def _marks(axes: Axes) -> list[Artist]:
    return [*axes.lines, *axes.patches, *axes.collections]


def _owners(series: Series) -> dict[str | None, str]:
    """Map each colour to the one label that has it. Greys also serve for reference lines."""
    colors = {label: _color_of(artists[0]) for label, artists in series.items()}
    return {
        color: label
        for label, color in colors.items()
        if color and list(colors.values()).count(color) == 1 and len(set(to_rgb(color))) > 1
    }


def _color_properties(artist: Artist) -> tuple[str, ...]:
    if isinstance(artist, Line2D):
        return ("color", "markerfacecolor", "markeredgecolor")
    return ("facecolor", "edgecolor") if _is_mark(artist) else ()


def _color_of(artist: Artist) -> str | None:
    for name in _color_properties(artist):
        colors = to_rgba_array(getattr(artist, f"get_{name}")())
        if len(colors) and colors[0, 3] > 0:
            return to_hex(colors[0])
    return None


def _paint(artists: list[Artist], new: Mapping[Any, str]) -> None:
    """Replace each colour that is a key of `new`, and keep its transparency."""
    for artist in artists:
        # All are read first, since a marker's colour may follow its line's.
        old = {name: getattr(artist, f"get_{name}")() for name in _color_properties(artist)}
        for name, value in old.items():
            colors = np.array(to_rgba_array(value))
            matches = [color for color in colors if color[3] > 0 and to_hex(color) in new]
            for color in matches:
                color[:3] = to_rgb(new[to_hex(color)])
            if matches:
                artist.set(**{name: colors if isinstance(artist, Collection) else tuple(colors[0])})


def _drop(figure: Figure, series: Series) -> None:
    styling = current_styling()
    labels = [label for label in series if label not in styling.new_names]
    dropped = [label for label in labels if styling.entry("drop", label)]
    for label in dropped:
        marks = {mark: axes for axes in figure.axes for mark in _marks(axes)}
        own = [artist for artist in series[label] if artist in marks]
        if not own:
            raise ValueError(f"{label!r} cannot be dropped: pass it as `label=` where it is drawn")
        for artist in own:
            artist.remove()
        for axes in {marks[artist] for artist in own}:
            axes.containers[:] = [each for each in axes.containers if each.get_label() != label]
            _rescale(axes)
    for legend in figure.findobj(Legend):
        for label, row in _rows(legend):
            row.set_visible(label not in dropped)
        # Matplotlib cannot lay out a box that has nothing visible in it.
        for box in legend.findobj(PackerBase):  # the inner ones come first
            if not box.get_visible_children():
                box.set_visible(False)
        if not legend.findobj(PackerBase)[-1].get_visible():
            legend.set_visible(False)


def _rescale(axes: Axes) -> None:
    axes.relim()
    for collection in axes.collections:  # which `relim` leaves out
        corners = collection.get_datalim(axes.transData).get_points()
        if np.isfinite(corners).all():
            axes.update_datalim(corners)
    axes.autoscale_view()


def _rename(figure: Figure) -> None:
    """A series may be named in a legend, beside its line, or under its bar."""
    texts = [text for legend in figure.findobj(Legend) for text in legend.get_texts()]
    # Most other text is no series' name, so it must not be looked up, and offered as a choice.
    notes = (text for axes in figure.axes for text in axes.texts)
    texts += [text for text in notes if " ".join(text.get_text().split()) in current_style().rename]
    for text in texts:
        if text not in _RENAMED:
            text.set_text(_new_name(text.get_text()))
            _RENAMED.add(text)
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        places = list(axis.get_majorticklocs())
        labels = [str(label) for label in axis.get_major_formatter().format_ticks(places)]
        renamed = [_new_name(label) for label in labels]
        if renamed != labels and axis.major not in _RENAMED:  # panels may share their ticks
            axis.set_ticks(places, renamed)
            _RENAMED.add(axis.major)


def _new_name(label: str) -> str:
    styling = current_styling()
    is_number = not any(character.isalpha() for character in label)
    is_renamed = " ".join(label.split()) in styling.new_names
    if is_renamed or (is_number and label not in styling.style.rename):
        return label
    entry = styling.entry("rename", label)
    return label if entry is None else styling.style.rename[entry]
