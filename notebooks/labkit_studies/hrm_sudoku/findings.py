"""The sentences and the headline numbers of `hrm_sudoku`.

A function returns no text where the run lacks its rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pandas as pd

from labkit.report import grouped, listed, paragraph, series_label

from .mix import ALL
from .results import Results, logit, percent

_SHARE_AND_STEPS = {  # the metrics that hold them
    "early_exit": ("accuracy", "mean_steps"),
    "solve": ("solver_accuracy", "solver_steps"),
}


def sentences(results: Results) -> Iterator[str]:
    """Yield each finding for which the run has the rows. The first is the study's answer."""
    paragraphs = [
        paragraph(
            _speed(results) or "This run lacks the timed runs that tell what halting saves.",
            _solved(results),
            _scope(results),
            results.caveat,
        ),
        _by_solve(results),
        _by_grade(results),
        paragraph(*_energy(results)),
        paragraph(*_more_steps(results)),
        _exact_solver(results),
        paragraph(*_shares_of_gain(results)),
        paragraph(*_fairness(results)),
        paragraph(*_accuracy_changes(results)),
        paragraph(*_model(results)),
        _threshold(results),
        paragraph(*_memory(results)),
        results.conditions,
    ]
    return filter(None, paragraphs)


def numbers(results: Results) -> dict[str, Any]:
    """The numbers that a paper can cite as macros."""
    over_halting = results.over_halting("early_exit")
    found: dict[str, Any] = {
        "speedup_over_halting": over_halting.value,
        "speedup_over_halting_low": over_halting.low,
        "speedup_over_halting_high": over_halting.high,
        "speedup": results.value("speedup", "early_exit"),  # over the peer, which takes every step
        "threshold": results.value("threshold", "early_exit"),
        "steps": results.value("mean_steps", "early_exit"),
    }
    for name in (results.halting_peer, results.peer, "early_exit"):
        found[f"{name}_per_second"] = results.value("throughput", name)
        found[f"{name}_percent"] = percent(results.value("accuracy", name))
        found[f"{name}_millijoules"] = 1e3 * results.value("energy", name)
    for grade in [*results.grades, *results.extra_grades]:
        if grade.isascii() and grade.isalnum() and grade.islower():  # so it has a macro of its own
            share = results.value("accuracy", "early_exit", grade)
            found[f"solved_{grade}_percent"] = percent(share)
            share = results.value("solver_accuracy", "solve", grade)
            found[f"by_solve_{grade}_percent"] = percent(share)
    return found


def _speed(results: Results) -> str:
    """What halting gains on the baseline itself, and then labkit against that baseline."""
    found = []
    if gain := results.estimate("speedup", results.halting_peer).text(".2f", "×"):
        found.append(
            f"Halting early, on its own, gives {gain} the throughput of "
            f"{results.phrase(results.peer)}."
        )
    if ratio := results.over_halting("early_exit").text(".2f", "×"):
        found.append(
            f"Against the strongest peer, which is {results.phrase(results.halting_peer)}, "
            f"{results.phrase('early_exit')} reaches {ratio} the throughput: "
            f"{grouped(results.value('throughput', 'early_exit'))} puzzles a second."
        )
    if found:
        found.append("Each runs at its best batch size, and a range in brackets is a 95% interval.")
    return paragraph(*found)


def _solved(results: Results) -> str:
    shares = []
    for name in ("early_exit", results.halting_peer, results.peer):
        if pd.notna(share := results.value("accuracy", name)):
            shares.append(f"{results.phrase(name)} solves {percent(share)}%")
            count = results.value("accuracy", name, column="n")
    if not shares:
        return ""
    return paragraph(f"Of the {count:,.0f} test puzzles, {listed(shares)}.", results.step_limit())


