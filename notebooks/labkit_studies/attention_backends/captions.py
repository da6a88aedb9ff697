"""The figures' captions. Each gives what the rows show, then how to read it, then the setting."""

from __future__ import annotations

import pandas as pd

from labkit.report import RESOLUTION, listed, significant

from . import leaders, words
from .findings import model_speed
from .results import Results
from .words import name_of


def comparison(results: Results, batch_size: int) -> str:
    phases = results.phases(batch_size)
    found = [
        f"In {phase} attention, {verdicts}."
        for phase in phases
        if (verdicts := leaders.leaders(results, phase, batch_size))
    ]
    how = "Each line runs from the time of attention alone to the whole layer's, which is printed."
    return _layer_caption(results, batch_size, *found, how)


def scaling(results: Results, batch_size: int) -> str:
    found = []
    slopes = results.exponents["attention_latency"].dropna()
    for (size, phase), own in slopes.groupby(["batch_size", "phase"], sort=False):
        if size == batch_size:
            extremes = dict.fromkeys(f"{slope:z.2f}" for slope in (own.min(), own.max()))
            found.append(f"{' to '.join(extremes)} in {phase}")
    how = (
        "Each panel has time or memory against the context. Memory is the peak above the weights "
        "and the cache, and bars are 95% intervals."
    )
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
        if longest := leaders.fastest_at_longest(results, phase, batch_size):
            nearness = leaders.nearness_to_roof(results, phase, batch_size, *longest)
            found.append(f"In {phase} at {longest[1]:,} tokens, {nearness}.")
    how = (
        "On the left is each backend's attention at the longest context that it ran, and on the "
        f"right its share of the {'measured' if 'probes' in results.roofs else 'rated'} roof. "
        "FLOPs and bytes are counted from the shapes."
    )
    sources = {"probes": "as measured", "data sheet": "by the data sheet"}
    peaks = [
        f"{significant(tflops)} TFLOP/s and {significant(gb_s)} GB/s {sources[name]}"
        for name, (tflops, gb_s) in results.roofs.items()
    ]
    return _layer_caption(results, batch_size, *found, how, f"Peaks are {', or '.join(peaks)}.")


def kv_cache(results: Results, sizes: pd.DataFrame) -> str:
    longest = sizes[sizes["context"] == sizes["context"].max()]
    parts = [f"{significant(row.value / 2**20)} MiB ({row.note})" for row in longest.itertuples()]
    return (
        f"At {longest['context'].iloc[0]:,.0f} tokens, the KV cache of one sequence takes "
        f"{listed(parts)}. Sizes are computed for all attention layers of "
        f"{words.model_name(results)} in {results.parameters['dtype']}, with no sliding window."
    )


def whole_model(results: Results, batch_sizes: list[int]) -> str:
    fair = [ratio for ratio in results.model_ratios if ratio.peer == "sdpa_best"]
    sentences = [model_speed(results, ratio) for ratio in fair]
    sentences.append(
        "The time per output token is above. Below is the speed over the "
        f"{name_of(results, 'sdpa_best')} that gets the same mask. Bars are 95% intervals, and "
        f"a difference within the grey band of {RESOLUTION - 1:.0%} counts as none."
    )
    if len(batch_sizes) < len(results.model_batch_sizes):
        sentences.append(f"Only the {len(batch_sizes)} smallest batch sizes are drawn.")
    return " ".join([*sentences, *words.model_setting(results)])


def _layer_caption(results: Results, batch_size: int, *sentences: str) -> str:
    phases = results.phases(batch_size)
    errors = words.contestant_errors(results, *phases)
    return " ".join([*sentences, *errors, words.setting(results, phases, batch_size)])
