"""What a run of `profile` holds, read once for its figures, tables and findings."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import pandas as pd

from labkit.results import Run

WORDS = {
    "prefill": "Prefill",
    "decode": "Decode",
    "decode_graph": "Decode in a graph",
    "train": "Training step",
    "vit": "Vision transformer",
    "experts": "Mixture of experts",
    "hrm": "HRM",
    "trace": "Trace",
    "prefill_graph": "Prefill in a graph",
    "train_graph": "Training step in a graph",
}
ACTIONS = {
    "fuse": "fuse pointwise operators",
    "graph": "capture a graph",
    "wait": "remove a wait",
    "stall": "overlap the host's other work",
    "shape": "pad a matmul",
    "precision": "use the tensor cores",
    "attention": "fuse attention",
    "optimizer": "fuse the optimizer",
    "communication": "overlap communication",
    "kernel": "find a better kernel",
}
_TOTALS = [
    "busy", "idle", "copying", "profiler", "unprofiled", "latency", "kernels", "attributed_share",
]  # fmt: skip
_NUMBERS = ["calls", "time_us", "flops", "bytes", "floor_us", "excess_us"]


@dataclass(frozen=True)
class Stored:
    """One workload's profile, as `stored.save` wrote it."""

    description: str
    hardware: str | None
    peak_tflops: float | None
    gb_s: float | None
    findings: list[dict[str, Any]]
    operators: pd.DataFrame


class Results:
    """`totals` and `fixes` have a row for each workload. `profiles` has their operators."""

    def __init__(self, run: Run) -> None:
        self.run = run

        def by_workload(metric: str, variant: str, suite: str, column: str = "value") -> pd.Series:
            return run.values(metric, "workload", column, variant=variant, suite=suite)

        totals = pd.DataFrame({name: by_workload(name, "whole", "workloads") for name in _TOTALS})
        self.totals = totals.loc[by_workload("busy", "whole", "workloads").index]
        self.profiles = {name: self._read(name) for name in self.totals.index}
        self.fixes = pd.DataFrame(
            {
                "kind": by_workload("saving", "predicted", "fixes", "note"),
                "predicted": by_workload("saving", "predicted", "fixes"),
                "measured": by_workload("saving", "after", "fixes"),
                "before": by_workload("latency", "before", "fixes"),
                "speedup": by_workload("speedup", "after", "fixes"),
                "low": by_workload("speedup", "after", "fixes", "low"),
                "high": by_workload("speedup", "after", "fixes", "high"),
            }
        ).dropna(subset="measured")
        self.fixes = self.fixes.loc[by_workload("saving", "after", "fixes").index]

    @property
    def setting(self) -> str:
        """The device and the precision, for a caption."""
        if "trace" in self.profiles:
            return "The times are the trace's"
        record = self.run.record
        return f"Measured on {record['device']}, in {record['parameters']['dtype']}"

    def _read(self, workload: str) -> Stored:
        if workload not in WORDS:
            raise ValueError(f"the run has an unknown workload, {workload}")
        content = json.loads((self.run.folder / "artifacts" / f"{workload}.json").read_bytes())
        operators = pd.DataFrame(content.pop("operators")).astype(dict.fromkeys(_NUMBERS, float))
        return Stored(**content, operators=operators)
