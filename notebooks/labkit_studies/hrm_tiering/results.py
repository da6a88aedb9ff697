"""A run of `hrm_tiering`, as its figures, tables and findings look things up in it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from labkit.report import select
from labkit.results import Run

from .variants import strongest_baseline
from .words import label

POINT = ["batch_size", "seq_len"]
POINT_LABEL = "batch × length"
MIB = 2**20
_LADDER_SUITES = ["latency", "levels", "hit_rate", "probes"]
# The tiles were tuned for the paper's model on a GPU, at these batch sizes and lengths.
_TUNED_MODEL = {"hidden_size": 512, "num_heads": 8, "expansion": 4}
_TUNED_SHAPES = {(1, 64), (1, 128), (4, 64), (8, 64), (8, 128), (32, 64), (32, 128)}
_TUNED_SHAPES |= {(batch, 82) for batch in (1, 8, 16, 384)} | {(1, 300), (8, 300)}
_TUNED_SHAPES |= {(batch, 97) for batch in (1, 2, 4, 16, 32, 384)}
_TUNED_SHAPES |= {(batch, 901) for batch in (1, 7, 16, 64)}
# A variant that could not run has one row that says why, under its suite's first metric.
_FAILS_UNDER = {"h_latency": "l_latency", "throughput": "latency"}


class Results:
    """The ladder's rows in `run`, the two variants that it compares, and its setting in words."""

    def __init__(self, run: Run) -> None:
        of_ladder = run.results["suite"].isin(_LADDER_SUITES)
        self.has_other_suites = not of_ladder.all()
        self.run = run = replace(run, results=run.results[of_ladder])
        parameters = run.record["parameters"]
        name = parameters.get("model", "hrm")
        self.has_one_level = name != "hrm"
        valued = run.results.query("status == 'ok'")
        self.peer = strongest_baseline(set(valued["variant"])) or "tiered"
        self.pair = list(dict.fromkeys([self.peer, "tiered"]))
        self.on_gpu = parameters["device"].startswith("cuda")
        has_tuned_sizes = _TUNED_MODEL.items() <= parameters.items()
        self._is_tuned_model = self.on_gpu and name == "hrm" and has_tuned_sizes

        layers = "{L_layers}" if self.has_one_level else "{H_layers}+{L_layers}"
        sizes = (
            "hidden size {hidden_size:,}, " + layers + " layers and {H_cycles}×{L_cycles} cycles"
        )
        model = sizes.format(**parameters) + (f" of {label(name)}" if self.has_one_level else "")
        self.conditions = (
            f"Measured on {run.record['device']} in bfloat16, with warm caches, at {model}."
        )
        self.setting = self.conditions
        shapes = valued.reindex(columns=POINT).dropna().drop_duplicates()
        if self.on_gpu and len(shapes):
            tuned = _some_shapes(self.tuned_on(shapes).sum(), len(shapes))
            self.setting += f" Tiles were tuned on {tuned}."

    def has(self, *metrics: str, variant: str | None = None) -> bool:
        """Whether the run has a value of any of these metrics, for `variant` if that is given."""
        equal = {} if variant is None else {"variant": variant}
        return any(len(self.run.rows(metric, **equal)) for metric in metrics)

    def values(self, metric: str, variant: str) -> pd.Series:
        """One variant's values, by point."""
        return self.run.values(metric, POINT, variant=variant).sort_index()

    def ratios(self, metric: str, top: str, bottom: str) -> pd.Series:
        """One variant's values over another's, at the points that have both."""
        return (self.values(metric, top) / self.values(metric, bottom)).dropna()

    def speedups(self) -> pd.DataFrame:
        """The rows of the tiered model's speed over the peer's, where there is a value."""
        return self.rows("speedup", ["tiered"]).dropna(subset="value")

    def rows(self, metric: str, variants: Sequence[str] = ()) -> pd.DataFrame:
        """A row for each point and variant, with or without a value. By default, of the pair."""
        by, names = [*POINT, "variant"], list(variants or self.pair)
        found = select(self.run.results, metric, by, variant=names)
        first = select(self.run.results, _FAILS_UNDER.get(metric, metric), by, variant=names)
        failures = first[first["status"] != "ok"]
        return pd.concat([found, failures]).drop_duplicates(by).sort_values(POINT)

    def tuned_on(self, rows: pd.DataFrame) -> np.ndarray:
        """Say for each row whether the tiles were tuned on its model and shape."""
        return pd.MultiIndex.from_frame(rows[POINT]).isin(_TUNED_SHAPES) & self._is_tuned_model


def _some_shapes(count: int, total: int) -> str:
    if total == 1:
        return "this shape" if count else "other shapes"
    return f"all {total} shapes" if count == total else f"{count or 'none'} of the {total} shapes"
