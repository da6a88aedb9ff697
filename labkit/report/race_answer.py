"""Who wins a race, and what a reader must be told in the same breath."""

from __future__ import annotations

from collections.abc import Iterator

import pandas as pd

from ..results import Run
from .findings import RESOLUTION, geomean, span_of, tally
from .prose import listed, paragraph
from .race_results import at_points_of, functions_of, point_columns, point_count, where
from .series import series_label
from .tables import significant

_OUTCOMES = {
    "wrong": "gives a wrong result",
    "unsupported": "is unsupported",
    "out_of_memory": "runs out of memory",
    "failed": "fails",
}


def answer(run: Run) -> str:
    """Say who leads where, who was not timed, and who was let off the usual tolerance."""
    return paragraph(*_leaders(run), *caveats(run))


def caveats(run: Run) -> list[str]:
    return [*_untimed(run), *_own_tolerances(run)]


def comparison(run: Run, ratios: pd.DataFrame, peer: str) -> str:
    """Put one function's speed-ups over `peer` into a sentence."""
    name = ratios["variant"].iloc[0]
    claim = f"{series_label(name)} runs at {span_of(ratios['value'], unit='×')} the speed of {peer}"
    total = point_count(run, run.results)
    if len(ratios) < total:
        is_sometimes_alone = len(run.rows("latency", variant=name)) > len(ratios)
        reason = "it has a rival" if is_sometimes_alone else "it ran"
        claim += f" at the {len(ratios)} of {total} points where {reason}"
    return f"{claim}: it is {tally(ratios)}."


def _leaders(run: Run) -> Iterator[str]:
    """Set the function that leads most often against the best of the others."""
    times, leads = run.rows("latency"), run.rows("speedup_over_best")
    if times.empty:
        yield "No function was timed."
        return
    if leads.empty:
        for name, own in times.groupby("variant", sort=False):
            yield f"{series_label(name)} takes {span_of(own['value'], unit=' µs')}, with no rival."
        return
    own = max((rows for _, rows in leads.groupby("variant", sort=False)), key=_standing)
    peer = listed(map(series_label, own["note"].unique()), "or")
    if leads["variant"].nunique() > 2:
        peer = f"the fastest of the others ({peer})"
    if not (own["low"] > RESOLUTION).any():
        yield "No function is clearly the fastest."
    yield comparison(run, own, peer)

    not_beaten = own[~(own["high"] < 1 / RESOLUTION)]
    fastest = times.sort_values("value").drop_duplicates(point_columns(run)).sort_index()
    elsewhere = fastest[~at_points_of(run, fastest, not_beaten)]
    for name, rows in elsewhere.groupby("variant", sort=False):
        if name != own["variant"].iloc[0]:
            yield f"{series_label(name)} leads at {where(run, rows)}."


def _standing(leads: pd.DataFrame) -> tuple[int, int, float]:
    """Clear wins count first, then any wins, and last the mean."""
    return (leads["low"] > RESOLUTION).sum(), (leads["value"] > 1).sum(), geomean(leads["value"])


def _untimed(run: Run) -> Iterator[str]:
    """Where the reference has no result, the others were never tried, so they are not blamed."""
    names, rows = functions_of(run), run.results
    missing = rows[rows["metric"].isin(["latency", "point"]) & (rows["status"] != "ok")]
    is_reference = missing["variant"] == names[0]
    missing = missing[is_reference | ~at_points_of(run, missing, missing[is_reference])]
    for (name, status), own in missing.groupby(["variant", "status"], sort=False):
        subject = series_label(name) if name in names else "The whole race"
        effect = ", so nothing can be checked there" if name == names[0] and names[1:] else ""
        yield f"{subject} {_OUTCOMES[status]} at {where(run, own)}{effect}."


def _own_tolerances(run: Run) -> Iterator[str]:
    for name, tolerance in run.record.get("tolerances", {}).items():
        errors = run.rows("error", variant=name)["value"]
        if (error := errors[errors <= tolerance].max()) > 0:  # larger ones were called wrong
            yield (
                f"{series_label(name)} has a relative error of up to {significant(error, 2)}, "
                f"with its tolerance set to {tolerance:g}."
            )
