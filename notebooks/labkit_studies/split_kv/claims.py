"""One claim a function, as sentences. Captions open with them, and the findings are made of them.

A claim is empty if the run lacks its rows.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import pandas as pd

from labkit.report import geomean, listed, paragraph, significant, span_of
from labkit.results import Run

from .reading import (
    LARGE_RACE_MIB,
    MIB,
    Efficiencies,
    grid_rows,
    large_calls_gb_s,
    large_race_tb_s,
    latent_heads,
    of_kernel,
    one_token,
    over_fastest_rival,
    page_size,
    parameters,
    several_tokens,
    speedups_over_each,
)
from .variants import CONTROLS, HEURISTICS
from .words import best_peer_of, counted, label, layouts_phrase, times_as_fast, with_failures


def where(group: Efficiencies) -> str:
    tuned = "tuned" if group.tuned else "not tuned"
    return f"On {layouts_phrase(group.rows)} that {label('labkit')} was {tuned} on"


def mean_and_worst(percents: pd.Series) -> str:
    return f"{percents.mean():.1f}% on average and {percents.min():.1f}% at worst"


def rules_by_strength(group: Efficiencies) -> list[str]:
    """The rules other than labkit's, the strongest first."""
    others = [name for name in HEURISTICS[1:] if name in group.variants()]
    return sorted(others, key=lambda name: -group.percents(name).mean())


def efficiency(group: Efficiencies, kernel: str, dropped: Collection[str] = ()) -> str:
    """labkit is set beside the strongest other rule that is not `dropped`."""
    percents = group.percents(kernel)
    if percents.empty:
        return ""
    reached = f"{percents.mean():.1f}% of the best split count's speed on average"
    reached += f" and {percents.min():.1f}% at worst"
    if kernel != "labkit":
        return f"{where(group)}, {label(kernel)} reaches {reached}."
    text = f"{where(group)}, its rule reaches {reached}."
    rules = rules_by_strength(group)
    if rival := next((name for name in rules if name not in dropped), None):
        which = "alternative" if rival == rules[0] else "alternative shown"
        theirs = mean_and_worst(group.percents(rival))
        text += f" The strongest {which}, {label(rival)}, reaches {theirs}."
    return text


def on_own_shapes(run: Run, kernel: str, dropped: Collection[str] = ()) -> str:
    rows = run.rows("speedup", suite="peers", variant=kernel)
    if rows.empty:
        return ""
    speed = times_as_fast(rows, best_peer_of(rows, dropped))
    return f"With one query token on the chosen shapes, {label(kernel)} is {speed}."


def on_unseen(run: Run, kernel: str, dropped: Collection[str] = ()) -> str:
    rows = run.rows("speedup", suite="unseen", variant=kernel)
    if rows.empty:
        return ""
    speed = times_as_fast(rows, best_peer_of(rows, dropped))
    seed = parameters(run).unseen_seed
    return f"With one query token on shapes drawn by seed {seed}, {label(kernel)} is {speed}."


def spaced(run: Run, kernel: str, suite: str) -> str:
    rows = run.rows("speedup_spaced", suite=suite, variant=kernel)
    if rows.empty:
        return ""
    name, speed = with_failures(run, kernel), times_as_fast(rows, "the best peer")
    return f"With an ordinary kernel timed before every call, {name} is {speed}."


def over_each(run: Run, kernel: str, opening: str, **equal: Any) -> str:
    """`opening` says where, and `equal` picks the rows."""
    speedups = speedups_over_each(run, kernel, **equal)
    each = listed(times_as_fast(rows, label(peer)) for peer, rows in speedups.items())
    return f"{opening}, {label(kernel)} is {each}." if each else ""


def on_fp8(run: Run, kernel: str) -> str:
    return over_each(run, kernel, "On an fp8 cache", suite="fp8")


def on_latent(run: Run, kernel: str) -> str:
    sentences = []
    for heads in latent_heads(run):
        opening = f"On a latent cache with {counted(heads, 'query head')}"
        sentences.append(over_each(run, kernel, opening, suite="latent", heads=heads))
    return paragraph(*sentences)


def race_bandwidth(run: Run, suite: str, names: Sequence[str]) -> str:
    """That of the large calls, or in a run without any, that of all calls of the first variant."""
    caches = {"unseen": "the drawn shapes", "fp8": "fp8 caches", "latent": "latent caches"}[suite]
    large = {name: large_race_tb_s(run, suite, name) for name in names}
    each = [f"{label(x)} reads {span_of(tb_s)} TB/s" for x, tb_s in large.items() if len(tb_s)]
    if each:
        return f"On {caches} of {LARGE_RACE_MIB} MiB or more, {listed(each)}."
    gb_s = run.rows("bandwidth", suite=suite, variant=names[0])["value"]
    return f"On {caches}, {label(names[0])} reads {span_of(gb_s)} GB/s." if len(gb_s) else ""


