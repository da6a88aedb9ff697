"""A race's question, findings and headline numbers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pandas as pd

from ..results import Run
from ..results.races import EAGER_NOTE, IN_PLACE_NOTE
from ..results.rows import swept_columns
from .findings import RESOLUTION, geomean, span_of, tally
from .numbers import macro_name
from .prose import listed
from .series import series_label
from .tables import significant

_CLOCKS = {"device": "GPU time of a CUDA graph's replay", "wall": "wall time"}
_OUTCOMES = {
    "wrong": "gives a wrong result",
    "unsupported": "is unsupported",
    "out_of_memory": "runs out of memory",
    "failed": "fails",
}


def functions_of(run: Run) -> list[str]:
    """Return the functions' names. The first is the reference."""
    return list(run.record["parameters"]["functions"])


def keywords_of(run: Run) -> dict[str, str]:
    """Return the columns of the points, each with the keyword that the user gave for it."""
    keywords = run.record.get("keywords", {})
    return {name: keywords.get(name, name) for name in swept_columns(list(run.results.columns))}


def race_question(run: Run) -> str:
    names = [series_label(name) for name in functions_of(run)]
    if len(names) == 1:
        return f"How fast is {names[0]}?"
    return f"Which is {'faster' if len(names) == 2 else 'fastest'}: {listed(names, 'or')}?"


def race_findings(run: Run) -> list[str]:
    """Return the answer, and then what else a reader must know."""
    opening, *closing = race_summary(run)
    details = [*_speedups(run), *_untimed(run), *roof_sentences(run), *_errors(run)]
    return [opening, *details, *closing]


def race_summary(run: Run) -> list[str]:
    """Return the answer, and how the times were taken."""
    if run.rows("latency").empty:
        return ["No function was timed."]
    return [answer(run), f"Times are {method(run)}", *_cautions(run)]


def answer(run: Run) -> str:
    """Set the fastest function against the best of the others."""
    leads = run.rows("speedup_over_best")
    if leads.empty:
        times = run.rows("latency")
        name = series_label(times["variant"].iloc[0])
        return f"Only {name} was timed, and it takes {span_of(times['value'], unit=' µs')}."
    # One that skips the hard points must not win by its mean over the rest.
    by_function = leads.groupby("variant", sort=False)["value"]
    standings = [(len(values), geomean(values), name) for name, values in by_function]
    _points_timed, _mean_lead, winner = max(standings)
    own = leads[leads["variant"] == winner]
    peers = [series_label(name) for name in own["note"].unique()]
    peer = peers[0]
    if leads["variant"].nunique() > 2:
        peer = f"the fastest of the others ({listed(peers, 'or')})"
    ratio = span_of(own["value"], unit="×")
    sentence = f"{series_label(winner)} runs at {ratio} the speed of {peer}: it is {tally(own)}."
    is_tie = (own["low"] <= RESOLUTION).all()
    return f"No function is clearly the fastest. {sentence}" if is_tie else sentence


def method(run: Run) -> str:
    """Say what a time is, to follow "Times are"."""
    times = run.rows("latency")
    clocks = " or ".join(_CLOCKS[clock] for clock in times["clock"].unique())
    caches = " or ".join(times["cache"].unique())
    samples = span_of(times["n"])
    return f"medians of {samples} interleaved samples of {clocks}, with {caches} caches."


def roof_sentences(run: Run) -> Iterator[str]:
    shares = run.rows("share_of_roof")
    if shares.empty:
        return
    reached = [
        f"{series_label(name)} reaches {span_of(values, 100, '%')}"
        for name, values in shares.groupby("variant", sort=False)["value"]
    ]
    roof = listed(shares["note"].unique(), "or")
    yield f"Of the roof, which is set by {roof}, {listed(reached)}."
    if (shares["low"] > RESOLUTION).any():
        yield (
            "A share above 100% means that the stated work is more than a call does, that its "
            "data stays in a cache, or that the roof is too low."
        )


def race_numbers(run: Run) -> dict[str, Any]:
    """Each function's geometric means and extremes over the points, and its largest error."""
    numbers: dict[str, Any] = {}
    names = functions_of(run)
    macros = [macro_name(name).lower() for name in names]
    if "" in macros or len(set(macros)) < len(macros):  # TeX could not tell them apart
        keys = [f"function_{place}" for place in range(1, len(names) + 1)]
    else:
        keys = names
    for key, name in zip(keys, names, strict=True):
        for metric in ("speedup", "speedup_over_best"):
            if len(ratios := run.rows(metric, variant=name)["value"]):
                numbers[f"{key}_{metric}"] = geomean(ratios)
                numbers[f"{key}_{metric}_min"] = ratios.min()
                numbers[f"{key}_{metric}_max"] = ratios.max()
        shares = run.rows("share_of_roof", variant=name)["value"]
        numbers[f"{key}_roof_percent_max"] = 100 * shares.max()
        numbers[f"{key}_error_max"] = run.rows("error", variant=name)["value"].max()
    return numbers


def _speedups(run: Run) -> Iterator[str]:
    """With two functions, the answer has said it all."""
    speedups = run.rows("speedup")
    if speedups["variant"].nunique() < 2:
        return
    first = series_label(functions_of(run)[0])
    for name, own in speedups.groupby("variant", sort=False):
        ratio = span_of(own["value"], unit="×")
        yield f"{series_label(name)} runs at {ratio} the speed of {first}: it is {tally(own)}."


def _untimed(run: Run) -> Iterator[str]:
    rows = run.results
    missing = rows[rows["metric"].isin(["latency", "point"]) & (rows["status"] != "ok")]
    for (name, status), own in missing.groupby(["variant", "status"], sort=False):
        subject = series_label(name) if name in functions_of(run) else "The whole race"
        yield f"{subject} {_OUTCOMES[status]} at {_points(run, own)}, so it is not timed there."


def _errors(run: Run) -> Iterator[str]:
    first, *others = functions_of(run)
    worst = []
    for name in others:
        if len(errors := run.rows("error", variant=name)):
            row = errors.loc[errors["value"].idxmax()]
            worst.append(f"{significant(row['value'], 2)} for {series_label(name)} ({row['note']})")
    if worst:
        yield f"Against {series_label(first)}, the largest relative error is {listed(worst)}."


def _cautions(run: Run) -> Iterator[str]:
    times = run.rows("latency")
    consequences = {
        EAGER_NOTE: "so the wall clock times every function there, with the cost of launching",
        IN_PLACE_NOTE: "so they are put back before every sample, outside the timing",
    }
    for note, consequence in consequences.items():
        noted = times[times["note"].str.contains(note, regex=False)]
        for name, own in noted.groupby("variant", sort=False):
            yield f"{series_label(name)} {note} at {_points(run, own)}, {consequence}."
    if len(short := times[times["note"].str.contains("overhead-bound")]):
        yield (
            f"At {_points(run, short)}, a sample is so short that the clock's own cost of a few "
            "microseconds shows, and draws the ratios towards 1."
        )


def _points(run: Run, rows: pd.DataFrame) -> str:
    """Count the points of `rows`, as in `2 of 5 points`."""
    columns = ["suite", *keywords_of(run)]
    count, total = (len(table.drop_duplicates(columns)) for table in (rows, run.results))
    if count < total:
        return f"{count} of {total} points"
    return {1: "the one point", 2: "both points"}.get(total, f"all {total} points")
