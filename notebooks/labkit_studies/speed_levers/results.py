"""The views of a run that its figures, tables and findings share."""

from __future__ import annotations

from types import SimpleNamespace

import pandas as pd

from labkit.results import Run

from .configurations import MAIN_COMBINATIONS, main_configurations

_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


class Results:
    """Times are of the first batch. Cosines are of every batch."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.parameters = p = SimpleNamespace(**run.record["parameters"])
        self.setting = (
            f"Measured on {run.record['device']}: one block, width {p.width:,}, {p.heads} heads, "
            f"batches of {p.batch_size}×{p.length} tokens, in {self._dtype()}."
        )
        main = main_configurations(p.configurations)
        first = [name for name in MAIN_COMBINATIONS if name in main]
        self.shown = first + [name for name in main if name not in first]
        self.timed = [name for name in self.shown if pd.notna(self.of(name, "latency"))]
        # A row for each batch, and a column for each configuration.
        self.cosines = run.values("cosine", ["batch", "variant"]).unstack()

    def of(self, name: str, metric: str, column: str = "value") -> float:
        """A configuration's value in the `step` suite, or NaN."""
        return self.run.value(metric, column, variant=name, suite="step")

    def milliseconds(self, name: str, metric: str = "latency") -> float:
        return 1e-3 * self.of(name, metric)

    def mebibytes(self, metric: str) -> pd.Series:
        """Each configuration's memory at the largest budget."""
        return self.run.values(metric, "variant", budget=max(self.parameters.memory_steps)) / 2**20

    def memory_by_budget(self) -> dict[str, pd.Series]:
        """For each configuration, the bytes of the loss's gradient alone, by rising budget."""
        memory = self.run.values("gradient_memory", ["budget", "variant"])
        rows = memory.reset_index().sort_values("budget", kind="stable")
        groups = rows.groupby("variant", sort=False)
        return {str(name): own.set_index("budget")["value"] for name, own in groups}

    def _dtype(self) -> str:
        if not self.parameters.device.startswith("cuda"):
            return "float32"
        return "float32 (from Ampere on, TF32 matmuls, and tuned steps mostly float16)"


def decimals(number: float | None, places: int = 5) -> str | None:
    return None if pd.isna(number) else f"{number:.{places}f}"


def scientific(number: float) -> str:
    """Write a finite number as in `1.5×10⁻⁴`."""
    digits, exponent = f"{number:.1e}".split("e")
    power = f"10{str(int(exponent)).translate(_RAISED)}"
    return power if digits == "1.0" else f"{digits}×{power}"