def _scope(results: Results) -> str:
    if not (results.grades and results.has("accuracy")):
        return ""
    beyond = "Harder puzzles were not tested in this run, and far fewer of them may be solved."
    if extra := _shares_and_steps(results, results.extra_grades, "early_exit"):
        beyond = f"Outside that mix, {results.phrase('early_exit')} solves {extra}, on average."
    return f"These puzzles are graded {listed(map(series_label, results.grades))}. {beyond}"


def _by_solve(results: Results) -> str:
    each = _shares_and_steps(results, [*results.extra_grades, *results.grades], "solve")
    if not each:
        return ""
    limit = results.parameters["max_steps"]
    how = f"With a limit of {limit} steps" if limit else "With the model's own limit on steps"
    return f"{how}, {results.phrase('solve')} gets {each}, on average."


def _by_grade(results: Results) -> str:
    each = _shares_and_steps(results, results.grades, "early_exit")
    if not each:
        return ""
    return paragraph(
        f"By grade, {results.phrase('early_exit')} solves {each}, on average.",
        results.step_limit(),
        "Speed and accuracy hold for these puzzles only.",
    )


def _shares_and_steps(results: Results, grades: list[str], name: str) -> str:
    of_share, of_steps = _SHARE_AND_STEPS[name]
    each = []
    for grade in grades:
        if pd.notna(share := results.value(of_share, name, grade)):
            steps = results.value(of_steps, name, grade)
            each.append(f"{percent(share)}% of {series_label(grade)} puzzles in {steps:.2f} steps")
    return listed(each)


def _more_steps(results: Results) -> Iterator[str]:
    """What running on past the last step solves."""
    if not results.has("halting_share"):
        return
    last_step = results.run.rows("halting_share")["step"].max()
    for grade in [ALL, *results.extra_grades]:
        shares = results.run.values("step_accuracy", "step", variant="tiered", grade=grade)
        if last_step in shares and (furthest := shares.index.max()) > last_step:
            yield (
                f"Of {_puzzles_of(grade)}, {percent(shares[last_step])}% are right after step "
                f"{last_step:.0f}, and {percent(shares[furthest])}% after step {furthest:.0f}."
            )


def _exact_solver(results: Results) -> str:
    each = []
    for grade in [ALL, *results.extra_grades]:
        exact = results.value("solver_throughput", "exact", grade)
        model = results.value("solver_throughput", "solve", grade)
        if pd.notna(exact) and pd.notna(model):
            share = results.value("solver_accuracy", "solve", grade)
            each.append(
                f"Of {_puzzles_of(grade)}, it solves {grouped(exact)} a second, while "
                f"{results.phrase('solve')} tries {grouped(model)} a second and solves "
                f"{percent(share)}% of them."
            )
    if not each:
        return ""
    return paragraph("An exact solver solves every puzzle.", *each, results.solver_note())


def _puzzles_of(grade: str) -> str:
    return "the even mix of grades" if grade == ALL else f"the {series_label(grade)} puzzles"


def _energy(results: Results) -> Iterator[str]:
    ours = 1e3 * results.value("energy", "early_exit")
    if pd.isna(ours):
        return
    yield f"A puzzle costs {results.phrase('early_exit')} {grouped(ours)} mJ of energy."
    for name in (results.halting_peer, results.peer):
        if pd.notna(theirs := 1e3 * results.value("energy", name)):
            yield (
                f"It costs {results.phrase(name)} {grouped(theirs)} mJ, which is "
                f"{theirs / ours:.2f}× as much."
            )


def _shares_of_gain(results: Results) -> Iterator[str]:
    if results.timed != results.variants:
        return
    peer = results.peer
    gain = {name: results.estimate("speedup", name).text(".2f", "×") for name in results.variants}
    fewest = results.value("fixed_steps", f"{peer}_fewest")
    stop = "the fewest steps that keep the accuracy" if pd.isna(fewest) else f"step {fewest:.0f}"
    yield (
        f"Against {results.phrase(peer)}, {results.phrase('early_exit')} reaches "
        f"{gain['early_exit']} the throughput."
    )
    yield (
        f"Without halting, {results.phrase('tiered')} reaches {gain['tiered']}, and the baseline "
        f"reaches {gain[f'{peer}_fewest']} if it stops every puzzle at {stop}."
    )
    last_step = results.value("fixed_steps", peer)
    mean_step = results.value("mean_steps", "early_exit")
    predicted = results.value("speedup", "tiered") * last_step / mean_step
    if pd.notna(predicted):
        yield (
            f"The gain of {results.phrase('tiered')} and the mean halting step together predict "
            f"{predicted:.2f}×, which leaves out the slots that stand empty at the end of a run."
        )


