"""What an ablation's figures and captions show, picked from its rows."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from ..results import Row
from .selection import select
from .series import Words, series_label, shown_series

CLOSEST = 1e-7  # to a cosine of 1, where a log axis has to end
_WORDS = {"base": "baseline", "full": "all levers"}


class AblationResults:
    """The arguments are those of `ablation_figures`. What the style drops is left out.

    Attributes:
        times: A row for each variant, with its speed-up, its cosines and whether it is a peer.
        placed: The rows of `times` that have both a time and a cosine.
        levers: The speed-up of each lever alone.
        interactions: A row for each pair of those levers.
        cosines: A row for each batch and a column for each variant.
    """

    def __init__(
        self,
        rows: Iterable[Row] | pd.DataFrame,
        shown: Iterable[str] | None,
        peers: Iterable[str],
        cosines: pd.DataFrame | None,
        words: Words,
    ) -> None:
        table = rows if isinstance(rows, pd.DataFrame) else pd.DataFrame(map(vars, rows))
        table = table.astype(dict.fromkeys(["value", "low", "high"], float))
        times, cosine_rows, speedups, interactions = (
            select(table, metric, ["variant"]).set_index("variant")
            for metric in ("latency", "cosine", "speedup", "interaction")
        )
        self.words = {**_WORDS, **(words or {})}
        for name in times.index:
            if "+" in name:
                self.words.setdefault(name, " + ".join(map(self.label, name.split("+"))))
        self.cosines = cosine_rows[["value"]].T if cosines is None else cosines

        names = times.index if shown is None else [name for name in shown if name in times.index]
        times = times.loc[self._shown(names)]
        self.times = times.assign(
            speedup=speedups["value"].reindex(times.index),
            worst_cosine=self.cosines.min().reindex(times.index),
            best_cosine=self.cosines.max().reindex(times.index),
            peer=times.index.isin(list(peers)),
        )
        self.placed = self.times.dropna(subset=["value", "worst_cosine"])
        levers = self._shown(speedups.index[speedups["note"].str.endswith("alone")])
        self.levers = speedups.loc[levers]
        pairs = [pair for pair in interactions.index if set(pair.split("+")) <= set(levers)]
        self.interactions = interactions.loc[pairs]
        is_slow = times["value"].max() >= 1e3
        self.scale = 1e-3 if is_slow else 1.0
        self.unit = "ms" if is_slow else "µs"

    def label(self, name: str) -> str:
        return series_label(name, self.words)

    def _shown(self, names: Sequence[str]) -> list[str]:
        shown = shown_series(names, self.words)
        if len(names) and not shown:
            raise ValueError(f"the style drops {', '.join(names)}, so a figure has no series left")
        return shown


def pareto_front(times: pd.Series, cosines: pd.Series) -> list[str]:
    """Return the variants that are closer to the reference than every faster one, fastest first."""
    gaps = (1 - cosines).clip(lower=CLOSEST)
    front = []
    least = np.inf
    for name in times.sort_values().index:
        if gaps[name] < 0.99 * least:  # or rounding would put equal results on the front
            front.append(name)
            least = gaps[name]
    return front
