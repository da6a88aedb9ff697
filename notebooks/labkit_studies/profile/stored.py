"""A profile in a run folder: its totals as rows, and its tables and findings as artifacts."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path

from labkit.cost import TimeProfile
from labkit.results import Row

SUBSYSTEMS = ("attention", "linear", "norm", "cache", "communication", "other")
_SOURCES = {"DATASHEET": "by its data sheet", "SUPPLIED": "by the figures that were supplied"}


def total_rows(found: TimeProfile) -> Iterator[Row]:
    """Every profile has the same rows, so that two runs can be compared.

    A comparison judges only `busy`, and only a GPU's. The others vary too much in a single run.
    """
    clock = "device" if found.on_gpu else "wall"

    def time_row(variant: str, metric: str, us: float, better: str = "neither") -> Row:
        return Row(variant, metric, us, "us", clock=clock, cache="warm", better=better)

    operators = found.operators
    yield time_row("whole", "busy", found.busy_us, "lower" if found.on_gpu else "neither")
    yield time_row("whole", "idle", found.idle_us)
    yield time_row("whole", "copying", found.copy_us)
    if found.unprofiled_us is not None:
        yield time_row("whole", "profiler", found.profiler_us)
        yield time_row("whole", "unprofiled", found.unprofiled_us)
    yield Row("whole", "kernels", found.kernels["calls"].sum())
    yield Row("whole", "attributed_share", found.attributed_share, "fraction")
    for name in SUBSYSTEMS:
        yield time_row(name, "time", operators["time_us"][operators["subsystem"] == name].sum())


def save(found: TimeProfile, description: str, data: Path, text: Path) -> None:
    """Write what the figures are drawn from to `data`, and the printed profile to `text`."""
    spec = found.hardware
    content = {
        "description": description,
        "hardware": spec
        and f"{(*spec.names, spec.key)[0]}, {_SOURCES.get(spec.label, 'by estimated figures')}",
        "peak_tflops": found.peak_tflops,
        "gb_s": spec and spec.bandwidth_gb_s,
        "findings": [dataclasses.asdict(finding) for finding in found.findings()],
        "operators": json.loads(found.operators.to_json(orient="records")),
    }
    data.write_text(json.dumps(content, indent=1) + "\n", "utf-8")
    text.write_text(f"This is {description}.\n\n{found}\n", "utf-8")
