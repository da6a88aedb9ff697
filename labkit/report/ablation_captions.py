"""The captions of an ablation's figures. Each gives the finding, the setting, then the key."""

from __future__ import annotations

from collections.abc import Iterable

import pandas as pd

from ..results import Row
from .ablation_results import AblationResults, pareto_front
from .prose import paragraph
from .series import Words
from .tables import significant


def ablation_captions(
    rows: Iterable[Row] | pd.DataFrame,
    setting: str = "",
    shown: Iterable[str] | None = None,
    peers: Iterable[str] = (),
    cosines: pd.DataFrame | None = None,
    words: Words = None,
) -> dict[str, str]:
    """Return a caption for each figure that `ablation_figures` draws from the same arguments.

    `setting` is a sentence on the device, the dtype and the shapes. It follows each finding.
    """
    results = AblationResults(rows, shown, peers, cosines, words)
    parts = {}
    if results.times["value"].notna().any():
        parts["step_time"] = _time_caption(results)
    if len(results.placed):
        parts["pareto"] = _pareto_caption(results)
    if len(results.levers):
        parts["effects"] = _effects_caption(results)
    setting = setting.strip().removesuffix(".") + "." if setting else ""
    return {name: paragraph(finding, setting, key) for name, (finding, key) in parts.items()}


def _named(results: AblationResults, name: str) -> str:
    """The words for a variant may hold commas, so they are set off."""
    return f"“{results.label(name)}”"


def _time(results: AblationResults, name: str) -> str:
    return f"{significant(results.scale * results.times.loc[name, 'value'])} {results.unit}"


def _time_caption(results: AblationResults) -> tuple[str, str]:
    timed = results.times.dropna(subset="value")
    sentences = []
    for is_peer, group in timed.sort_values("value").groupby("peer", sort=False):
        name = group["value"].idxmin()
        kind = "peer" if is_peer else "configuration"
        sentence = f"The fastest {kind}, {_named(results, name)}, takes {_time(results, name)}"
        if not is_peer and pd.notna(speedup := group.loc[name, "speedup"]):
            sentence += f", at {significant(speedup)}× the speed of {_named(results, 'base')}"
        sentences.append(sentence + ".")
    key = "Bars are median times"
    key += ", with 95% intervals." if timed["low"].notna().any() else "."
    if timed["speedup"].notna().any():
        key += f" The speed-up over {_named(results, 'base')} is in brackets."
    if timed["peer"].any():
        key += " Peers are grey."
    return " ".join(sentences), key


def _pareto_caption(results: AblationResults) -> tuple[str, str]:
    placed = results.placed
    front = pareto_front(placed["value"], placed["worst_cosine"])

    def described(name: str) -> str:
        cosine = placed.loc[name, "worst_cosine"]
        return f"{_named(results, name)} ({_time(results, name)}, cosine {cosine:.4f})"

    if len(front) == 1:
        finding = f"No variant is faster or more accurate than {described(front[0])}."
    else:
        finding = f"The Pareto front runs from {described(front[0])} to {described(front[-1])}."
    key = "Markers are median times, against the cosine with the reference."
    if (batches := len(results.cosines)) > 1:
        key = f"Markers are median times, at the worst cosine of up to {batches} batches."
    return finding, key + " The vertical axis is logarithmic in one minus the cosine."


def _effects_caption(results: AblationResults) -> tuple[str, str]:
    speedups = results.levers["value"]
    best = speedups.idxmax()
    finding = f"Alone, the best lever, {_named(results, best)}, runs at {speedups[best]:.2f}× "
    finding += f"the speed of {_named(results, 'base')}."
    key = "(a) Speed-ups"
    key += ", with 95% intervals." if results.levers["low"].notna().any() else "."
    key += " (b) Change in the cosine with the reference"
    key += ", in the worst of n batches." if len(results.cosines) > 1 else "."
    if len(results.interactions):
        key += (
            " (c) A pair's speed-up over the product of its levers' own,"
            " in brackets if indistinguishable from 1."
        )
    return finding, key
