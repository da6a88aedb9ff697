"""Read what a notebook's cells assign and what they save, without running them."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from ..errors import Refused
from .parameters import check_names

_INJECTED = "# Parameters\n"  # how papermill starts the cell that it adds
LOST_TAG = "the notebook needs exactly one cell tagged `parameters`, or its defaults would win"


def assigned_names(source: str) -> list[str]:
    """The names that a cell assigns at its top level. A cell that is not Python assigns none."""
    return [name for name, _ in _assignments(source)]


def is_set(source: str, name: str) -> bool:
    """Whether a parameters cell leaves `name` at anything but None."""
    value = dict(_assignments(source)).get(name)
    return value is not None and ast.unparse(value) != "None"


def with_values(source: str, values: Mapping[str, str]) -> str:
    """Rewrite a parameters cell, so that it sets these texts and leaves all else at None."""
    lines = source.encode().splitlines(keepends=True)  # `ast` counts a line's bytes
    names = {value: name for name, value in _assignments(source) if value is not None}
    for value, name in reversed(names.items()):
        assert value.end_lineno is not None
        before = lines[value.lineno - 1][: value.col_offset]
        after = lines[value.end_lineno - 1][value.end_col_offset :]
        literal = json.dumps(values[name]) if name in values else "None"
        lines[value.lineno - 1 : value.end_lineno] = [before + literal.encode() + after]
    return b"".join(lines).decode()


def saving_cell(sources: Sequence[str], kind: str, name: str, previous: int) -> int:
    """Return the index of the cell that saves the `figure`, `table` or `findings` called `name`.

    If no cell quotes the name, one computes it. That is taken to be the cell with the longest word
    that the name begins with, or else the first from the `previous` item's cell onwards.
    """

    def likeness(index: int) -> tuple[bool, bool, int, bool]:
        source = sources[index]
        quoted = re.findall(rf'save_{kind}\(\s*(?:"([^"]*)")?', source)  # empty if it is computed
        computes_names = not quoted or "" in quoted
        words = re.findall(r"\w*[^\W_]", source)
        lengths = [len(word) for word in words if f"{name}_".startswith(f"{word}_")]
        return name in quoted, computes_names, max(lengths, default=0), index >= previous

    return max(_calling_cells(sources, f"save_{kind}"), key=likeness, default=len(sources) - 1)


def check_injected(history: Sequence[str], known: Collection[str]) -> None:
    """Refuse what plain papermill lets through: an unknown name, or values injected too early.

    `history` holds the cells that have run. Where no cell is tagged, papermill puts its own cell
    first, and the notebook's defaults then replace the user's values.
    """
    injected = [index for index, cell in enumerate(history) if cell.startswith(_INJECTED)]
    if not injected:
        return
    index = injected[-1]
    check_names(assigned_names(history[index]), known)
    sets_defaults = [set(known) <= set(assigned_names(cell)) for cell in history]
    if any(sets_defaults[index + 1 :]) and not any(sets_defaults[:index]):
        raise Refused(LOST_TAG)


def _statements(source: str) -> list[ast.stmt]:
    try:
        return ast.parse(source).body
    except SyntaxError:
        return []


def _assignments(source: str) -> Iterator[tuple[str, ast.expr | None]]:
    """Each name that is assigned at the top level, with its value."""
    for statement in _statements(source):
        if isinstance(statement, ast.Assign):
            targets = statement.targets
        elif isinstance(statement, ast.AnnAssign):
            targets = [statement.target]
        else:
            continue
        for target in targets:
            if isinstance(target, ast.Name):
                yield target.id, statement.value


def _calling_cells(sources: Sequence[str], function: str) -> Iterator[int]:
    """The cells that call `function`, themselves or through a function of the notebook's."""
    callers = {function}
    for index, source in enumerate(sources):
        for statement in _statements(source):
            if callers.isdisjoint(re.findall(r"(\w+)\(", ast.unparse(statement))):
                continue
            if isinstance(statement, ast.FunctionDef):
                callers.add(statement.name)
            else:
                yield index
