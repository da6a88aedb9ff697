"""A user's own functions, which a study races against its built-in variants."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import Refused, is_number, suggestion
from ..paths import workbook_around
from .import_path import command_folder
from .user_files import load_files

if TYPE_CHECKING:
    from .study import Study

PARAMETER = "contestants"
WHOLE_POINT = "all"  # the variant of a row that says why a whole point failed


@dataclass(frozen=True)
class Contestant:
    """A function from a user's file.

    Attributes:
        name: Its variant in the rows. That is the function's name, after the file's and then the
            folder's where that is needed to tell it from another.
        function: The function itself.
        tolerance: The function's attribute `tolerance`, or None if it has none. It is the largest
            `relative_error` that passes, from 0 to below 1.
        file: The file that defines it.
        source_hash: The hash of that file as it was loaded, and of the user's files that it uses.
    """

    name: str
    function: Callable[..., Any]
    tolerance: float | None
    file: Path
    source_hash: str = field(default="", repr=False)


class _Entry(NamedTuple):
    file: Path
    function: str


def load_contestants(
    texts: Sequence[str] | None, reserved: Collection[str] = ()
) -> list[Contestant]:
    """Load the functions that `texts` name, each as `FILE.py:FUNCTION`, from the files as they are.

    A relative path starts from the folder where the command was typed, or from the workbook's root.
    No contestant gets one of the `reserved` names, which are those of the study's own variants.
    Bad input is `Refused`. This runs the files, so call it only while the study is measuring.
    """
    entries = list(dict.fromkeys(map(_entry, texts or ())))
    names = _distinct_names(entries, [*reserved, WHOLE_POINT])
    loaded = load_files([entry.file for entry in entries])
    contestants = []
    for name, entry in zip(names, entries, strict=True):
        module, source_hash = loaded[entry.file]
        function = _function_in(vars(module), entry)
        tolerance = checked_tolerance(name, getattr(function, "tolerance", None))
        contestants.append(Contestant(name, function, tolerance, entry.file, source_hash))
    return contestants


def track_contestants(study: Study, contestants: Sequence[Contestant]) -> None:
    """Before the first sweep: have `study` resume only while the source of `contestants` is as now.

    What counts is the source that was loaded, even if the file has been edited since.
    """
    if contestants:
        listing = "\n".join(f"{each.name} {each.source_hash}" for each in contestants)
        study.track(PARAMETER, listing.encode())


def checked_tolerance(name: str, tolerance: Any) -> float | None:
    """Return `tolerance`, which may be None. `name` says whose it is, for a refusal."""
    if tolerance is None:
        return None
    if not (is_number(tolerance) and 0 <= tolerance < 1):
        raise Refused(
            f"the tolerance of {name} is {tolerance!r}; it must be a relative error from 0 to "
            "below 1, because an output of zeros has an error of 1"
        )
    return float(tolerance)


def _entry(text: str) -> _Entry:
    path, _, function = text.rpartition(":")
    if not (path.endswith(".py") and function.isidentifier()):
        raise Refused(f"a contestant is FILE.py:FUNCTION, such as my.py:attend; not {text!r}")
    folders = [command_folder(), Path.cwd(), workbook_around(Path.cwd())]
    places = [folder / Path(path).expanduser() for folder in folders if folder]
    for place in places:
        if place.is_file():
            return _Entry(place.resolve(), function)
    tried = " or ".join(dict.fromkeys(map(str, places)))
    raise Refused(f"contestant {text}: there is no file {tried}")


def _function_in(namespace: dict[str, Any], entry: _Entry) -> Callable[..., Any]:
    if entry.function not in namespace:
        known = [name for name, value in namespace.items() if callable(value)]
        advice = suggestion(entry.function, known) if known else "it has no function at all"
        raise Refused(f"{entry.file} has no function {entry.function}; {advice}")
    function = namespace[entry.function]
    if not callable(function):
        kind = type(function).__name__
        raise Refused(f"{entry.function} in {entry.file} is of type {kind}, and not a function")
    return function


def _distinct_names(entries: Sequence[_Entry], reserved: Collection[str]) -> list[str]:
    """Name each after its function. While names clash, add the file's name, then the folder's."""
    names = [entry.function for entry in entries]
    for prefixes in ([e.file.stem for e in entries], [e.file.parent.name for e in entries]):
        for index in _clashing(names, reserved):
            names[index] = f"{prefixes[index]}_{names[index]}"
    if clashing := _clashing(names, reserved):
        file, function = entries[clashing[0]]
        raise Refused(f"{file}:{function} is named like another variant; rename the function")
    return names


def _clashing(names: Sequence[str], reserved: Collection[str]) -> list[int]:
    """The places of the names that are taken. Case and punctuation do not count, as in a macro."""

    def letters(name: str) -> str:
        return "".join(filter(str.isalnum, name.casefold()))

    counts = Counter(map(letters, [*names, *reserved]))
    return [index for index, name in enumerate(names) if counts[letters(name)] > 1]
