"""labkit's refusals, checks and warnings. They are this low so that any layer can use them."""

from __future__ import annotations

import difflib
import math
import warnings
from collections.abc import Iterable
from numbers import Real
from typing import Any

__all__ = [
    "LabkitWarning",
    "Refused",
    "Unsupported",
    "positive_number",
    "suggestion",
    "warn",
    "whole_number",
]

_MOST_LISTED = 24  # names in a message
_MISSPELT = 0.9  # how alike, by difflib's ratio, a name and a slip in typing it are


class Refused(ValueError):
    """Input that a study will not run on. It ends a run with exit status 2.

    A notebook shows the message without a traceback.
    """

    def _render_traceback_(self) -> list[str]:
        return [f"Refused: {self}"]


class Unsupported(Exception):
    """This device or library cannot run the point. The run goes on and still exits 0."""


class LabkitWarning(UserWarning):
    """A study keeps these with its run, and repeats them in its findings."""


def warn(message: str, stacklevel: int = 2) -> None:
    """Give a warning that a study keeps with its run.

    `stacklevel` counts from the caller, as it does in `warnings.warn`.
    """
    warnings.warn(message, LabkitWarning, stacklevel=stacklevel + 1)


def suggestion(word: str, known: Iterable[str]) -> str:
    """End a message about an unknown `word` with what was probably meant, or with the choices."""
    names = {name.casefold(): name for name in known}
    typed = word.casefold()
    if len(names) <= _MOST_LISTED:
        if near := difflib.get_close_matches(typed, names, n=1):
            return f"did you mean {names[near[0]]}?"
        return f"the choices are {', '.join(names.values())}"
    containing = [name for name in names if typed in name]
    alike = difflib.get_close_matches(typed, names, n=2, cutoff=_MISSPELT)
    if len(alike) == 1 and set(containing) <= set(alike):
        return f"did you mean {names[alike[0]]}?"
    near = difflib.get_close_matches(typed, names, n=3, cutoff=0)
    nearest = list(dict.fromkeys(containing[:8] + near))[:8]
    return f"the nearest are {', '.join(names[name] for name in nearest)}"


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """Return `value` as an int, or raise a `ValueError` that names it. A bool is no number."""
    if not (is_number(value) and least <= value < 2**31 and value == int(value)):
        raise ValueError(
            f"{name} is {value!r}; it must be a whole number from {least}, below 2**31"
        )
    return int(value)


def positive_number(name: str, value: Any) -> float:
    """Return `value` as a float, or raise a `ValueError` that names it."""
    if not (is_number(value) and 0 < value < math.inf):
        raise ValueError(f"{name} is {value!r}; it must be a finite number above 0")
    return float(value)


def is_number(value: Any) -> bool:
    """Whether it is a real number. A bool is none."""
    return isinstance(value, Real) and not isinstance(value, bool)
