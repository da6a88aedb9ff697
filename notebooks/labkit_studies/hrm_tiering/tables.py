"""The tables of `hrm_tiering`. Each has a row for each point and variant."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from labkit.report import paragraph

from .results import MIB, POINT, POINT_LABEL, Results
from .variants import LADDER
from .words import label


class _Table(NamedTuple):
    caption: str
    columns: dict[str, str]  # header -> metric
    every_rung: bool = False  # and not only the peer and `tiered`


def _spread(metric: str) -> dict[str, str]:
    suffixes = {"Median": "", "Mean": "_mean", "Min": "_min", "Max": "_max", "S.d.": "_std"}
    return {f"{kind} (µs)": metric + suffix for kind, suffix in suffixes.items()}


_TABLES = {
    "summary": _Table(
        "One ACT step of the strongest baseline and of the tiered model. Latency is the median "
        "device time, and wall is the median time that a caller waits. Peak is the peak memory, "
        "and saved is how much less of it the tiered model needs.",
        {
            "Latency (µs)": "latency",
            "Speed-up": "speedup",
            "Wall (µs)": "wall_latency",
            "Sequences/s": "throughput",
            "Peak (MiB)": "peak_memory",
            "Saved (MiB)": "memory_saved",
        },
    ),
    "latency": _Table(
        "The device time of one ACT step, as each lever is added. The gain is the speed over the "
        "rung before, and the error is relative to the model in float32.",
        _spread("latency") | {"Gain": "lever_gain", "Error (%)": "relative_error"},
        every_rung=True,
    ),
    "l_level": _Table(
        "The time of one L-level call. A sample is the mean over the calls of a step.",
        _spread("l_latency"),
    ),
    "h_level": _Table(
        "The time of one H-level call. A sample is the mean over the calls of a step.",
        _spread("h_latency"),
    ),
    "stages": _Table(
        "How a step's time divides. H/L is the time of an H-level call over that of an L-level "
        "call. The arrows are the hand-overs of a state, timed alone. Levels is the two levels' "
        "share of the time.",
        {
            "H/L": "h_l_ratio",
            "H→L (µs)": "h_to_l_transfer",
            "L→H (µs)": "l_to_h_transfer",
            "Levels (%)": "compute_share",
        },
    ),
    "tiers": _Table(
        "Peak memory by tier. The L level's is meant for L2, and the rest, with the H level's, "
        "for DRAM.",
        {"L level (MiB)": "peak_memory_sram", "The rest (MiB)": "peak_memory_dram"},
    ),
    "hit_rate": _Table(
        "The share of a level's reads that hit in L2, and the bytes that one call misses and so "
        "takes from DRAM.",
        {
            "L hits (%)": "sram_hit_rate_l",
            "H hits (%)": "sram_hit_rate_h",
            "L misses (MiB)": "dram_read_l",
            "H misses (MiB)": "dram_read_h",
        },
        every_rung=True,
    ),
    "sensors": _Table(
        "The GPU's utilisation, power, temperature and SM clock, while it repeats one ACT step "
        "without a pause.",
        {
            "Busy (%)": "gpu_utilization",
            "Power (W)": "power",
            "Temp. (°C)": "temperature",
            "Clock (MHz)": "sm_clock",
        },
    ),
}
_SCALES = {"B": 1 / MIB, "fraction": 100}  # from a row's unit to a header's; others are the same
_RUNGS = {name: place for place, name in enumerate(LADDER)}


def captioned(results: Results) -> Iterator[tuple[str, pd.DataFrame, str]]:
    """Yield the name, the contents and the caption of each table for which the run has rows."""
    for name, table in _TABLES.items():
        columns = {}
        note = ""
        for header, metric in table.columns.items():
            rows = results.rows(metric, list(LADDER) if table.every_rung else results.pair)
            rows = rows.set_index([*POINT, "variant"])
            if rows["value"].notna().any():
                columns[header] = rows["value"] * rows["unit"].map(_SCALES).fillna(1)
            if (rows["label"] == "SIMULATED").any():
                note = "These values are simulated, and not read from counters."
        if columns:
            contents = pd.DataFrame(columns).sort_index(key=_in_ladder_order)
            names = [(f"{size}×{length}", label(rung)) for size, length, rung in contents.index]
            contents.index = pd.MultiIndex.from_tuples(names, names=["Shape", "Variant"])
            caption = paragraph(table.caption, note, f"A shape is {POINT_LABEL}.", results.setting)
            yield name, contents, caption


def _in_ladder_order(level: pd.Index) -> pd.Index:
    return level.map(_RUNGS) if level.name == "variant" else level
