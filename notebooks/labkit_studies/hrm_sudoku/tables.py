"""The tables of `hrm_sudoku`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pandas as pd

from labkit.report import listed, paragraph, series_label

from .mix import ALL
from .results import Results, percent

_RANKS = {50: "Median (ms)", 90: "90% (ms)", 99: "99% (ms)"}


def captioned(results: Results) -> Iterator[tuple[str, pd.DataFrame, str]]:
    """Yield the name, the contents and the caption of each table for which the run has rows."""
    makers = {
        "summary": _summary,
        "accuracy": _accuracy,
        "latency": _latency,
        "thresholds": _thresholds,
        "exact_solver": _exact_solver,
    }
    for name, make in makers.items():
        table, caption = make(results)
        if len(table):
            yield name, table, paragraph(caption, results.setting)


def _summary(results: Results) -> tuple[pd.DataFrame, str]:
    table = pd.DataFrame(
        {
            "Variant": results.label(name),
            "Batch": results.value("best_batch_size", name),
            "Steps": results.value("mean_steps", name),
            "Puzzles/s": results.value("throughput", name),
            "Over halting": results.over_halting(name).value,
            "Over fixed": 1.0 if name == results.peer else results.value("speedup", name),
            "Solved (%)": results.solved("accuracy", name),
            "Energy (mJ)": 1e3 * results.value("energy", name),
        }
        for name in results.timed
    )
    caption = (
        "Each variant at its best batch size, timed warm by the wall clock. Steps and energy are "
        "means for one puzzle, and the accuracy has its 95% interval. The two ratios are the "
        f"speed over {results.phrase(results.halting_peer)}, and over "
        f"{results.phrase(results.peer)}."
    )
    return table.dropna(axis="columns", how="all"), caption


def _accuracy(results: Results) -> tuple[pd.DataFrame, str]:
    """A row for each grade and variant, so that the table is as wide for any number of grades."""
    rows: list[dict[str, Any]] = []
    for grade in [*results.grades, ALL, *results.extra_grades]:
        for name in (results.peer, results.halting_peer, "tiered", "early_exit"):
            if solved := results.solved("accuracy", name, grade):
                rows.append(
                    {
                        "Grade": series_label(grade),
                        "Variant": results.label(name),
                        "Solved (%)": solved,
                        "Steps": results.value("mean_steps", name, grade),
                    }
                )
    count = results.run.rows("accuracy", grade=results.grades)["n"].max()  # the same for each grade
    caption = paragraph(
        "The share of the test puzzles that is solved exactly, with its 95% interval, and the "
        f"mean number of steps that a puzzle takes. Each grade has {count:,.0f} puzzles.",
        results.step_limit(),
    )
    extra = results.run.values("accuracy", "grade", "n", variant="early_exit")
    counts = [f"{series_label(g)} has {extra[g]:,.0f}" for g in results.extra_grades if g in extra]
    if counts:
        caption += f" Of the extra grades, which are not in all, {listed(counts)}."
    return pd.DataFrame(rows), caption


def _exact_solver(results: Results) -> tuple[pd.DataFrame, str]:
    speeds = results.run.rows("solver_throughput")
    table = pd.DataFrame(
        {
            "Grade": series_label(grade),
            "Solver": "exact search" if name == "exact" else results.label(name),
            "Puzzles/s": results.value("solver_throughput", name, grade),
            "Solved (%)": results.solved("solver_accuracy", name, grade),
        }
        for grade, name in zip(speeds.get("grade", []), speeds["variant"], strict=True)
    )
    if table.empty:
        return table, ""
    caption = paragraph(
        "The model beside labkit's exact solver, on one pass over the same puzzles, by the wall "
        "clock. Unless the run sets a limit on steps, the model has its own. Ranges are 95% "
        "intervals.",
        results.solver_note(),
        results.extra_note(),
    )
    return table, caption


def _latency(results: Results) -> tuple[pd.DataFrame, str]:
    names = [results.peer, results.halting_peer, "early_exit"]
    columns = {}
    for rank, header in _RANKS.items():
        waits_us = results.run.values(f"latency_p{rank}", ["variant", "batch_size"], variant=names)
        columns[header] = waits_us / 1e3
    table = pd.DataFrame(columns).sort_index().rename(index=results.label, level="variant")
    caption = (
        "Percentiles of the wall-clock time from a puzzle's taking a slot to its result, in one "
        "warm run at each batch size."
    )
    return table.rename_axis(["Variant", "Batch"]), caption


def _thresholds(results: Results) -> tuple[pd.DataFrame, str]:
    metrics = ["threshold_steps", "threshold_throughput", "threshold_accuracy"]
    table = results.side_by_side(metrics, "threshold")
    table["threshold_accuracy"] = table["threshold_accuracy"].map(percent)
    table = table.set_axis(["Steps", "Puzzles/s", "Solved (%)"], axis=1).rename_axis("Threshold")
    caption = (
        f"The mean steps, the throughput and the accuracy of {results.phrase('early_exit')}, as "
        "the Q logit at which a puzzle halts is moved."
    )
    return table, caption
