"""Say in words what one measured point gave, and on what model."""

from __future__ import annotations

from collections.abc import Mapping

from ..results import Run
from ..results.rows import point_cell
from .tables import UNITS, significant
from .view import View, first_point, gap_lines, narrowed

_SAID_ELSEWHERE = ("preset", "device", "seed")


def point_summary(run: Run, earlier: View) -> list[str]:
    """The values of the `earlier` view's metric in `run`, their setting, and how the two differ."""
    metric = earlier.metric
    rows = narrowed(run.results, "suite", earlier.suite)
    values = [
        f"{row.variant} {significant(row.value)} {UNITS.get(row.unit, row.unit)}".strip()
        for row in rows[rows["metric"] == metric].dropna(subset="value").itertuples()
    ]
    if values:
        lines = [f"{metric}: {', '.join(values)}."]
    else:
        lines = [f"This point has no value of {metric} on this machine.", *gap_lines(rows)]

    point = first_point(rows)
    settings = _settings(run, point)
    setting = f"The point is {_listed(point) or earlier.suite}, in preset {run.record['preset']}"
    lines.append(f"{setting}, with {_listed(settings)}." if settings else f"{setting}.")

    earlier_point = first_point(earlier.rows)
    before = earlier_point | _settings(earlier.run, earlier_point)
    now = point | settings
    differing = {name: value for name, value in before.items() if now.get(name, value) != value}
    if differing:
        lines.append(f"What was on screen differs: it had {_listed(differing)}.")
    return lines


def _settings(run: Run, point: Mapping[str, str]) -> dict[str, str]:
    """The parameters that the point does not replace, with the model first."""
    values = _single_values(run)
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
