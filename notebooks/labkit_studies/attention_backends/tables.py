"""The tables of the attention backends study. Each function returns a table and its caption."""

from __future__ import annotations

import pandas as pd

from labkit.report import geomean, significant

from . import words
from .results import PHASES, Results
from .words import name_of

Table = tuple[pd.DataFrame, str]


def layer(results: Results, phase: str) -> Table:
    return _layer_times(results, phase, "latency", "the whole attention layer")


def attention(results: Results, phase: str) -> Table:
    return _layer_times(results, phase, "attention_latency", "attention alone")


def _layer_times(results: Results, phase: str, metric: str, what: str) -> Table:
    table = results.by_point(phase, metric)
    sentences = [f"Time of {what} in {phase}, in µs."]
    if table.isna().any(axis=None):
        sentences.append("A dash marks a point that a backend could not run.")
    sentences.append(words.setting(results, [phase], results.variants(phase)))
    return table.rename(columns=lambda name: name_of(results, name)), " ".join(sentences)


def exponents(results: Results, batch_size: int) -> Table:
    table = results.exponents.loc[batch_size].map(lambda x: x if pd.isna(x) else f"{x:z.2f}")
    table = table.rename(index=lambda name: name_of(results, name), level="variant")
    table = table.rename_axis(["Phase", "Backend"])
    table.columns = ["Layer", "Attention", "Memory"]
    opening = (
        "The powers of the context by which the layer's time, the time of its attention and its "
        "peak memory grow. Each is fitted to the three longest contexts that the backend ran."
    )
    setting = words.setting(results, PHASES, results.variants(*PHASES), batch_size)
    return table, f"{opening} {setting}"


def whole_model(results: Results, masked: bool) -> Table:
    table = results.model_times(masked) / 1e3
    opening = f"Time per output token {'with' if masked else 'without'} a padding mask, in ms."
    caption = " ".join([opening, *words.model_setting(results)])
    return table.rename(columns=lambda name: name_of(results, name)), caption


def whole_model_speedup(results: Results) -> Table:
    rows = [
        {
            "Variant": name_of(results, variant),
            "Peer": name_of(results, "sdpa_best" if peer == "sdpa_masked" else peer),
            "Mean": f"{geomean(ratios['value']):.3f}",
            "Least": f"{ratios['value'].min():.3f}",
            "Most": f"{ratios['value'].max():.3f}",
        }
        for variant, peer, ratios in results.model_ratios
    ]
    opening = (
        "The speed of a decode step over its peer's: the geometric mean over all batch sizes and "
        "contexts, and the extremes. Where a variant gets a mask, so does its peer."
    )
    return pd.DataFrame(rows), " ".join([opening, *words.model_setting(results)])


def errors(results: Results) -> Table:
    headings = {"prefill": "Prefill", "decode": "Decode", "whole_model": "Logits"}
    suites = [suite for suite in headings if results.variants(suite)]
    rows = []
    for name in results.variants(*suites):
        wrong, tried = results.wrong_points(name)
        row = {headings[suite]: _two_figures(results.worst_error(name, suite)) for suite in suites}
        if wrong:
            row["Wrong at"] = f"{wrong} of {tried}"
        if any(row.values()):
            rows.append({"Variant": name_of(results, name)} | row)
    caption = (
        "The largest relative error at any point. In prefill and decode it is that of the worst "
        "token's attention against float32. For the whole model's logits it is against "
        f"transformers' eager attention. Measured on {words.machine(results)}, "
        f"for {results.model_name}."
    )
    table = pd.DataFrame(rows)
    if "Wrong at" in table:
        caption += " At a point where a variant is wrong, the error is that of the failed check."
    return table, caption


def _two_figures(error: float) -> str | None:
    return None if pd.isna(error) else significant(error, 2)
