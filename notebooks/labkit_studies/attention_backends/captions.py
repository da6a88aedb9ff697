"""The figures' captions. Each gives what the rows show, then how to read it, then the setting."""

from __future__ import annotations

import pandas as pd

from labkit.report import (
    RESOLUTION,
    geomean,
    listed,
    series_label,
    shown_series,
    significant,
    span_of,
)

from . import leaders, words
from .results import PHASES, Results
from .words import mean_speed, name_of, peer_name


def comparison(results: Results, batch_size: int) -> str:
    found = []
    for phase in results.phases(batch_size):
        names = words.shown(results, phase)
        if leader := leaders.last_leader(results, phase, batch_size, names):
            found.append(f"In {phase} attention{leaders.among(results, phase)}, {leader}.")
        ratios = results.rows(phase, "attention_speedup", batch_size)
        for name in filter(names.__contains__, results.contestants(phase)):
            own = ratios["value"][ratios["variant"] == name]
            if (own > 1).any():
                speed = f"{span_of(own, unit='×')} as fast as the best built-in backend"
                found.append(f"In {phase}, {name_of(results, name)} is {speed}.")
    how = "Each line runs from attention's time to the whole layer's, which is printed."
    return _layer_caption(results, batch_size, *found, how)


def scaling(results: Results, batch_size: int) -> str:
    found = []
    slopes = results.exponents["attention_latency"].dropna()
    slopes = slopes[slopes.index.isin(words.shown(results, *PHASES), level="variant")]
    for (size, phase), own in slopes.groupby(["batch_size", "phase"], sort=False):
        if size == batch_size:
            extremes = dict.fromkeys(f"{slope:z.2f}" for slope in (own.min(), own.max()))
            found.append(f"{' to '.join(extremes)} in {phase}")
    how = "Memory is the peak above the weights and the cache, and bars are 95% intervals."
    if not found:
        return _layer_caption(results, batch_size, how)
    growth = (
        "Over each backend's three longest contexts, the time of attention grows as the context "
        f"to the power of {listed(found)}."
    )
    return _layer_caption(results, batch_size, growth, how)


def prefill_against_decode(results: Results, batch_size: int, shares: dict[str, pd.Series]) -> str:
    """`shares` are attention's of the layer's time with the fastest backend, by phase."""
    at_longest = [
        f"{share.iloc[-1]:.0%} of the layer's {phase} at {share.index[-1]:,} tokens"
        for phase, share in shares.items()
    ]
    found = (
        [f"Attention takes {listed(at_longest)}, with the fastest built-in backend."]
        if shares
        else []
    )
    how = "The layer's time for each token is above, and attention's share of that time is below."
    return _layer_caption(results, batch_size, *found, how)


def roofline(results: Results, batch_size: int) -> str:
    found = []
    for phase in results.phases(batch_size):
        alone = results.wide(phase, "attention_latency", batch_size)
        alone = alone.filter(words.shown(results, phase)).dropna(how="all")
        if len(alone):
            name, context = alone.iloc[-1].idxmin(), alone.index[-1]
            nearness = leaders.nearness_to_roof(results, phase, batch_size, name, context)
            found.append(f"In {phase}, {nearness}.")
    how = "Each backend is at its longest context, credited with the least FLOPs and bytes needed."
    tflops, gb_s = results.roof
    source = "measured" if "probes" in results.roofs else "rated"
    roof = f"The {source} peaks are {significant(tflops)} TFLOP/s and {significant(gb_s)} GB/s."
    return _layer_caption(results, batch_size, *found, how, roof)


def kv_cache(results: Results, sizes: pd.DataFrame) -> str:
    context = sizes["context"].max()
    longest = sizes[sizes["context"] == context]
    parts = [
        f"{significant(row.value / 2**20)} MiB ({_layout(row.variant, row.note)})"
        for row in longest.itertuples()
        if shown_series([row.variant])
    ]
    found = f"At {context:,.0f} tokens, the KV cache of one sequence takes {listed(parts)}. "
    return (
        f"{found if parts else ''}Sizes are computed for all attention layers of "
        f"{results.model_name} in {results.parameters['dtype']}, with no sliding window."
    )


def whole_model(results: Results, batch_sizes: list[int]) -> str:
    names = words.shown(results, "whole_model")
    fair = [x for x in results.model_ratios if x.peer == "sdpa_best" and x.variant in names]
    sentences = []
    if fair:
        first, *others = fair
        speed = mean_speed(first.rows, peer_name(results, first.peer), decimals=3)
        sentences.append(f"Per decode step, {name_of(results, first.variant)} is {speed}.")
        sentences.append("That peer is the fastest fused backend, and needs a full cache.")
        means = [
            f"{geomean(x.rows['value']):.3f}× for {name_of(results, x.variant)}" for x in others
        ]
        sentences += [f"The ratio is {listed(means)}."] if others else []
    sentences.append(
        "Below, each peer gets the same mask; bars are 95% intervals, and the band is "
        f"±{RESOLUTION - 1:.0%}."
    )
    if "sdpa" in names:
        sentences.append(f"The weaker peer is {peer_name(results, 'sdpa')}.")
    if len(batch_sizes) < len(results.model_batch_sizes):
        sentences.append(f"Only the {len(batch_sizes)} smallest batch sizes are drawn.")
    return " ".join([*sentences, words.setting(results, ["whole_model"], names)])


def _layer_caption(results: Results, batch_size: int, *sentences: str) -> str:
    phases = results.phases(batch_size)
    setting = words.setting(results, phases, words.shown(results, *phases), batch_size)
    return " ".join([*sentences, setting])


def _layout(name: str, note: str) -> str:
    """A head layout by its note, or as the style has renamed it."""
    label = series_label(name)
    return note if label == name else label
