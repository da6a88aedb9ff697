"""The captions of the figures of `hrm_sudoku`: the finding, how to read it, and the setting."""

from __future__ import annotations

from collections.abc import Sequence

import pandas as pd

from labkit.report import listed, paragraph, series_label, significant

from . import findings
from .mix import ALL
from .results import Results, logit


def example(results: Results, grade: str, is_solved: bool, q_halt: Sequence[float]) -> str:
    outcome = "is right" if is_solved else "is still wrong"
    return paragraph(
        f"The model stops on this puzzle at step {len(q_halt)}, where its grid {outcome} and its "
        f"Q logit, which says whether to halt, is {logit(q_halt[-1], '.1f')}.",
        f"The puzzle is graded {series_label(grade)}. It was chosen for halting near step 7, so "
        "it need not be typical.",
        results.setting,
    )


def accuracy_by_step(results: Results, variant: str) -> str:
    """`variant` is the one that is drawn."""
    shares = results.run.values("step_accuracy", ["grade", "step", "variant"]).unstack()
    finding = ""
    overall = results.run.values("step_accuracy", "step", variant=variant, grade=ALL).sort_index()
    if len(overall):
        early = overall.index[(len(overall) - 1) // 4]
        finding = (
            f"Of all test puzzles, {overall[early]:.1%} are right after step {early}, and "
            f"{overall.iloc[-1]:.1%} after step {overall.index[-1]}."
        )
    agreement = ""
    if {"tiered", results.peer} <= set(shares):
        gap = 100 * (shares["tiered"] - shares[results.peer]).abs().max()
        agreement = f"The baseline's curves are within {gap:.1f} percentage points of these."
    return paragraph(
        finding,
        f"Each marker is the share of a grade that {results.phrase(variant)} has right after that "
        "step, with its 95% interval.",
        agreement,
        results.setting,
    )


def halting_steps(results: Results) -> str:
    shares = results.run.values("halting_share", "step", grade=ALL).sort_index()
    finding = ""
    if len(shares):
        finding = (
            f"The commonest halting step is {shares.idxmax()}, at {shares.max():.1%} of all test "
            f"puzzles, and {shares.iloc[-1]:.1%} run on to step {shares.index[-1]}."
        )
    return paragraph(
        finding,
        f"Each marker is the share of a grade that {results.phrase('early_exit')} stops at that "
        "step, with its 95% interval.",
        results.setting,
    )


def batch_sizes(results: Results) -> str:
    peaks = []
    for name in ("early_exit", results.halting_peer, results.peer):
        rates = results.run.values("batch_throughput", "batch_size", variant=name)
        if len(rates):
            peaks.append(f"at batch {rates.idxmax():,} for {results.phrase(name)}")
    waits_us = results.run.values("latency_p50", "batch_size", variant="early_exit").sort_index()
    wait = ""
    if len(waits_us) > 1:
        first, last = (
            f"{significant(waits_us[size] / 1e3)} ms at batch {size:,}"
            for size in waits_us.index[[0, -1]]
        )
        wait = f"The median latency of {results.phrase('early_exit')} goes from {first} to {last}."
    return paragraph(
        f"Throughput is highest {listed(peaks)}." if peaks else "",
        wait,
        "Each marker is from one warm run, by the wall clock, and has no interval. Latency is the "
        "time from a puzzle's taking a slot to its result, and its markers are medians.",
        results.setting,
    )


def tradeoff(results: Results) -> str:
    bars = sweep = ""
    if results.timed:
        bars = "In (a), a bar is the median of warm runs by the wall clock, with its 95% interval."
    last = results.value("fixed_steps", results.peer)
    fewest = results.value("fixed_steps", f"{results.peer}_fewest")
    if results.timed and pd.notna(last):
        bars += f" There are {last:.0f} steps in all, and {fewest:.0f} keep the accuracy."
    if results.has("threshold_throughput"):
        sweep = (
            f"In (b), {results.phrase('early_exit')} stops at the Q logit that is written beside "
            "each marker, and the accuracy has its 95% interval."
        )
        if "early_exit" in results.timed:
            sweep += " The dashed line is its throughput in (a), which was timed apart."
    return paragraph(findings.speed(results), bars, sweep, results.setting)
