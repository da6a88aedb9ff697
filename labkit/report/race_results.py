"""A race's functions and points, and the part of its rows that a figure draws."""

from __future__ import annotations

from dataclasses import replace

import pandas as pd

from ..results import Run
from ..results.rows import swept_columns
from .prose import listed
from .series import shown_series

_MOST_POINTS_NAMED = 2  # more are counted


def functions_of(run: Run) -> list[str]:
    """Return the functions' names. The first is the reference."""
    return list(run.record["parameters"]["functions"])


def keywords_of(run: Run) -> dict[str, str]:
    """Return the columns of the points, each with the keyword that the user gave for it."""
    keywords = run.record.get("keywords", {})
    return {name: keywords.get(name, name) for name in swept_columns(list(run.results.columns))}


def varying(run: Run) -> dict[str, str]:
    """Return the columns in which the points differ, with their keywords."""
    differs = run.results.nunique(dropna=False) > 1
    return {column: word for column, word in keywords_of(run).items() if differs[column]}


def dimensions(run: Run) -> dict[str, str]:
    """As `varying`, but columns that are always equal count as one, such as `M = N = K`."""
    found: dict[str, str] = {}
    for column, word in varying(run).items():
        twin = next((x for x in found if run.results[x].equals(run.results[column])), None)
        if twin is None:
            found[column] = word
        else:
            found[twin] += f" = {word}"
    return found


def point_columns(run: Run) -> list[str]:
    return ["suite", *keywords_of(run)]


def at_points_of(run: Run, rows: pd.DataFrame, others: pd.DataFrame) -> pd.Series:
    """Whether each of `rows` is at a point that `others` has too."""
    points = others[point_columns(run)].drop_duplicates()
    matched = rows.merge(points, how="left", indicator=True)["_merge"] == "both"
    return matched.set_axis(rows.index)


def point_count(run: Run, rows: pd.DataFrame) -> int:
    return len(rows.drop_duplicates(point_columns(run)))


def assignments(keywords: dict[str, str], row: pd.Series) -> str:
    return ", ".join(f"{word} = {row[column]}" for column, word in keywords.items())


def where(run: Run, rows: pd.DataFrame) -> str:
    """Name the points of `rows`, as in `size = 1024`, or count them, as in `3 of 5 points`."""
    count, total = point_count(run, rows), point_count(run, run.results)
    if count == total:
        return {1: "the one point", 2: "both points"}.get(total, f"all {total} points")
    if count > _MOST_POINTS_NAMED:
        return f"{count} of {total} points"
    points = rows.drop_duplicates(point_columns(run))
    return listed(assignments(dimensions(run), row) for _, row in points.iterrows())


def as_drawn(run: Run) -> Run:
    """Return the race without the values of the functions that the style drops."""
    names = functions_of(run)
    dropped = set(names) - set(shown_series(names))
    rows = run.results[~run.results["variant"].isin(dropped)]
    is_stale = (rows["metric"] == "speedup_over_best") & rows["note"].isin(dropped)
    drawn = replace(run, results=rows[~is_stale])
    leads = [_lead(drawn, rows.loc[[index]]) for index in rows.index[is_stale]]
    return replace(run, results=pd.concat([drawn.results, *leads]).sort_index())


def _lead(run: Run, stale: pd.DataFrame) -> pd.DataFrame:
    """Take a row of `speedup_over_best` again, over the fastest function that `run` still has.

    The interval pairs the far ends of the two latencies', so it errs on the wide side.
    """
    times = run.rows("latency")
    times = times[at_points_of(run, times, stale)].set_index("variant")
    name = stale["variant"].iloc[0]
    own, others = times.loc[name], times.drop(index=name)
    if others.empty:
        return stale.iloc[:0]
    peer = others.sort_values("value").iloc[0]
    return stale.assign(
        value=peer["value"] / own["value"],
        low=peer["low"] / own["high"],
        high=peer["high"] / own["low"],
        note=peer.name,
    )
