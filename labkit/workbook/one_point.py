"""Measure one point of a study, on or off its grid, with the study's own code."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..report.tables import significant
from ..results import read_run
from ..results.rows import FAULTS, SOURCE
from ..study.catalog import Notebook
from ..study.endings import Ended
from ..study.parameters import Param, Refused, suggestion
from ..study.spread.coordinator import Points, execute_spread
from ..study.spread.process import OneWorker


def measure_one(
    notebook: Notebook, parameters: Mapping[str, Any], out: Path, suite: str,
    typed: Mapping[str, str],
) -> None:  # fmt: skip
    """Prints the rows, and then the run's folder. Suites that this one needs run in full first."""
    # A model or a workload must be among the study's before it can be a point.
    named = {f"{k}s": v for k, v in typed.items() if v[:1].isalpha()}
    given = {k: v for k, v in named.items() if k in notebook.parameters} | dict(parameters)

    def choose(present: str, points: Points) -> Points | None:
        return [_point(points, typed)] if present.lower() == suite.lower() else None

    folder = execute_spread(notebook, given | {"suites": suite}, out, OneWorker(), choose)
    rows = read_run(folder).results
    rows = rows[rows["suite"].str.lower() == suite.lower()]
    for row in rows.itertuples():
        value = f"{significant(row.value)} {row.unit}" if row.status == "ok" else row.status
        print(f"{row.variant} {row.metric}: {value}" + f", {row.note}" * (row.status != "ok"))
    print(folder)
    if len(faults := rows[rows["status"].isin(FAULTS)]):
        raise Ended(f"{faults['status'].iloc[0]}: {faults['note'].iloc[0]}")


def _point(points: Points, typed: Mapping[str, str]) -> dict[str, Any]:
    point = dict(points[0])
    for name, text in typed.items():
        if name not in point:
            raise Refused(f"the suite has no column {name}; {suggestion(name, point)}")
        values = [other[name] for other in points]
        if name == SOURCE and text not in values:
            raise Refused(f"{SOURCE} says what runs, and here that is {values[0]}; leave it out")
        kind = float if any(isinstance(x, float) for x in values) else type(values[0])
        least = None if kind is str or min(values) > 0 else -float("inf")
        point[name] = Param(kind, minimum=least)._resolve(name, text, "quick")
    return point
