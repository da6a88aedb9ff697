"""The captions of the figures of `hrm_sudoku`: the finding, how to read it, and the setting."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import pandas as pd

from labkit.report import grouped, listed, paragraph, series_label

from .mix import ALL
from .results import Results, logit, percent


def example(results: Results, grade: str, is_solved: bool, q_halt: Sequence[float]) -> str:
    outcome = "is right" if is_solved else "is still wrong"
    return paragraph(
        f"The model stops on this puzzle at step {len(q_halt)}, where its grid {outcome} and its "
        f"Q logit, which says whether to halt, is {logit(q_halt[-1], '.1f')}.",
        f"The puzzle is graded {series_label(grade)}. It was chosen for halting near step 7, so "
        "it need not be typical.",
        results.setting,
    )


def accuracy_by_step(results: Results, variant: str, goes_on: bool) -> str:
    """`variant` is the one that is drawn, and `goes_on` says whether past the last step."""
    shares = results.run.values("step_accuracy", ["grade", "step", "variant"]).unstack()
    finding = ""
    overall = results.run.values("step_accuracy", "step", variant=variant, grade=ALL).sort_index()
    if len(overall):
        early = overall.index[(len(overall) - 1) // 4]
        finding = (
            f"Of the even mix, {percent(overall[early])}% are right after step {early}, and "
            f"{percent(overall.iloc[-1])}% after step {overall.index[-1]}."
        )
    agreement = ""
    if {"tiered", results.peer} <= set(shares) and results.are_shown("tiered", results.peer):
        gap = 100 * (shares["tiered"] - shares[results.peer]).abs().max()
        agreement = f"Those of {results.phrase(results.peer)} are within {gap:.1f} points."
    return paragraph(
        finding,
        f"Markers are the shares that {results.phrase(variant)} has right, with 95% intervals.",
        agreement,
        "The timed variants end at the dashed line." if goes_on else "",
        results.setting,
        results.extra_note(),
    )


def halting_steps(results: Results) -> str:
    shares = results.run.values("halting_share", "step", grade=ALL).sort_index()
    finding = ""
    if len(shares):
        finding = (
            f"The commonest halting step is {shares.idxmax()}, at {percent(shares.max())}% of the "
            f"even mix, and {percent(shares.iloc[-1])}% run on to step {shares.index[-1]}."
        )
    return paragraph(
        finding,
        f"Each marker is the share of a grade that {results.phrase('early_exit')} stops at that "
        "step, with its 95% interval.",
        results.setting,
        results.extra_note(),
    )


def batch_sizes(results: Results) -> str:
    peaks = []
    for name in ("early_exit", results.halting_peer, results.peer):
        rates = results.run.values("batch_throughput", "batch_size", variant=name)
        if len(rates) and results.are_shown(name):
            peaks.append(f"{rates.idxmax():,} for {results.phrase(name)}")
    waits_us = results.run.values("latency_p50", "batch_size", variant="early_exit").sort_index()
    wait = ""
    if len(waits_us) > 1 and results.are_shown("early_exit"):
        first, last = (
            f"{grouped(waits_us[size] / 1e3)} ms at batch {size:,}"
            for size in waits_us.index[[0, -1]]
        )
        wait = f"The median latency of {results.phrase('early_exit')} goes from {first} to {last}."
    return paragraph(
        f"Throughput peaks at batch {listed(peaks)}." if peaks else "",
        wait,
        "Each marker is one warm run, by the wall clock. Latency runs from taking a slot to the "
        "result.",
        results.setting,
    )


def tradeoff(results: Results) -> str:
    bars = steps = sweep = ""
    if results.timed:
        bars = "(a) Medians of warm runs, by the wall clock, at each best batch size."
    last = results.value("fixed_steps", results.peer)
    fewest = results.value("fixed_steps", f"{results.peer}_fewest")
    if results.timed and pd.notna(last) and results.are_shown(f"{results.peer}_fewest"):
        steps = f"Of {last:.0f} steps, {fewest:.0f} keep the accuracy."
    if results.has("threshold_throughput") and results.are_shown("early_exit"):
        sweep = f"(b) Separate runs of {results.phrase('early_exit')}, labelled by Q logit."
    return paragraph(*_gains(results), bars, steps, sweep, "Intervals are 95%.", results.setting)


def _gains(results: Results) -> Iterator[str]:
    ratio = results.over_halting("early_exit").text(".2f", "×")
    if ratio and results.are_shown("early_exit", results.halting_peer):
        yield (
            f"Against the strongest peer, {results.phrase(results.halting_peer)}, "
            f"{results.phrase('early_exit')} reaches {ratio} the throughput."
        )
    gain = results.value("speedup", results.halting_peer)
    if pd.notna(gain) and results.are_shown(results.peer, results.halting_peer):
        yield f"Halting alone gives {gain:.2f}×."