def _fairness(results: Results) -> Iterator[str]:
    """What could hold a variant back."""
    if pd.notna(loop := results.value("loop_cost", results.peer)):
        yield (
            "The loop that all variants share changes the device time of the baseline's step by "
            f"{loop - 1:+.1%}."
        )
    tried = results.parameters["batch_sizes"]
    at_largest = results.run.rows("best_batch_size", value=max(tried))["variant"]
    if len(at_largest) and len(tried) > 1:
        names = listed(map(results.phrase, at_largest))
        yield f"The best batch size is the largest that was tried for {names}."


def _accuracy_changes(results: Results) -> Iterator[str]:
    tested = _changes(results, "accuracy_change")
    if not tested:
        return
    yield (
        f"Against {results.phrase(results.peer)}, the accuracy on the test puzzles changes, in "
        f"percentage points, by {tested}."
    )
    timed_count = results.value("puzzles", "stream")
    if timed_count > results.value("accuracy", results.peer, column="n"):
        yield (
            f"On the {timed_count:,.0f} symmetric forms that were timed, it changes by "
            f"{_changes(results, 'stream_accuracy_change')}."
        )


def _changes(results: Results, metric: str) -> str:
    each = []
    for name in reversed(results.variants):
        if change := results.estimate(metric, name, scale=100).text("+.2f"):
            each.append(f"{change} for {results.phrase(name)}")
    return listed(each)


def _model(results: Results) -> Iterator[str]:
    if pd.notna(size := results.value("parameters", "model")):
        whose = "given" if results.parameters["checkpoint"] else "shipped"
        yield f"The {whose} model has {size / 1e6:.3g} million parameters."
    counts = []
    for name in ("test", "validation"):
        if pd.notna(seen := results.value("seen_in_training", name)):
            count = results.value("seen_in_training", name, column="n")
            counts.append(f"{int(seen) or 'none'} of the {count:,.0f} {name} puzzles")
    if counts:
        yield f"It was trained on {listed(counts)}, in any symmetric form."
    if results.run.rows("seen_in_training")["value"].any():
        yield "Its accuracy on those does not show that it generalises."


def _threshold(results: Results) -> str:
    threshold = results.value("threshold", "early_exit")
    if pd.isna(threshold):
        return ""
    source = results.value("threshold", "early_exit", column="note")
    halting = results.value("validation_accuracy", "early_exit")
    at_last_step = results.value("validation_accuracy", "tiered")
    return (
        f"A puzzle halts once its Q logit passes {logit(threshold)}. That threshold is "
        f"{source}. With it, {percent(halting)}% of the validation puzzles are solved, against "
        f"{percent(at_last_step)}% after all steps."
    )


def _memory(results: Results) -> Iterator[str]:
    metrics = ["setup_memory", "stream_memory", "streamed_throughput"]
    streams = results.side_by_side(metrics, "count")
    if streams.empty:
        return
    setup_mib = grouped(streams["setup_memory"].max() / 2**20)
    yield f"Setting up {results.phrase('early_exit')} takes {setup_mib} MiB at its peak."
    for count, _, more, per_second in streams.itertuples():
        pace = "" if pd.isna(per_second) else f" runs at {grouped(per_second)} a second, and"
        extra = f"{more:,.0f} bytes" if more else "nothing"
        yield f"A stream of length {count:,.0f}{pace} allocates {extra} more."
