"""The style in force, and a record of which of its names for series the figures have had."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import suggestion, warn
from .paper_style import DEFAULT, PaperStyle, load_style

_VERBS = {"rename": "renames", "drop": "drops", "colors": "colours"}


@dataclass
class Styling:
    """One use of a style."""

    style: PaperStyle
    # Under each of the style's keys for series, every name that was looked up there.
    asked: dict[str, set[str]] = field(default_factory=lambda: {key: set() for key in _VERBS})
    words: dict[str, str] = field(default_factory=dict)  # the latest for each code name
    new_names: set[str] = field(default_factory=set)  # that `series_label` has given out

    def entry(self, key: str, name: str) -> str | None:
        """Return what the style's `key` calls this series: its code name, its words, or nothing."""
        names = [name, self.words.get(name, name)]
        names = [" ".join(each.split()) for each in names]  # a label may have been wrapped
        self.asked[key].update(names)
        if key == "colors":
            names += [self.style.rename[each] for each in names if each in self.style.rename]
            self.asked[key].update(names)
        return next((each for each in names if each in getattr(self.style, key)), None)

    def add_asked(self, asked: dict[str, set[str]]) -> None:
        """Count the names of figures that another process drew."""
        for key, names in asked.items():
            self.asked[key].update(names)

    def unused(self) -> list[str]:
        """Say which of the style's names for series had no effect."""
        messages = []
        for key, verb in _VERBS.items():
            known = self.asked[key] | (self.asked["drop"] & set(self.style.drop))
            for name in getattr(self.style, key):
                if name not in known:
                    message = f"the style {self.style.name} {verb} {name!r}"
                    message += ", but no figure has such a series"
                    hint = f"; {suggestion(name, sorted(known))}" if known else ""
                    messages.append(message + hint)
        return messages


_current = Styling(DEFAULT)


def current_styling() -> Styling:
    return _current


def current_style() -> PaperStyle:
    """Return the style in force. Outside `styled`, and without `--style`, it is the default one."""
    return _current.style


def put_in_force(style: PaperStyle) -> Styling:
    """Use `style` from now on, in a process that draws for another."""
    global _current
    _current = Styling(style)
    return _current


@contextlib.contextmanager
def styled(
    style: str | Path | PaperStyle, say: Callable[[str], object] = warn
) -> Iterator[PaperStyle]:
    """Draw and save in a style: `with styled("neurips"):`.

    Args:
        style: The name of a shipped style, the path of a YAML file, or a `PaperStyle`.
        say: Is told, at the end, of each series that the style names and no figure had.
    """
    global _current
    before = _current
    styling = put_in_force(style if isinstance(style, PaperStyle) else load_style(style))
    try:
        yield styling.style
    finally:
        _current = before
    for message in styling.unused():
        say(message)
