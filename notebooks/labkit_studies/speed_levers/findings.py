"""The study's findings and headline numbers.

A sentence is left out if the run lacks its rows. A figure's caption may quote one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from labkit.equilibrium import LEVERS
from labkit.report import grouped, grouped_span, listed, paragraph, pareto_front

from .configurations import PEERS
from .results import Results, decimals, scientific
from .words import EP, label, phrase

_LEAST_COSINE_CHANGE = 1e-4
_SAME_MATHS_AS_BASE = ["base", "hf", "sd", "hf+sd", "cmp"]
# For each lever that changes the maths: with it and without it, the better comparison first.
_COMPARISONS = {
    "t80": [("hf+sd+t80", "hf+sd"), ("t80", "base")],
    "avg": [("hf+sd+t80+avg", "hf+sd+t80"), ("avg", "base")],
}
_MODELS = {
    "trained": "for the trained block",
    "frozen": "with the block frozen",
    "bigram": "for a bigram model",
}
_RIVALS = {"frozen": "the frozen block", "bigram": "the bigram model"}


def sentences(results: Results, tolerance: float) -> Iterator[str]:
    """Yield each finding for which the run has the rows. The first is the study's answer."""
    paragraphs = [
        _answer(results),
        paragraph(*_accuracy_of_tuned(results), _front(results)),
        paragraph(*_levers_that_change_the_maths(results), *_parity(results)),
        _interactions(results),
        paragraph(*_why_tuned_is_fast(results)),
        paragraph(*_convergence(results, tolerance)),
        paragraph(*_peers(results)),
        paragraph(memory_growth(results), _steps_taken(results)),
        paragraph(*_validation_loss(results)),
        paragraph(*_reference(results)),
        results.setting,
    ]
    return filter(None, paragraphs)


def numbers(results: Results) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if "tuned" in results.timed and (peer := _fastest_peer(results)):
        speed, low, high = _tuned_speed_over(results, peer)
        found["fastest_peer"] = label(peer)
        found["tuned_over_fastest_peer"] = speed
        found["tuned_over_fastest_peer_low"] = low
        found["tuned_over_fastest_peer_high"] = high
    for name in ("implicit_tuned", "tuned", "full", "base"):
        found[f"{name}_ms"] = results.milliseconds(name)
        found[f"{name}_speedup"] = results.of(name, "speedup")  # over base
        found[f"{name}_worst_cosine"] = decimals(results.cosines.min().get(name))
        found[f"{name}_best_cosine"] = decimals(results.cosines.max().get(name))
    found["cosine_batches"] = len(results.cosines) or None
    return found


def _against_the_fastest_peer(results: Results) -> str:
    if "tuned" not in results.timed:
        return ""
    time = grouped(results.milliseconds("tuned"))
    ours = f"A tuned step of equilibrium propagation (EP) takes {time} ms"
    peer = _fastest_peer(results)
    if peer is None:
        return f"{ours}. No peer was timed, so it is compared only with other EP steps."
    speed, low, high = _tuned_speed_over(results, peer)
    interval = ""
    if pd.notna(low):
        interval = f" (95% interval {grouped(low)} to {grouped(high)})"
    return (
        f"{ours}, and the fastest peer, {phrase(peer)}, takes "
        f"{grouped(results.milliseconds(peer))} ms. So {phrase('tuned')} is "
        f"{grouped(speed)}× as fast as that peer{interval}."
    )


def _single_levers(results: Results) -> str:
    speedups = results.run.values("speedup", "variant").reindex(list(LEVERS)).dropna()
    fastest_first = speedups.sort_values(ascending=False)
    each = [f"{speed:.2f}× for {phrase(str(name))}" for name, speed in fastest_first.items()]
    if not each:
        return ""
    return f"With one lever alone, the speed over {phrase('base')} is {listed(each)}."


def _front(results: Results) -> str:
    judged = [name for name in results.timed if name in results.cosines]
    if not judged:
        return ""
    names = pareto_front(results.run.values("latency", "variant")[judged], results.cosines.min())
    steps = [f"EP with {label(name)}" if name in LEVERS else phrase(name) for name in names]
    return (
        "From the fastest to the most accurate, the Pareto front of time and worst cosine holds "
        f"{listed(steps)}."
    )


def memory_growth(results: Results, names: Sequence[str] | None = None) -> str:
    """Say how memory grows with the budget, for `names` or else for all methods."""
    growths = _growths(results).sort_values(ascending=False)
    if names is not None:
        growths = growths[growths.index.isin(names)]
    if growths.empty:
        return ""
    budgets = results.parameters.memory_steps
    text = (
        f"As the budget of free steps rises from {min(budgets):,} to {max(budgets):,}, the "
        f"gradient's peak memory is multiplied by {grouped(growths.iloc[0])} for "
        f"{phrase(growths.index[0])}"
    )
    if len(growths) > 1:
        text += f", and by at most {grouped(growths.iloc[1])} for any other method"
    return f"{text}."


