"""Which built-in backend leads in the layer, where, and by how much. Contestants are left out."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from labkit.report import RESOLUTION, geomean, listed, significant, span_of

from .results import Results
from .words import name_of


class _Verdict(NamedTuple):
    context: int
    text: str  # such as "cuDNN leads"
    names: tuple[str, ...]  # the backends that the text names
    margin: float = np.nan  # the leader's speed over the next backend's


def recommended(results: Results, phase: str) -> str | None:
    """Of the backends that ran at the most points, the one that is nearest the fastest overall."""
    alone = results.built_in(results.by_point(phase, "attention_latency"))
    if alone.empty:
        return None
    candidates = alone.columns[alone.count() == alone.count().max()]
    return alone[candidates].div(alone.min(axis=1), axis=0).apply(geomean).idxmin()


def standing(results: Results, phase: str, backend: str) -> str:
    """A sentence on what the layer loses by always using `backend`."""
    layer = results.built_in(results.by_point(phase, "latency"))
    worst_loss = (layer[backend] / layer.min(axis=1)).max() - 1
    opening = f"With {name_of(results, backend)}, the whole layer's {phase}"
    if not worst_loss:
        return f"{opening} is never slower than with another built-in backend."
    loss = max(worst_loss, 0.001)
    fastest = "fastest built-in backend" if results.contestants(phase) else "fastest backend"
    return f"{opening} takes at most {loss:.1%} longer than with each point's {fastest}."


def leaders(results: Results, phase: str, batch_size: int) -> str:
    """A clause for each stretch of contexts with one verdict, or nothing if no backend ran."""
    clauses = [clause for clause, _ in _stretches(results, phase, batch_size)]
    return ", and ".join(clauses) if len(clauses) < 3 else "; ".join(clauses)


def last_leader(results: Results, phase: str, batch_size: int, names: Collection[str]) -> str:
    """The last of those clauses that speaks only of `names`, or nothing."""
    stretches = _stretches(results, phase, batch_size)
    clauses = [clause for clause, named in stretches if set(named) <= set(names)]
    return clauses[-1] if clauses else ""


def among(results: Results, *phases: str) -> str:
    """What a leader's sentence must add where a contestant may be faster."""
    return ", of the built-in backends" if results.contestants(*phases) else ""


def fastest_at_longest(results: Results, phase: str, batch_size: int) -> tuple[str, int] | None:
    """The backend that is fastest in attention alone at the longest context, and that context."""
    alone = _alone(results, phase, batch_size)
    return None if alone.empty else (alone.iloc[-1].idxmin(), alone.index[-1])


def crossover(results: Results, phase: str, batch_size: int, winner: str) -> Iterator[str]:
    """A sentence on where `winner` gets ahead, if it is ever behind."""
    alone = _alone(results, phase, batch_size)
    ratios = results.rows(phase, "attention_speedup", batch_size).query("variant == @winner")
    behind = ratios[ratios["high"] < 1 / RESOLUTION]
    if len(behind) and ratios["low"].iloc[-1] > RESOLUTION:
        earlier = alone.loc[behind["context"].iloc[-1]].idxmin()
        if where := where_it_passes_one((alone[earlier] / alone[winner]).dropna()):
            yield f"{name_of(results, winner)} overtakes {name_of(results, earlier)} {where}."


def attention_share(results: Results, phase: str, batch_size: int, name: str) -> pd.Series:
    """By context, the share of the layer's time that a variant spends in attention."""
    alone, layer = (
        results.wide(phase, metric, batch_size).reindex(columns=[name])[name]
        for metric in ("attention_latency", "latency")
    )
    return (alone / layer).dropna()


def nearness_to_roof(results: Results, phase: str, batch_size: int, name: str, context: int) -> str:
    """Such as `cuDNN reaches 62% of the measured arithmetic peak`."""
    point = results.roofline_point(phase, batch_size, name, context)
    limit = "arithmetic peak" if point.bound == results.roof.tflops else "bandwidth"
    whose = "measured" if "probes" in results.roofs else "data sheet's"
    reached = significant(100 * point.rate / point.bound, 2)
    return f"{name_of(results, name)} reaches {reached}% of the {whose} {limit}"


def where_it_passes_one(ratio: pd.Series) -> str:
    """Where a ratio by context rises past 1 for good, or nothing if it does not."""
    below = ratio.index[ratio <= 1]
    if below.empty or below[-1] == ratio.index[-1]:
        return ""
    low = below[-1]
    high = ratio.index[ratio.index > low][0]
    crossing = np.exp(np.interp(0, np.log([ratio[low], ratio[high]]), np.log([low, high])))
    rounded = float(f"{crossing:.2g}")
    return f"near {rounded:,.0f} tokens (interpolated between {low:,} and {high:,})"


def _alone(results: Results, phase: str, batch_size: int) -> pd.DataFrame:
    return results.built_in(results.wide(phase, "attention_latency", batch_size))


def _stretches(
    results: Results, phase: str, batch_size: int
) -> Iterator[tuple[str, tuple[str, ...]]]:
    """For each stretch of contexts with one verdict: its clause, and the backends that it names."""
    for text, group in itertools.groupby(_verdicts(results, phase, batch_size), lambda x: x.text):
        stretch = pd.DataFrame(group)
        first, last = stretch["context"].iloc[[0, -1]]
        where = f"at {first:,}" if first == last else f"from {first:,} to {last:,}"
        margins = stretch["margin"]
        by = f" by {span_of(margins, unit='×')}" if margins.notna().all() else ""
        yield f"{text}{by} {where} tokens", stretch["names"].iloc[0]


def _verdicts(results: Results, phase: str, batch_size: int) -> Iterator[_Verdict]:
    """For each context, the fastest backend and its margin, or two that are too close."""
    ratios = results.rows(phase, "attention_speedup", batch_size).set_index(["context", "variant"])
    for context, times in _alone(results, phase, batch_size).iterrows():
        fastest, *others = times.dropna().sort_values().index
        name = name_of(results, fastest)
        if not others:
            yield _Verdict(context, f"{name} is the only built-in backend that ran", (fastest,))
        elif ratios["low"][context, fastest] > RESOLUTION:
            yield _Verdict(context, f"{name} leads", (fastest,), ratios["value"][context, fastest])
        else:
            pair = (name_of(results, each) for each in sorted([fastest, others[0]]))
            yield _Verdict(context, f"{listed(pair)} cannot be told apart", (fastest, others[0]))
