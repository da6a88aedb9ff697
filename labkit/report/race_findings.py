"""A race's question, findings and headline numbers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..results import Run
from ..results.races import EAGER_NOTE, IN_PLACE_NOTE
from .findings import geomean, span_of
from .numbers import macro_name
from .prose import listed
from .race_answer import answer, comparison
from .race_results import functions_of, where
from .series import series_label
from .tables import significant

_CLOCKS = {"device": "GPU time of a CUDA graph's replay", "wall": "wall time"}


def race_question(run: Run) -> str:
    names = [series_label(name) for name in functions_of(run)]
    if len(names) == 1:
        return f"How fast is {names[0]}?"
    return f"Which is {'faster' if len(names) == 2 else 'fastest'}: {listed(names, 'or')}?"


def race_findings(run: Run) -> list[str]:
    """Return the answer, and then what else a reader must know."""
    opening, *closing = race_summary(run)
    details = [*_speedups(run), *roof_sentences(run), *_errors(run)]
    return [opening, *details, *closing]


def race_summary(run: Run) -> list[str]:
    """Return the answer, how the times were taken, and what casts doubt on them."""
    if run.rows("latency").empty:
        return [answer(run)]
    return [answer(run), f"Times are {method(run)}", *_cautions(run), *above_roof(run)]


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


def above_roof(run: Run) -> Iterator[str]:
    if (run.rows("share_of_roof")["value"] > 1).any():
        yield (
            "A share of the roof is above 100%, so the shares cannot be trusted: the stated work "
            "is more than a call does, its data stays in a cache, or the roof is too low."
        )


def race_numbers(run: Run) -> dict[str, Any]:
    """Each function's geometric means and extremes over the points, and its largest error."""
    numbers: dict[str, Any] = {}
    names = functions_of(run)
    is_roof_sound = not any(above_roof(run))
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
        if is_roof_sound:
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
    for _, own in speedups.groupby("variant", sort=False):
        yield comparison(run, own, first)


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
            yield f"{series_label(name)} {note} at {where(run, own)}, {consequence}."
    if len(short := times[times["note"].str.contains("overhead-bound")]):
        yield (
            f"At {where(run, short)}, a sample is so short that the clock's own cost of a few "
            "microseconds shows, and draws the ratios towards 1."
        )