def _growths(results: Results) -> pd.Series:
    """The memory at the largest budget over that at the least, where all budgets were measured."""
    growths = {
        name: memory.iloc[-1] / memory.iloc[0]
        for name, memory in results.memory_by_budget().items()
        if len(memory) == len(results.parameters.memory_steps) > 1
    }
    return pd.Series(growths, dtype=float)


def _steps_taken(results: Results) -> str:
    """A method that stops early does not use up its budget."""
    each = []
    for name in _growths(results).index:
        steps = results.run.values("steps_taken", "budget", variant=name)
        each.append(f"{steps.min():,.0f} to {steps.max():,.0f} for {phrase(name)}")
    return f"The steps that both phases really take go from {listed(each)}." if each else ""


def _answer(results: Results) -> str:
    """The best step against the strongest peer, and then what each lever buys."""
    found = paragraph(
        _against_the_fastest_peer(results), _single_levers(results), _together(results)
    )
    if not found:
        return "This run times no lever on its own, so it cannot say what one buys."
    if "tuned" not in results.timed:
        found += f" {EP}"
    return f"{found} This is one block at one shape, and no other was held out."


def _together(results: Results) -> str:
    each = []
    for name in ("full", "tuned"):
        if pd.notna(speed := results.of(name, "speedup")):
            each.append(f"{phrase(name)} is {grouped(speed)}× as fast")
    return f"Against {phrase('base')}, {listed(each)}." if each else ""


def _accuracy_of_tuned(results: Results) -> Iterator[str]:
    if "tuned" not in results.cosines:
        return
    yield (
        f"The cosine between the exact gradient and that of {phrase('tuned')} is "
        f"{_over_batches(results.cosines['tuned'], '.5f')}."
    )
    for other in filter(None, (_fastest_peer(results), "base")):
        if len(gains := _cosine_gains(results, "tuned", other)):
            yield (
                f"On {(gains > 0).sum()} of {len(gains)} batches it is above that of "
                f"{phrase(other)}, whose worst is {results.cosines[other].min():.5f}."
            )


def _why_tuned_is_fast(results: Results) -> Iterator[str]:
    free = results.run.values("free_steps_taken", "batch", variant="tuned")
    nudged = results.run.values("nudged_steps_taken", "batch", variant="tuned")
    if len(free) > 1 and 0 in free:
        yield (
            f"On the batch that is timed, {phrase('tuned')} takes {free.loc[0]:,.0f} free steps "
            f"and {nudged.loc[0]:,.0f} nudged ones. Over all batches it takes "
            f"{grouped_span(free.astype(int))} free steps and "
            f"{grouped_span(nudged.astype(int))} nudged ones."
        )
    latency = results.run.values("latency", "variant")
    busy = results.run.values("busy_time", "variant")
    profiled = [name for name in ("base", "full", "tuned") if name in busy and name in latency]
    if shares := [f"{busy[name] / latency[name]:.0%} in {phrase(name)}" for name in profiled]:
        yield f"The share of a step for which the GPU is busy is {listed(shares)}."
    if "tuned" not in profiled:
        return
    for name in profiled[:-1]:
        yield (
            f"Against {phrase(name)}, {phrase('tuned')} is "
            f"{grouped(latency[name] / latency['tuned'])}× as fast, and "
            f"{grouped(busy[name] / busy['tuned'])}× by busy time alone."
        )


def _convergence(results: Results, tolerance: float) -> Iterator[str]:
    for name in ("tuned", "base"):
        if pd.isna(residual := results.of(name, "true_residual")):
            continue
        verdict = "meets" if residual <= tolerance else "misses"
        yield (
            f"After {results.of(name, 'free_steps_taken'):,.0f} free steps, {phrase(name)} "
            f"{verdict} the threshold of {scientific(tolerance)}: its residual is "
            f"{scientific(residual)} in float64, and {scientific(results.of(name, 'residual'))} "
            "as it computes it."
        )
    if len(gains := _cosine_gains(results, "tuned_float64", "tuned")):
        yield (
            f"Running {phrase('tuned')} in float64, with the same nudge, changes its cosine by "
            f"{_over_batches(gains)}."
        )


def _peers(results: Results) -> Iterator[str]:
    memory = results.mebibytes("gradient_memory")
    for name in PEERS:
        if name not in results.timed:
            continue
        facts = [f"takes {grouped(results.milliseconds(name))} ms"]
        if name in memory:
            facts.append(f"needs {grouped(memory[name])} MiB for its gradient")
        if name in results.cosines:
            facts.append(f"has a cosine of {_over_batches(results.cosines[name], '.5f')}")
        yield f"A step of {phrase(name)} {listed(facts)}."


