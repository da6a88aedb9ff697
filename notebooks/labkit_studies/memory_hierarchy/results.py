"""The views of a run that its figures, tables and findings share."""

from __future__ import annotations

import math
from types import SimpleNamespace

import pandas as pd

from labkit.hardware import Level, find_levels
from labkit.report import significant
from labkit.results import Run

PRECISIONS = {name: name.upper() for name in ("fp32", "tf32", "fp16", "bf16", "fp8")}


class Results:
    """The two curves, the rated cache sizes by name, and the levels that were found, by name."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.parameters = SimpleNamespace(**run.record["parameters"])
        self.device = run.record["device"]
        is_cpu = self.parameters.device == "cpu"
        self.probed = f"one core of {self.device}" if is_cpu else self.device
        self.matmul_size = max(self.parameters.matmul_sizes)
        self.latency = run.rows("load_latency")
        self.bandwidth = run.rows("bandwidth", suite="bandwidth")
        sizes = {f"L{level}": self.rated(f"l{level}_size") for level in (1, 2, 3)}
        self.caches = {name: size for name, size in sizes.items() if size > 0}
        levels = find_levels(run.values("load_latency", "working_set").items())
        self.levels = dict(zip(self._names(levels), levels, strict=True))

    def ceiling(self, variant: str, metric: str) -> float:
        """A value of the `ceilings` suite, or NaN."""
        return self.run.value(metric, variant=variant, suite="ceilings")

    def rated(self, metric: str) -> float:
        return self.ceiling("datasheet", metric)

    def largest_matmul(self, precision: str, metric: str) -> float:
        return self.run.value(metric, variant=precision, size=self.matmul_size)

    def precisions(self) -> list[str]:
        """The precisions whose largest matmul was timed."""
        names = self.parameters.precisions
        return [name for name in names if pd.notna(self.largest_matmul(name, "matmul_rate"))]

    def rated_size(self, name: str) -> float | None:
        """The size of the cache that ends with this level. An earlier step of a cache has none."""
        cache = _cache_of(name)
        last_step = [other for other in self.levels if _cache_of(other) == cache][-1]
        return self.caches.get(cache) if name == last_step else None

    def bandwidths(self, level: Level) -> pd.Series:
        """Over the level's plateau. If the SMs shared out some of its sets, only those count."""
        rows = self.bandwidth
        if len(rows):
            rows = rows[rows["working_set"].between(level.first, level.last)]
        shared_out = rows[~read_by_every_sm(rows)]
        return shared_out["value"] if len(shared_out) else rows["value"]

    def _names(self, levels: list[Level]) -> list[str]:
        """Levels that lie in one cache are numbered, as in `L2, step 1`."""
        caches = [self._cache_holding(middle_of(level)) for level in levels]
        return [
            f"{cache}, step {caches[: i + 1].count(cache)}" if caches.count(cache) > 1 else cache
            for i, cache in enumerate(caches)
        ]

    def _cache_holding(self, size: float) -> str:
        for name, cache_bytes in self.caches.items():
            if size <= cache_bytes:
                return name
        return "DRAM" if self.caches else "level"


def _cache_of(level_name: str) -> str:
    return level_name.partition(",")[0]


def middle_of(level: Level) -> float:
    """The plateau's middle on a logarithmic axis."""
    return (level.first * level.last) ** 0.5


def read_by_every_sm(rows: pd.DataFrame) -> pd.Series:
    """Which rows are of a set that was too small to share out among the SMs."""
    return rows["note"].str.contains("every SM")


def bytes_text(size: float) -> str:
    """Such as `26.5 MiB`."""
    power = min(3, max(1, int(math.log2(max(size, 1)) // 10)))
    unit = ["KiB", "MiB", "GiB"][power - 1]
    return f"{float(significant(size / 1024**power)):g} {unit}"