def over_fastest(run: Run, kernel: str) -> str:
    """The whole grid in one sentence."""
    rows = of_kernel(over_fastest_rival(run), kernel)
    means = []
    for part in (one_token(rows), several_tokens(rows)):
        if len(part):
            lengths = span_of(part["query_len"].astype(int))
            tokens = "one query token" if lengths == "1" else f"{lengths} query tokens"
            means.append(f"{significant(geomean(part['value']))}× with {tokens}")
    return (
        f"As a geometric mean, the speed-up of {label(kernel)} over the fastest rival of each "
        f"point is {listed(means)}."
    )


def on_grid(run: Run, kernel: str) -> str:
    rows = one_token(grid_rows(run, "speedup", variant=kernel))
    if rows.empty:
        return ""
    speed = times_as_fast(rows, best_peer_of(rows))
    return f"With one query token on the grid of contexts and batches, {label(kernel)} is {speed}."


def with_several_tokens(run: Run, kernel: str) -> str:
    """The comparison without SDPA's mask comes first, since it is the stronger."""
    fastest = several_tokens(of_kernel(over_fastest_rival(run), kernel))
    if fastest.empty:
        return ""
    opening = f"With {span_of(fastest['query_len'].astype(int))} query tokens, {label(kernel)} is"
    masked = several_tokens(grid_rows(run, "speedup", variant=kernel))
    if grid_rows(run, "latency", variant=list(CONTROLS)).empty:
        return f"{opening} {times_as_fast(masked, best_peer_of(masked))}."
    rival = "the fastest rival, with SDPA allowed to drop its causal mask"
    text = f"{opening} {times_as_fast(fastest, rival)}."
    if len(masked):
        speed = times_as_fast(masked, best_peer_of(masked))
        text += f" When SDPA must apply the mask, {label(kernel)} is {speed}."
    return text


def bandwidth(run: Run, kernel: str) -> str:
    """That of the large one-token calls, or in a run without any, that of all calls."""
    gb_s, calls = large_calls_gb_s(run, kernel), "one-token calls on 1 GiB of cache or more"
    if gb_s.empty:
        rows = grid_rows(run, "bandwidth", variant=kernel)
        if rows.empty:
            return ""
        gb_s, calls = rows["value"], f"calls on {span_of(rows['bytes'], 1 / MIB)} MiB of cache"
    text = f"In {calls}, {label(kernel)} reads {span_of(gb_s)} GB/s"
    if peak := parameters(run).peak_gb_s:
        text += f", which is {span_of(gb_s, 100 / peak)}% of the data sheet's {peak:g} GB/s"
    return f"{text}."


def ragged(run: Run, variant: str) -> str:
    rows = run.rows("share_of_even", suite="ragged", variant=variant)
    if rows.empty:
        return ""
    rows = rows.sort_values("context")
    shares = listed(f"{100 * share:.0f}%" for share in rows["value"])
    if variant in HEURISTICS[1:]:
        return f"With {label(variant)}, the kernel reaches {shares}."
    lengths = listed(f"{context:,}" for context in rows["context"])
    others = counted(int(rows["batch_size"].iloc[0]) - 1, "row")
    return (
        f"With one long row beside {others} of {parameters(run).short_context:,} tokens, "
        f"{label(variant)} reaches {shares} of its bandwidth on an even batch, when the long row "
        f"has {lengths} tokens."
    )


def paging(run: Run, kernel: str, sizes: Collection[int] | None = None) -> str:
    rows = of_kernel(run.rows("paging_cost", suite="paged"), kernel)
    costs = [
        f"{span_of(cost, unit='×')} with {size:,}-token pages"
        for size, cost in rows["value"].groupby(rows["variant"].map(page_size))
        if sizes is None or size in sizes
    ]
    if not costs:
        return ""
    return f"Relative to a contiguous cache, the time of {label(kernel)} is {listed(costs)}."


def over_labkit(run: Run, contestant: str) -> str:
    """A contestant's speed over labkit's, in each suite where both had the same arguments."""
    places = {
        "unseen": "on the drawn shapes",
        "peers": "on the chosen shapes",
        "fp8": "on the fp8 caches",
        "latent": "on the latent caches",
        "grid": "on the grid",
        "splits": "beside the sweeps of split counts",
        "held_out": "on the other models' head layouts",
        "ragged": "on the ragged and even batches",
        "paged": "on the paged and contiguous caches",
    }
    clauses = []
    for suite, place in places.items():
        rows = of_kernel(run.rows("speedup_over_labkit", suite=suite), contestant)
        if len(rows):
            clauses.append(f"{significant(geomean(rows['value']))}× {place}")
    if not clauses:
        return ""
    return (
        f"As a geometric mean, the speed-up of {label(contestant)} over {label('labkit')} is "
        f"{listed(clauses)}."
    )
