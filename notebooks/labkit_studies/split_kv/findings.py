"""The study's findings, computed from its rows."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from labkit.report import geomean, listed, paragraph, significant, span_of, tally
from labkit.results import Run

from . import claims
from .reading import (
    MIB,
    Efficiencies,
    contestants_in,
    efficiencies,
    grid_rows,
    kernels_in,
    of_kernel,
    on_gpu,
    one_token,
    over_fastest_rival,
    parameters,
    several_tokens,
    speedups_over_each,
    tuned_on,
    worst_error,
)
from .shapes import GRID, RACES
from .variants import CONTROLS, HEURISTICS, PEERS
from .words import (
    counted,
    failures,
    fp8_queries_note,
    label,
    method,
    older_rule_note,
    setting,
    third_party_note,
    times_as_fast,
    timing_notes,
    tuning_note,
    with_failures,
)

_NOT_HELD_OUT = "These shapes are not held out from tuning."


def findings(run: Run) -> list[str]:
    """The paragraphs: the unseen shapes, the splits, the other races, contestants, the rest."""
    groups = list(efficiencies(run))
    has_own_layouts = run.results["suite"].isin([*RACES, "peers", "held_out"]).all()
    paragraphs = [
        _unseen(run),
        _answer(run, groups[0]) if groups else "",
        _one_token_race(run),
        claims.with_several_tokens(run, "labkit"),
        _fp8(run),
        _latent(run),
        *(text for name in contestants_in(run.results) for text in _contestant(run, name)),
        *(_other_rules(group, is_answer=group is groups[0]) for group in groups),
        _sweeps(run),
        _unseen_by_peer(run),
        *_each_rival(run),
        _harder_calls(run),
        _host(run),
        _memory(run, "labkit"),
        paragraph(*(claims.ragged(run, name) for name in HEURISTICS)),
        claims.paging(run, "labkit"),
        _repeats(run),
        paragraph(method(run) if has_own_layouts else setting(run), third_party_note(run)),
    ]
    return [text for text in paragraphs if text]


def _unseen(run: Run) -> str:
    rows = run.rows("speedup", suite="unseen", variant="labkit")
    if rows.empty:
        return ""
    other_layouts = rows[~tuned_on(rows)]
    on_others = ""
    if 0 < len(other_layouts) < len(rows):
        on_others = f"On the others, it is {times_as_fast(other_layouts, 'the best peer')}."
    return paragraph(
        claims.on_unseen(run, "labkit"),
        claims.spaced(run, "labkit", "unseen"),
        tuning_note(rows),
        on_others,
        third_party_note(run, suite="unseen"),
    )


def _unseen_by_peer(run: Run) -> str:
    if len(speedups_over_each(run, "labkit", suite="unseen")) < 2:
        return ""
    return paragraph(
        claims.over_each(run, "labkit", "On the drawn shapes", suite="unseen"),
        claims.race_bandwidth(run, "unseen", ["labkit", *PEERS]),
    )


def _fp8(run: Run) -> str:
    speeds = paragraph(
        claims.on_fp8(run, "labkit"), claims.race_bandwidth(run, "fp8", ["labkit", *PEERS])
    )
    if not speeds:
        return ""
    errors = [
        f"{significant(error, 2)} for {label(name)}"
        for name in ("labkit", *PEERS)
        if not np.isnan(error := worst_error(run, name, suite="fp8"))
    ]
    return paragraph(
        speeds,
        fp8_queries_note(run),
        f"Against float32 on the same quantised cache, the largest error is {listed(errors)}.",
        _NOT_HELD_OUT,
        third_party_note(run, suite="fp8"),
    )


def _latent(run: Run) -> str:
    speeds = paragraph(
        claims.on_latent(run, "labkit"), claims.race_bandwidth(run, "latent", ["labkit", *PEERS])
    )
    return paragraph(speeds, _NOT_HELD_OUT, third_party_note(run, suite="latent")) if speeds else ""


def _answer(run: Run, group: Efficiencies) -> str:
    best = run.rows("splits", variant="best")
    counts = span_of(best["value"].astype(int))
    if best["value"].nunique() == 1:
        opening = f"The best number of splits of a row is {counts} at every point that was swept."
    else:
        opening = (
            f"The best number of splits of a row depends on the shape, and runs from {counts}."
        )
    return paragraph(opening, claims.efficiency(group, "labkit"), older_rule_note(run))


def _one_token_race(run: Run) -> str:
    raced = run.rows("speedup", suite=["grid", "peers"], variant="labkit")
    text = paragraph(claims.on_grid(run, "labkit"), claims.on_own_shapes(run, "labkit"))
    if not text:
        return ""
    if not tuned_on(raced).all() or len(run.rows("speedup", suite="unseen")):
        return paragraph(text, tuning_note(raced))
    return (
        f"{text} The peers were timed only on head layouts that {label('labkit')} was tuned "
        "on, so no speed-up over them is held out."
    )


def _contestant(run: Run, name: str) -> Iterator[str]:
    """Its failures, its accuracy and its races, and then its other measurements."""
    failed, error = failures(run, name), worst_error(run, name)
    accuracy = ""
    if not np.isnan(error):
        accuracy = f"The relative error of {label(name)} against float32 is at most "
        accuracy += significant(error, 2)
        if not np.isnan(ours := worst_error(run, "labkit")):
            accuracy += f", and that of {label('labkit')} at most {significant(ours, 2)}"
        accuracy += "."
    yield paragraph(
        f"{label(name)} was {failed}, and was not timed there." if failed else "",
        accuracy,
        *timing_notes(run, name),
        claims.on_unseen(run, name),
        claims.on_own_shapes(run, name),
        claims.on_grid(run, name),
        claims.with_several_tokens(run, name),
        claims.on_fp8(run, name),
        claims.on_latent(run, name),
        claims.over_labkit(run, name),
    )
    rest = paragraph(
        *(claims.efficiency(group, name) for group in efficiencies(run)),
        _memory(run, name),
        claims.ragged(run, name),
        claims.paging(run, name),
    )
    if rest:
        yield paragraph(rest, f"It was {failed}, which these leave out." if failed else "")


def _other_rules(group: Efficiencies, is_answer: bool) -> str:
    """The rules on one group of layouts, less those that the answer has given."""
    others = claims.rules_by_strength(group)
    names = others[1:] if is_answer else [x for x in ("labkit", *others) if x in group.variants()]
    if not names:
        return ""
    means = listed(f"{group.percents(x).mean():.1f}% for {label(x)}" for x in names)
    worst = listed(f"{group.percents(x).min():.1f}%" for x in names)
    return (
        f"{claims.where(group)}, the mean share of the best count's speed is {means} "
        f"({worst} at worst)."
    )


def _sweeps(run: Run) -> str:
    """What all the sweeps together show about packing, and about the results of the counts."""
    best = run.rows("splits", variant="best")
    if best.empty:
        return ""
    wins = (best["note"] == "packed").sum()
    packing = (
        f"Packing a KV head's query heads into one tile wins at {wins} of "
        f"{counted(len(best), 'point')}."
    )
    largest, mean = (
        np.format_float_positional(run.rows(metric)["value"].max(), 2, fractional=False, trim="-")
        for metric in ("split_difference_max", "split_difference_mean")
    )
    return paragraph(
        packing if on_gpu(run) else "",
        f"No count's result differs from the unsplit one by more than {largest} in any number, or "
        f"by more than {mean} on average.",
    )


def _each_rival(run: Run) -> Iterator[str]:
    """labkit over each rival on the grid, and at how many points the difference is real."""
    for tokens, pick in (("one query token", one_token), ("several query tokens", several_tokens)):
        fastest = pick(of_kernel(over_fastest_rival(run), "labkit"))
        if fastest.empty:
            continue
        each = [
            f"{significant(geomean(rows['value']))}× over {label(rival)} "
            f"({span_of(rows['value'], unit='×')})"
            for rival in (*PEERS, *CONTROLS)
            if len(rows := pick(grid_rows(run, f"speedup_over_{rival}", variant="labkit")))
        ]
        yield (
            f"Against the fastest rival on the grid with {tokens}, {label('labkit')} is "
            f"{tally(fastest)}. Its speed-up, as a geometric mean and a range, is {listed(each)}."
        )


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
    for kernel in kernels_in(run.rows("speedup_spaced", suite="peers")):
        sentences.append(claims.spaced(run, kernel, "peers"))
    return paragraph(*sentences)


def _host(run: Run) -> str:
    rows = run.rows("host_time", suite="host")
    if rows.empty:
        return ""
    names = {"labkit_lengths": f"{label('labkit')} when it reads lengths"}
    each = [
        f"{significant(time)} µs for {names.get(name) or with_failures(run, name)}"
        for name, time in zip(rows["variant"], rows["value"], strict=True)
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
