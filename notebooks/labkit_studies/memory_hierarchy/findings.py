"""The study's findings and headline numbers. A sentence is left out if the run lacks its rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import pandas as pd

from labkit.report import grouped, grouped_span, listed, paragraph, series_label

from .results import PRECISIONS, Results, bytes_text

_LAUNCHES = {
    "op_in_graph": "inside a CUDA graph",
    "graph_replay": "replayed as a graph of its own",
    "eager": "when launched from Python",
}


def sentences(results: Results) -> Iterator[str]:
    # Models mostly run in BF16, so it leads where it was timed.
    precisions = sorted(results.precisions(), key=lambda name: name != "bf16")
    found = [
        paragraph(latencies(results), _sizes(results), _fastest_and_slowest(results)),
        _dram(results),
        paragraph(_matmuls(results, precisions[:1]), _power(results)),
        _launches(results),
        _plateaus(results),
        _matmuls(results, precisions[1:]),
    ]
    return filter(None, found)


def numbers(results: Results) -> dict[str, float]:
    return {
        **{f"{name} ns": level.latency for name, level in results.levels.items()},
        "read_gb_per_second": results.ceiling("read", "bandwidth"),
        "copy_gb_per_second": results.ceiling("copy", "bandwidth"),
        "launch_us": results.ceiling("in_graph", "launch_cost"),
    }


def latencies(results: Results) -> str:
    """Say which levels the latency curve has, and what a load from each takes."""
    if results.latency.empty:
        return ""
    if not results.levels:
        return (
            f"On {results.probed}, a load takes {grouped_span(results.latency['value'])} ns, and "
            "the curve has no plateau that would mark a level. Use more steps, or an idle machine."
        )
    each = [
        f"{grouped(level.latency)} ns from {_in_prose(name)}"
        for name, level in results.levels.items()
    ]
    count = "one level" if len(each) == 1 else f"{len(each)} levels"
    return f"On {results.probed}, timing finds {count} of memory: a load takes {listed(each)}."


def _sizes(results: Results) -> str:
    each = []
    for name, level in results.levels.items():
        if level.size:
            rated = results.rated_size(name)
            beside = f" (rated {bytes_text(rated)})" if rated else ""
            each.append(f"{bytes_text(level.size)} for {_in_prose(name)}{beside}")
    return f"The size found is {listed(each)}." if each else ""


def _fastest_and_slowest(results: Results) -> str:
    each = [
        f"{grouped(bandwidths.median())} GB/s from {_in_prose(name)}"
        for name, level in results.levels.items()
        if len(bandwidths := results.bandwidths(level))
    ]
    if len(each) > 2:
        each = [each[0], each[-1]]
    if not each:
        return bandwidth_span(results, results.bandwidth)
    return f"The median read bandwidth is {listed(each)}."


def bandwidth_span(results: Results, rows: pd.DataFrame) -> str:
    if rows.empty:
        return ""
    smallest, largest = (bytes_text(size) for size in rows["working_set"].agg(["min", "max"]))
    return (
        f"Working sets of {smallest} to {largest} are read at {grouped_span(rows['value'])} GB/s "
        f"on {results.probed}."
    )


def _plateaus(results: Results) -> str:
    found = []
    for name, level in results.levels.items():
        text = (
            f"The plateau of {_in_prose(name)} runs from {bytes_text(level.first)} to "
            f"{bytes_text(level.last)}"
        )
        if len(bandwidths := results.bandwidths(level)):
            text += f", and is read at {grouped_span(bandwidths)} GB/s"
        found.append(f"{text}.")
    return paragraph(*found)


def _in_prose(level_name: str) -> str:
    """Write `L2, step 1` without its comma, which would break a list."""
    cache, _, step = level_name.partition(", ")
    if cache == "level":  # the caches' sizes are not known, so the level has no name
        return step.replace("step", "level") or "that level"
    return f"{step} of {cache}" if step else cache


def _dram(results: Results) -> str:
    read = results.ceiling("read", "bandwidth")
    copy = results.ceiling("copy", "bandwidth")
    if pd.isna(copy):
        return ""
    mebibytes = results.parameters.max_mib
    text = (
        f"Used as a whole, {results.device} reads {mebibytes:,} MiB at {grouped(read)} GB/s, and "
        f"copies it at {grouped(copy)} GB/s, counting both directions."
    )
    better, rated = max(read, copy), results.rated("bandwidth")
    if pd.notna(rated):
        text += f" The higher rate is {better / rated:.0%} of the data sheet's {rated:,g} GB/s."
    last_cache = max(results.caches.values(), default=0)
    if 2**20 * mebibytes < 4 * last_cache or better > rated:
        text += " A cache served part of that set, so these are not DRAM's: raise max_mib."
    return text


def _launches(results: Results) -> str:
    costs = results.run.values("launch_cost", "variant")
    found = []
    if "in_graph" in costs:
        found.append(
            f"The smallest kernel takes {grouped(costs['in_graph'])} µs inside a CUDA graph."
        )
    if parts := [f"{grouped(costs[x])} µs {how}" for x, how in _LAUNCHES.items() if x in costs]:
        found.append(f"A torch operation on one element takes {listed(parts)}.")
    return paragraph(*found)


def _matmuls(results: Results, precisions: Sequence[str]) -> str:
    found: list[str] = []
    for name in precisions:
        burst, sustained, zeros = (
            results.largest_matmul(name, f"matmul_rate{suffix}")
            for suffix in ("", "_sustained", "_zeros")
        )
        rated = results.rated(f"peak_{name}")
        share = f" ({burst / rated:.0%} of the data sheet's peak)" if pd.notna(rated) else ""
        subject = "it" if found else f"a matmul of size {results.matmul_size:,} on {results.device}"
        found.append(
            f"In {series_label(name, PRECISIONS)}, {subject} reaches {grouped(burst)} TFLOP/s "
            f"in a short burst{share}, {grouped(sustained)} under a sustained load, and "
            f"{grouped(zeros)} in a burst on zeros."
        )
    return paragraph(*found)


def _power(results: Results) -> str:
    power = results.largest_matmul("bf16", "power")
    clock = results.largest_matmul("bf16", "sm_clock")
    if pd.isna(power) or pd.isna(clock):
        return ""
    return (
        f"Under the sustained load the card draws {power:,.0f} W, and its SMs run at "
        f"{clock:,.0f} MHz."
    )
