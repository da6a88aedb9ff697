"""The tables of the `profile` study. Each function returns a table and its caption."""

from __future__ import annotations

import pandas as pd

from labkit.cost import operator_labels

from .results import ACTIONS, WORDS, Results, Stored

_MOST_ROWS = 12


def summary(results: Results) -> tuple[pd.DataFrame, str]:
    totals = results.totals
    table = pd.DataFrame(
        {
            "Time (ms)": totals["latency"] / 1e3,
            "Busy (ms)": totals["busy"] / 1e3,
            "Idle (ms)": totals["idle"] / 1e3,
            "Kernels": totals["kernels"],
            "On a module (%)": 100 * totals["attributed_share"],
        }
    )
    caption = (
        "Each workload's time without the profiler, and its busy and idle time under it. The "
        f"profiler slows the host, and so adds idle time outside a graph. {results.setting}."
    )
    return table.dropna(axis=1, how="all").rename(WORDS).rename_axis("Workload"), caption


def operators(results: Results, stored: Stored) -> tuple[pd.DataFrame, str]:
    rows = stored.operators.head(_MOST_ROWS)
    table = pd.DataFrame(
        {
            "Operator": operator_labels(rows),
            "Calls": rows["calls"],
            "Time (µs)": rows["time_us"],
            "Floor (µs)": rows["floor_us"],
            "Limit": rows["limit"],
        }
    )
    caption = f"The first rows of the profile of {stored.description}. {results.setting}."
    return table.dropna(axis=1, how="all"), caption


def fixes(results: Results) -> tuple[pd.DataFrame, str]:
    rows = results.fixes
    table = pd.DataFrame(
        {
            "First finding": rows["kind"].map(ACTIONS),
            "Before (ms)": rows["before"] / 1e3,
            "Predicted (ms)": rows["predicted"] / 1e3,
            "Saved (ms)": rows["measured"] / 1e3,
            "Speed-up": rows["speedup"],
        }
    )
    caption = (
        "The saving that each first finding predicted, in a profile taken just before, and the "
        f"real one. {results.setting}."
    )
    return table.rename(WORDS).rename_axis("Workload"), caption
