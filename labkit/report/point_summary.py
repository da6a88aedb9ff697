"""Say in words what one measured point gave, and on what model."""

from __future__ import annotations

from collections.abc import Mapping

from ..results import Run
from ..results.rows import point_cell
from .tables import significant
from .view import UNITS, cells, choices, gap_lines, narrowed, sweep_columns

_SAID_ELSEWHERE = ("preset", "device", "seed")


def setting_line(run: Run, suite: str) -> str:
    """The last point of a suite, and the parameters that it was measured with."""
    point, settings = _point(run, suite), _settings(run, suite)
    line = f"The point is {_listed(point) or suite}, in preset {run.record['preset']}"
    return f"{line}, with {_listed(settings)}." if settings else f"{line}."


def point_summary(run: Run, suite: str, metric: str, earlier: Run) -> list[str]:
    """The values of `metric`, what they were measured on, and how the `earlier` run differs."""
    rows = narrowed(run.results, "suite", suite)
    values = [
        f"{row.variant} {significant(row.value)} {UNITS.get(row.unit, row.unit)}".strip()
        for row in rows[rows["metric"] == metric].dropna(subset="value").itertuples()
    ]
    if values:
        lines = [f"{metric}: {', '.join(values)}."]
    else:
        lines = [f"This point has no value of {metric} on this machine.", *gap_lines(rows)]
    lines.append(setting_line(run, suite))

    settings, before = _settings(run, suite), _single_values(earlier)
    shared = [name for name in settings if name in before]
    differing = {name: before[name] for name in shared if before[name] != settings[name]}
    if differing:
        lines.append(f"The run that was on screen had other settings: {_listed(differing)}.")
    return lines


def _point(run: Run, suite: str) -> dict[str, str]:
    rows = run.results[cells(run.results, "suite").str.lower() == suite.lower()]
    return {name: choices(rows.tail(1), name)[0] for name in sweep_columns(rows)}


def _settings(run: Run, suite: str) -> dict[str, str]:
    """The parameters that the point does not replace, with the model first."""
    point, values = _point(run, suite), _single_values(run)
    if any(values.get(name, value) != value for name, value in point.items()):
        values.pop("model", None)  # the point has sizes of its own, in place of that model's
    names = sorted(values, key=lambda name: name != "model")
    return {name: values[name] for name in names if name not in point}


def _single_values(run: Run) -> dict[str, str]:
    """A list is left out, since it is a grid, and so is a hash, which tells a reader nothing."""
    return {
        name: point_cell(value)
        for name, value in run.record["parameters"].items()
        if isinstance(value, str | int | float)
        and name not in _SAID_ELSEWHERE
        and not name.endswith("_hash")
    }


def _listed(values: Mapping[str, str]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())
