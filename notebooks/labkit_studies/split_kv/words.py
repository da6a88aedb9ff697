"""What a reader is shown for a variant, and the phrases that captions and findings share."""

from __future__ import annotations

from typing import Any

import pandas as pd

from labkit.attention import MODELS
from labkit.report import geomean, listed, paragraph, series_label, significant, span_of
from labkit.results import Run

from .reading import (
    contestants_in,
    layouts_of,
    of_kernel,
    on_gpu,
    parameters,
    tuned_on,
    worst_error,
)

WORDS = {
    "labkit_lengths": "labkit, reading lengths",
    "labkit_roomy": "labkit, with spare capacity",
    "labkit_spaced": "labkit, after another kernel",
    "sdpa_flash": "SDPA flash",
    "sdpa_cudnn": "SDPA cuDNN",
    "flash_attn": "FlashAttention-2",
    "flash_attn_3": "FlashAttention-3",
    "flashinfer": "FlashInfer",
    "flash_unmasked": "unmasked SDPA flash",
    "cudnn_unmasked": "unmasked SDPA cuDNN",
    "fa2_heuristic": "FlashAttention-2's rule",
    "fa3_heuristic": "FlashAttention-3's rule",
    "one_split": "a single split",
    "even": "labkit, even batch",
    "packed": "heads packed",
    "unpacked": "heads unpacked",
}
INTERVALS = "Markers are medians, with 95% intervals that may be smaller than the marker."


def label(variant: str) -> str:
    return series_label(variant, WORDS)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def times_as_fast(ratios: pd.DataFrame, rival: str) -> str:
    """Such as `1.05× as fast as SDPA (geometric mean of 16 points, from 0.988 to 1.39×)`."""
    text = f"{significant(geomean(ratios['value']))}× as fast as {rival}"
    if len(ratios) == 1:
        return f"{text} (one point)"
    spread = span_of(ratios["value"], unit="×")
    return f"{text} (geometric mean of {len(ratios)} points, range {spread})"


def best_peer_of(speedups: pd.DataFrame) -> str:
    """Name the peers that these rows of `speedup` are over."""
    peers = [label(note.removeprefix("over ")) for note in speedups["note"].unique()]
    if len(peers) == 1:
        return f"the best peer, {peers[0]}"
    return f"the best peer of each point, {' or '.join(peers)}"


def method(run: Run) -> str:
    """A sentence that says where and how the times were taken."""
    p = parameters(run)
    if on_gpu(run):
        return f"Times are device times on {run.record['device']}, in {p.dtype}, with a cold L2."
    return (
        f"Times are warm wall times on {run.record['device']}, in {p.dtype}, where labkit takes "
        "its torch path."
    )


def setting(run: Run) -> str:
    """The head layout and the method. The model is named only if the layout is its own."""
    p = parameters(run)
    layout = (p.heads, p.kv_heads, p.head_dim)
    whose = f"{p.model}'s head layout" if layout == MODELS[p.model] else "The head layout"
    heads = f"{counted(p.heads, 'query head')} and {counted(p.kv_heads, 'KV head')}"
    return f"{whose} has {heads} of dimension {p.head_dim}. {method(run)}"


def layout_label(row: Any) -> str:
    return f"{row.heads}/{row.kv_heads}×{row.head_dim}"


def layouts_phrase(rows: pd.DataFrame) -> str:
    """Such as `7 head layouts`, or `the head layout 64/8×128`."""
    layouts = layouts_of(rows)
    if len(layouts) == 1:
        return f"the head layout {layout_label(layouts.iloc[0])}"
    return f"{len(layouts)} head layouts"


def tuning_note(rows: pd.DataFrame) -> str:
    """A sentence that says which of these rows' head layouts were tuned on."""
    layouts = layouts_of(rows)
    tuned = layouts[tuned_on(layouts)]
    if len(layouts) == 1:
        return f"labkit was {'tuned' if len(tuned) else 'not tuned'} on this head layout."
    if len(tuned) == len(layouts):
        return "labkit was tuned on all of these head layouts."
    if tuned.empty:
        return "labkit was tuned on none of these head layouts."
    each = listed(map(layout_label, tuned.itertuples()))
    return f"Of these head layouts, labkit was tuned on {each} only."


def error_of(run: Run, contestant: str, **equal: Any) -> str:
    """Give a contestant's error beside labkit's, and say how it was timed if that differs."""
    error = significant(worst_error(run, contestant, **equal), 2)
    sentence = f"{label(contestant)} has a relative error against float32 of at most {error}"
    if pd.notna(ours := worst_error(run, "labkit", **equal)):
        sentence += f", and {label('labkit')} of at most {significant(ours, 2)}"
    notes = of_kernel(run.rows("relative_error", **equal), contestant)["note"]
    return paragraph(f"{sentence}.", *notes.dropna().unique())


def errors_note(run: Run, suite: str | list[str]) -> str:
    """`error_of` each contestant of these suites."""
    names = contestants_in(run.rows("relative_error", suite=suite))
    return paragraph(*(error_of(run, name, suite=suite) for name in names))
