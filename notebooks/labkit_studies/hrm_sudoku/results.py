"""A run of `hrm_sudoku`, as its figures, tables and findings look things up in it."""

from __future__ import annotations

from typing import NamedTuple

import pandas as pd

from labkit.report import listed, paragraph, series_label, shown_series
from labkit.results import Run

from .mix import ALL

_LABELS = {
    "{peer}": "{baseline}, all steps",
    "{peer}_fewest": "{baseline}, fewest steps",
    "{peer}_early_exit": "{baseline}, halting",
    "tiered": "{ours}, all steps",
    "early_exit": "{ours}, halting",
    "solve": "{ours}, solve",
}
_PHRASES = {
    "{peer}": "{baseline} with all steps",
    "{peer}_fewest": "{baseline} with the fewest steps",
    "{peer}_early_exit": "{baseline} with halting",
    "tiered": "{ours} with all steps",
    "early_exit": "{ours} with halting",
    "solve": "{ours}'s solve",
}


class Estimate(NamedTuple):
    """A value with its 95% interval. What the run lacks is NaN."""

    value: float
    low: float
    high: float

    def text(self, form: str, unit: str = "") -> str | None:
        """Such as `1.31× (1.30 to 1.33)`, or None without a value."""
        if pd.isna(self.value):
            return None
        interval = "" if pd.isna(self.low) else f" ({self.low:{form}} to {self.high:{form}})"
        return f"{self.value:{form}}{unit}{interval}".replace("-", "\N{MINUS SIGN}")


class Results:
    """The rows of `run`, with the names of its variants and grades."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.parameters = run.record["parameters"]
        self.on_gpu = self.parameters["device"].startswith("cuda")
        self.peer = peer = "compiled" if self.on_gpu else "eager"
        self.halting_peer = f"{peer}_early_exit"  # the strongest
        self.variants = [peer, f"{peer}_fewest", self.halting_peer, "tiered", "early_exit"]
        self.timed = [name for name in self.variants if pd.notna(self.value("throughput", name))]
        named = run.results.query("status == 'ok'").get("grade", [])
        grades = [g for g in dict.fromkeys(named) if pd.notna(g) and g not in (ALL, "")]
        files = run.record.get("files", {})
        self.extra_grades = [g for g in grades if f"extra_puzzles/{g}" in files]
        self.grades = [g for g in grades if g not in self.extra_grades]  # those that `all` mixes
        self.labels = _names(_LABELS, peer, "torch.compile" if self.on_gpu else "eager")
        self._phrases = _names(_PHRASES, peer, f"the {peer} baseline")
        self.conditions = self._conditions()
        self.caveat = "" if self.on_gpu else "Here, every variant runs torch's own operations."
        self.setting = paragraph(self.conditions, self.caveat)  # the end of each caption

    def label(self, variant: str) -> str:
        """A variant's name in a figure or a table."""
        return series_label(variant, self.labels)

    def phrase(self, variant: str) -> str:
        """A variant's name in a sentence. A style's new name for it stands there too."""
        label = self.label(variant)
        return self._phrases[variant] if label == self.labels[variant] else label

    def are_shown(self, *variants: str) -> bool:
        """Whether the style keeps all these variants, so that a caption may speak of them."""
        return len(shown_series(variants, self.labels)) == len(variants)

    def has(self, *metrics: str) -> bool:
        """Whether the run has a value of any of these metrics."""
        return any(len(self.run.rows(metric)) for metric in metrics)

    def value(self, metric: str, variant: str, grade: str = ALL, column: str = "value") -> float:
        return self.run.value(metric, column, variant=variant, grade=grade)

    def estimate(self, metric: str, variant: str, grade: str = ALL, scale: float = 1) -> Estimate:
        return Estimate(*(scale * self.value(metric, variant, grade, c) for c in Estimate._fields))

    def solved(self, metric: str, variant: str, grade: str = ALL) -> str | None:
        """A share in percent, such as `99.8 (99.4 to 99.9)`, or None without a value."""
        value, low, high = map(percent, self.estimate(metric, variant, grade))
        return f"{value} ({low} to {high})" if value and low else value

    def over_halting(self, variant: str) -> Estimate:
        """The speed over the halting peer's, with an interval that joins their far ends."""
        ours = self.estimate("throughput", variant)
        theirs = self.estimate("throughput", self.halting_peer)
        return Estimate(ours.value / theirs.value, ours.low / theirs.high, ours.high / theirs.low)

    def side_by_side(self, metrics: list[str], by: str) -> pd.DataFrame:
        """A column for each metric, and a row for each value of the column `by`, in order."""
        columns = {metric: self.run.values(metric, by) for metric in metrics}
        return pd.DataFrame(columns).sort_index()

    def extra_note(self) -> str:
        """Say which grades a figure or table has beyond those of `setting`, if it has any."""
        if not self.extra_grades:
            return ""
        names = listed(map(series_label, self.extra_grades))
        return f"The puzzles graded {names} are extra, and count in no total."

    def step_limit(self) -> str:
        """Say at which step the five variants end, if the run has that."""
        last_step = self.value("fixed_steps", self.peer)
        return "" if pd.isna(last_step) else f"Every puzzle ends by step {last_step:.0f}."

    def solver_note(self) -> str:
        """Say what the model and the exact solver ran on, in a run that timed both."""
        cpu = self.run.rows("solver_throughput", variant="exact")["note"].iloc[0]
        language = "Triton" if self.on_gpu else "PyTorch"
        return (
            f"The model ran in {language} on {self.run.record['device']}, and the exact solver in "
            f"Python and NumPy on one core of {cpu}. Dedicated solvers in compiled languages are "
            "far faster still, so the model is no fast way to solve Sudoku."
        )

    def _conditions(self) -> str:
        if self.parameters["device"] == "cpu":
            dtype = "float32"
        else:
            dtype = "the checkpoint's precision" if self.parameters["checkpoint"] else "bfloat16"
        puzzles = "test puzzles" if self.parameters["puzzles"] else "generated test puzzles"
        if self.grades:
            puzzles += f" graded {listed(map(series_label, self.grades))}"
        return f"Measured on {self.run.record['device']} in {dtype}, on {puzzles}."


def _names(templates: dict[str, str], peer: str, baseline: str) -> dict[str, str]:
    return {
        variant.format(peer=peer): words.format(baseline=baseline, ours=series_label("labkit"))
        for variant, words in templates.items()
    }


def percent(fraction: float) -> str | None:
    """To one decimal, or to two where one would round a share up to all puzzles."""
    if pd.isna(fraction):
        return None
    if 0.9995 <= fraction < 1 - 1e-12:  # an interval's end can miss 1 by a rounding
        return f"{min(100 * fraction, 99.99):.2f}"
    return f"{100 * fraction:.1f}"


def logit(value: float, form: str = "g") -> str:
    """Write a Q logit, with a true minus sign."""
    return format(value, form).replace("-", "\N{MINUS SIGN}")