def _levers_that_change_the_maths(results: Results) -> Iterator[str]:
    alike = results.cosines.filter(_SAME_MATHS_AS_BASE)
    noise = np.fmax(_LEAST_COSINE_CHANGE, (alike.max(axis=1) - alike.min(axis=1)).max())
    for lever, comparisons in _COMPARISONS.items():
        for name, without in comparisons:
            if len(gains := _cosine_gains(results, name, without)):
                verdict = "is improved" if gains.max() > noise else "is not improved"
                where = " on some batches only" if gains.min() <= noise < gains.max() else ""
                yield (
                    f"The gradient {verdict}{where} by {phrase(lever)}, which changes the cosine "
                    f"of {phrase(without)} by {_over_batches(gains)}."
                )
                break
    if "base" in results.cosines and 1 - results.cosines["base"].min() <= noise:
        yield (
            "This block settles within the plain budget, so it cannot show what a longer nudged "
            "phase or averaging is for."
        )


def _parity(results: Results) -> Iterator[str]:
    if len(errors := results.run.values("parity_error", "variant")):
        rounding = results.of("base", "rounding_error")
        yield (
            f"The other levers move the gradient by at most {grouped(100 * errors.max(), 2)}%, "
            f"where rounding alone moves it by {grouped(100 * rounding, 2)}%."
        )
    if "uncorrected" in results.cosines:
        cosine = _over_batches(results.cosines["uncorrected"], ".3f")
        yield f"Without the correction for an asymmetric Jacobian, the cosine is {cosine}."


def _interactions(results: Results) -> str:
    pairs = results.run.rows("interaction")
    interacting = pairs[(pairs["low"] > 1) | (pairs["high"] < 1)].sort_values("value")
    if interacting.empty:
        return ""
    each = [
        f"{row.value:.2f}× ({row.low:.2f} to {row.high:.2f}) for {label(row.variant)}"
        for row in interacting.itertuples()
    ]
    return (
        f"The levers interact in {len(interacting)} of {len(pairs)} pairs. Such a pair's speed, "
        f"over the product of its two levers' own, is {listed(each)}, with 95% intervals."
    )


def _validation_loss(results: Results) -> Iterator[str]:
    losses = results.run.values("validation_loss", "variant").reindex(list(_MODELS))
    if parts := [f"{loss:.3f} {_MODELS[name]}" for name, loss in losses.dropna().items()]:
        yield f"The validation loss, in nats a byte, is {listed(parts)}."
    if as_good := [words for name, words in _RIVALS.items() if losses[name] <= losses["trained"]]:
        yield f"On this text, the trained block does not beat {' or '.join(as_good)}."


def _reference(results: Results) -> Iterator[str]:
    run = results.run
    if len(factors := run.values("contraction", "batch", variant="trained")):
        factor = _over_batches(factors, ".3f")
        yield f"Late in the free phase, a plain step multiplies the residual by {factor}."
    if pd.notna(untrained := run.value("contraction", variant="fresh")):
        yield (
            f"Before training, a step multiplies the residual by {untrained:.3f}. In the trained "
            f"block, the nudge moves the state by {run.value('nudge'):.2%} of its size."
        )
    if pd.notna(error := run.value("slope_error")):
        yield f"The exact gradient agrees with finite differences to {scientific(error)}."


def _fastest_peer(results: Results) -> str | None:
    peers = [name for name in PEERS if name in results.timed]
    return min(peers, key=results.milliseconds, default=None)


def _tuned_speed_over(results: Results, peer: str) -> tuple[float, float, float]:
    """The ratio, and an interval that joins the far ends of the two times' own."""
    speed = results.of(peer, "latency") / results.of("tuned", "latency")
    low = results.of(peer, "latency", "low") / results.of("tuned", "latency", "high")
    high = results.of(peer, "latency", "high") / results.of("tuned", "latency", "low")
    return speed, low, high


def _cosine_gains(results: Results, name: str, other: str) -> pd.Series:
    """One configuration's cosine less another's, on each batch that has both."""
    cosines = results.cosines.reindex(columns=[name, other])
    return (cosines[name] - cosines[other]).dropna()


def _over_batches(values: pd.Series, form: str = "+.5f") -> str:
    """Such as `+0.00160 to +0.00290 over 4 batches`."""
    values = values.dropna()
    # Adding 0 turns a negative zero into a plain one.
    low, high = (format(round(x, 5) + 0, form) for x in (values.min(), values.max()))
    text = (low if low == high else f"{low} to {high}").replace("-", "\N{MINUS SIGN}")
    return f"{text} over {len(values)} batches" if len(values) > 1 else text
