"""The numbers that a paper can quote as macros."""

from __future__ import annotations

from typing import Any

from labkit.report import geomean
from labkit.results import Run

from .reading import (
    checks_of,
    contestants_in,
    efficiencies,
    grid_rows,
    large_calls_gb_s,
    large_race_tb_s,
    latent_heads,
    layouts_of,
    one_token,
    speedups_over_each,
    worst_error,
)
from .shapes import RACES
from .words import failures


def headline_numbers(run: Run) -> dict[str, float | str]:
    """A contestant has each of labkit's numbers too, such as `grid_speedup_of_mine`.

    One that was wrong anywhere has no speed to quote.
    """
    numbers: dict[str, float | str] = {}
    held_out = next((x for x in efficiencies(run) if x.suite == "held_out" and not x.tuned), None)
    if held_out:
        numbers["held_out_layouts"] = len(layouts_of(held_out.rows))
        for rule in ("labkit", "fa3_heuristic"):
            numbers[f"held_out_{rule}_percent"] = held_out.percents(rule).mean()
            numbers[f"held_out_{rule}_worst_percent"] = held_out.percents(rule).min()
    numbers |= _of_kernel(run, "labkit")

    for name in contestants_in(run.results):
        numbers[f"error_of_{name}"] = worst_error(run, name)
        if failed := failures(run, name):
            numbers[f"failures_of_{name}"] = failed
        if (checks_of(run, name)["status"] == "wrong").any():
            continue
        own = _of_kernel(run, name)
        if held_out:
            own["held_out_percent"] = held_out.percents(name).mean()
            own["held_out_worst_percent"] = held_out.percents(name).min()
        over_labkit = run.rows("speedup_over_labkit", suite="peers", variant=name)
        own["speedup_over_labkit"] = geomean(over_labkit["value"])
        numbers |= {f"{key}_of_{name}": value for key, value in own.items()}
    return numbers


def _of_kernel(run: Run, kernel: str) -> dict[str, float]:
    """What the run lacks is NaN, and so gets no macro."""
    on_grid = one_token(grid_rows(run, "speedup", variant=kernel))
    numbers = {"grid_speedup": geomean(on_grid["value"])}
    for metric in ("speedup", "speedup_spaced"):
        numbers[metric] = geomean(run.rows(metric, suite="peers", variant=kernel)["value"])
    gb_s = large_calls_gb_s(run, kernel)
    numbers["least_tb_per_second"] = gb_s.min() / 1e3
    numbers["most_tb_per_second"] = gb_s.max() / 1e3
    return numbers | _of_races(run, kernel)


def _of_races(run: Run, kernel: str) -> dict[str, float]:
    """Each speed-up's geometric mean and least, and the least bandwidth of large calls."""
    speedups = {
        f"unseen_{metric}": run.rows(metric, suite="unseen", variant=kernel)
        for metric in ("speedup", "speedup_spaced")
    }
    groups: dict[str, dict[str, Any]] = {"unseen": {"suite": "unseen"}, "fp8": {"suite": "fp8"}}
    for heads in latent_heads(run):
        groups[f"latent_{heads}_heads"] = {"suite": "latent", "heads": heads}
    for group, equal in groups.items():
        for peer, rows in speedups_over_each(run, kernel, **equal).items():
            speedups[f"{group}_speedup_over_{peer}"] = rows

    numbers = {}
    for name, rows in speedups.items():
        numbers[name] = geomean(rows["value"])
        numbers[f"least_{name}"] = rows["value"].min()
    for suite in RACES:
        numbers[f"least_{suite}_tb_per_second"] = large_race_tb_s(run, suite, kernel).min()
    return numbers
