"""The study's findings, computed from its rows."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from labkit.report import listed, paragraph, significant, span_of, tally
from labkit.results import Run

from . import claims
from .reading import (
    MIB,
    Efficiencies,
    contestants_in,
    efficiencies,
    grid_rows,
    kernels_in,
    layouts_of,
    of_kernel,
    on_gpu,
    one_token,
    over_fastest_rival,
    parameters,
    several_tokens,
    tuned_on,
)
from .shapes import GRID
from .variants import CONTROLS, HEURISTICS, PEERS
from .words import (
    counted,
    error_of,
    label,
    setting,
    times_as_fast,
    tuning_note,
)


def findings(run: Run) -> list[str]:
    """The paragraphs: the answer, the two races against the peers, the contestants, the rest."""
    groups = list(efficiencies(run))
    paragraphs = [
        _answer(run, groups[0]) if groups else "",
        _one_token_race(run),
        claims.with_several_tokens(run, "labkit"),
        *(_contestant(run, name) for name in contestants_in(run.results)),
        *(_sweeps(run, group, is_answer=group is groups[0]) for group in groups),
        *_each_rival(run),
        _harder_calls(run),
        _host(run),
    ]
    for kernel in kernels_in(run.results):
        paragraphs += [_memory(run, kernel), _ragged(run, kernel), claims.paging(run, kernel)]
    paragraphs += [_repeats(run), setting(run)]
    return [text for text in paragraphs if text]


def _answer(run: Run, group: Efficiencies) -> str:
    best = run.rows("splits", variant="best")
    counts = span_of(best["value"].astype(int))
    if best["value"].nunique() == 1:
        opening = f"The best number of splits of a row is {counts} at every point that was swept."
    else:
        opening = (
            f"The best number of splits of a row depends on the shape, and runs from {counts}."
        )
    return paragraph(opening, claims.efficiency(group, "labkit"))


def _one_token_race(run: Run) -> str:
    raced = run.rows("speedup", suite=["grid", "peers"], variant="labkit")
    text = paragraph(claims.on_grid(run, "labkit"), claims.on_own_shapes(run, "labkit"))
    if not text:
        return ""
    if not tuned_on(raced).all():
        return paragraph(text, tuning_note(raced))
    return (
        f"{text} The peers were timed only on head layouts that labkit was tuned on, so no "
        "speed-up over them is held out."
    )


def _contestant(run: Run, name: str) -> str:
    """How it did, how accurate it is, and how much of the run it is missing from."""
    outcomes = of_kernel(run.results, name)
    missing = outcomes[outcomes["status"] != "ok"]
    checked = outcomes[outcomes["metric"] == "relative_error"]
    if checked.empty:
        statuses = " or ".join(missing["status"].unique()).replace("_", " ")
        return f"{label(name)} was timed at no point, because it was {statuses} at each."
    gaps = [
        f"{status.replace('_', ' ')} in {count}"
        for status, count in missing["status"].value_counts(sort=False).items()
        if count
    ]
    cases = counted(len(checked) + len(missing), "case")
    return paragraph(
        claims.on_own_shapes(run, name),
        claims.on_grid(run, name),
        claims.with_several_tokens(run, name),
        claims.over_labkit(run, name),
        error_of(run, name),
        f"Of {cases}, it was {listed(gaps)}, which its means leave out." if gaps else "",
    )


def _sweeps(run: Run, group: Efficiencies, is_answer: bool) -> str:
    """What the sweeps of one group of layouts show, less what the answer has said."""
    layouts = layouts_of(group.rows)
    best = run.rows("splits", suite=group.suite, variant="best").merge(layouts)
    others = [*claims.rules_by_strength(group)[1:], *contestants_in(group.rows)]
    reached = [
        f"{label(name)} reaches {claims.mean_and_worst(group.percents(name))}" for name in others
    ]
    sentences = []
    if not is_answer:
        sentences.append(claims.efficiency(group, "labkit"))
    if reached:
        opening = claims.where(group) if is_answer else "Of the others"
        sentences.append(f"{opening}, {', and '.join(reached)}.")
    sentences.append(f"The best count there is {span_of(best['value'].astype(int))}.")
    if on_gpu(run):
        wins = (best["note"] == "packed").sum()
        sentences.append(
            f"Packing a KV head's query heads into one tile wins at {wins} of "
            f"{counted(len(best), 'point')}."
        )
    largest, mean = (
        run.rows(metric, suite=group.suite).merge(layouts)["value"].max()
        for metric in ("split_difference_max", "split_difference_mean")
    )
    sentences.append(
        f"No count's result differs from the unsplit one by more than {largest:.2g} in any "
        f"number, or by more than {mean:.2g} on average."
    )
    return paragraph(*sentences)


def _each_rival(run: Run) -> Iterator[str]:
    """labkit over each rival on the grid, and at how many points the difference is real."""
    for tokens, pick in (("one query token", one_token), ("several query tokens", several_tokens)):
        fastest = pick(of_kernel(over_fastest_rival(run), "labkit"))
        if fastest.empty:
            continue
        sentences = [
            f"Against the fastest rival on the grid with {tokens}, {label('labkit')} is "
            f"{tally(fastest)}."
        ]
        for rival in (*PEERS, *CONTROLS):
            if len(rows := pick(grid_rows(run, f"speedup_over_{rival}", variant="labkit"))):
                sentences.append(f"It is {times_as_fast(rows, label(rival))}.")
        yield paragraph(*sentences)


def _harder_calls(run: Run) -> str:
    """The race on the chosen shapes again, with more for a call to do."""
    speedups = run.rows("speedup", suite="peers", variant="labkit")
    sentences = []
    if len(speedups):
        sentences.append(
            f"Against the best peer on the chosen shapes, {label('labkit')} is "
            f"{tally(speedups, 'shape')}."
        )
    roomy = f"When it does so in rows with room for {parameters(run).capacity:,} tokens"
    cases = {"labkit_lengths": "When it also reads lengths and row indices", "labkit_roomy": roomy}
    for variant, case in cases.items():
        if len(rows := run.rows("speedup", suite="peers", variant=variant)):
            sentences.append(f"{case}, it is {times_as_fast(rows, 'that peer')}.")
    spaced = run.rows("speedup_spaced", suite="peers")
    for kernel in kernels_in(spaced):
        speed = times_as_fast(of_kernel(spaced, kernel), "the best peer")
        sentences.append(
            f"With an ordinary kernel timed before every call, {label(kernel)} is {speed}."
        )
    return paragraph(*sentences)


def _host(run: Run) -> str:
    rows = run.rows("host_time", suite="host")
    if rows.empty:
        return ""
    names = {"labkit_lengths": f"{label('labkit')} when it reads lengths"}
    each = [
        f"{significant(row.value)} µs for {names.get(row.variant) or label(row.variant)}"
        for row in rows.itertuples()
    ]
    return f"An eager call takes the host {listed(each)}."


def _memory(run: Run, kernel: str) -> str:
    """The bandwidth, the fixed cost of a call, and the workspace."""
    sentences = [claims.bandwidth(run, kernel)]
    calls = one_token(grid_rows(run, "latency", variant=kernel))
    if on_gpu(run) and calls["bytes"].nunique() > 2:
        # The weights make it a fit of relative errors, so that the short calls count too.
        us_per_byte, fixed_us = np.polyfit(calls["bytes"], calls["value"], 1, w=1 / calls["value"])
        sentences.append(
            f"A one-token call takes about {significant(fixed_us, 2)} µs, plus its bytes at "
            f"{significant(1e-3 / us_per_byte)} GB/s."
        )
    largest = grid_rows(run, "workspace", variant=kernel).groupby("context")["value"].max() / MIB
    if len(largest):
        each = listed(f"{significant(size)} MiB at {n:,}" for n, size in largest.items())
        sentences.append(f"Its largest workspace is {each} tokens of context.")
    return paragraph(*sentences)


def _ragged(run: Run, kernel: str) -> str:
    variants = HEURISTICS if kernel == "labkit" else [kernel]
    return paragraph(*(claims.ragged(run, name) for name in variants))


def _repeats(run: Run) -> str:
    """Three suites time the same call of labkit, which shows how far a time can be trusted."""
    rows = run.rows("latency", suite=["grid", "splits", "paged"], variant="labkit")
    if rows["suite"].nunique() < 2:
        return ""
    times = rows.groupby(list(GRID))["value"]
    gaps = (times.max() / times.min() - 1)[times.size() > 1]
    if gaps.empty:
        return ""
    return (
        f"The same call of {label('labkit')}, timed in several suites, differs by "
        f"{100 * gaps.median():.1f}% at the median point and {100 * gaps.max():.1f}% at the worst."
    )
