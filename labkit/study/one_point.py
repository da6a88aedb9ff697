"""Measure one point of a study, on or off its grid, with the study's own code."""

from __future__ import annotations

import dataclasses
import math
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ..bench.sweep import Measure
from ..errors import Refused, suggestion
from ..report import significant
from ..results import read_run, writer
from ..results.rows import CHOSEN, FAULTS
from ..results.values import Point
from . import context
from .catalog import Notebook
from .endings import Ended, SkipRemainingCells, abandon
from .executor import Executor, Opening, Sweep
from .parameters import Param, common_parameters
from .run_folder import RunFolder
from .shell import run_cells
from .signals import Interrupted, interruptible

# A notebook may be saved with these, and then it would not measure the point.
_UNSET = {"recorded": None, "max_seconds": None}


def measure_one(
    notebook: Notebook,
    parameters: Mapping[str, Any],
    out: Path,
    suite: str,
    typed: Mapping[str, str],
) -> None:
    """Measure a point of `suite` into `<out>/<study>/`. Print its rows, and then that folder.

    `typed` gives some of the point's columns as text. The others are those of the suite's first
    point. Suites that this one needs run in full first.
    """
    if parameters.get("recorded") is not None:
        raise Refused("recorded names a run to draw, and this measures a point; leave it unset")
    given = {**_UNSET, **parameters, **_named_parameters(notebook, typed), "suites": suite}
    overwrite = Param(bool, False).resolve("overwrite", given.get("overwrite"), "quick")
    executor = _OnePoint(suite, typed)
    try:
        if overwrite:
            # What is there stays until the point is measured, so a mistyped one erases nothing.
            with tempfile.TemporaryDirectory() as scratch:
                measured = _run(notebook, given | {"out": scratch}, executor)
                folder = out / measured.name
                with writer.locked(folder):
                    writer.copy_run(measured, folder, overwrite=True)
        else:
            folder = _run(notebook, given | {"out": str(out)}, executor)
    except Interrupted as signal:
        advice = abandon(executor.folder, "interrupted") if executor.folder else ""
        raise Ended(f"interrupted{advice}", signal.status) from None
    _print_rows(folder, suite)


def _named_parameters(notebook: Notebook, typed: Mapping[str, str]) -> dict[str, str]:
    """Pass `model=X` on to a parameter `model` or `models`, so that the study has that model."""
    own = set(notebook.parameters) - set(common_parameters([]))
    named: dict[str, str] = {}
    for column, text in typed.items():
        if text[:1].isalpha():
            named |= dict.fromkeys(own & {column, f"{column}s"}, text)
    return named


def _run(notebook: Notebook, parameters: Mapping[str, Any], executor: _OnePoint) -> Path:
    """Run the cells up to the suite's sweep, and return the run's folder."""
    context.executor = executor
    try:
        with interruptible():
            run_cells(notebook.cells, parameters, notebook.import_paths())
    except Ended as ended:
        raise Ended(f"{notebook.name}: {ended}") from None
    finally:
        context.executor = None
    if executor.folder is None or not executor.has_measured:
        raise Refused(f"{notebook.name} has no sweep of {executor.suite} to measure")
    return executor.folder


def _print_rows(folder: Path, suite: str) -> None:
    rows = read_run(folder).results
    rows = rows[rows["suite"].str.lower() == suite.lower()]
    for row in rows.itertuples():
        if row.status == "ok":
            print(f"{row.variant} {row.metric}: {significant(row.value)} {row.unit}")
        else:
            print(f"{row.variant} {row.metric}: {row.status}, {row.note}")
    print(folder)
    faults = rows[rows["status"].isin(FAULTS)]
    if not faults.empty:
        raise Ended(f"{faults['status'].iloc[0]}: {faults['note'].iloc[0]}")


class _OnePoint(Executor):
    """Replaces the points of one suite with the chosen one, and ends the notebook after it."""

    keeps_drawing = False

    def __init__(self, suite: str, typed: Mapping[str, str]) -> None:
        self.suite = suite
        self.folder: Path | None = None
        self.has_measured = False
        self._typed = typed

    def open(self, folder: Path, opening: Opening, device: torch.device) -> None:
        opening.record["files"] |= CHOSEN  # so that no whole run resumes on top of it
        super().open(folder, opening, device)
        self.folder = folder

    def sweep(self, folder: RunFolder, sweep: Sweep, measure: Measure) -> None:
        if sweep.suite.lower() != self.suite.lower():
            return super().sweep(folder, sweep, measure)
        point = _chosen_point(sweep.points, self._typed)
        super().sweep(folder, dataclasses.replace(sweep, points=[point]), measure)
        folder.list_artifacts()
        writer.mark(folder.path, "finished")
        self.has_measured = True
        raise SkipRemainingCells


def _chosen_point(points: Sequence[Point], typed: Mapping[str, str]) -> Point:
    """The first of `points` with the typed values, which take the kind that their column has."""
    point = dict(points[0])
    for column, text in typed.items():
        if column not in point:
            raise Refused(f"the suite has no column {column}; {suggestion(column, point)}")
        values: list[Any] = [other[column] for other in points]
        if isinstance(values[0], str):
            point[column] = _existing_text(column, text, list(dict.fromkeys(values)))
        else:
            kind = float if any(isinstance(value, float) for value in values) else type(values[0])
            minimum = None if min(values) > 0 else -math.inf
            point[column] = Param(kind, minimum=minimum).resolve(column, text, "quick")
    return point


def _existing_text(column: str, text: str, values: list[str]) -> str:
    """Text only labels what the study runs, so any other would give the rows a false name."""
    if text in values:
        return text
    for value in values:
        if value.lower() == text.lower():
            return value
    raise Refused(f"{column} says what runs, and here that is {' or '.join(values)}; not {text}")
