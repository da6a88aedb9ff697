"""Browse a study's runs: choose a run, a metric and some points, and export what is on screen."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import ipywidgets as widgets
import pandas as pd

from ..paths import find_recorded
from ..report import PAGE_IN
from ..report.view import View, choices, gap_lines, narrowed, sweep_columns
from ..results import Run, read_run
from ..results.rows import point_cell
from .panel import Answer, ControlRow, NothingToDraw, Screen, error_html, lines_html
from .point_form import Measure, PointForm

EVERY = "(all)"  # the choice that puts a column on the x axis
_WIDE_RATIO = 20  # between a metric's values, past which its axis starts as logarithmic


class Explorer(widgets.VBox):
    """Controls that narrow a run's rows to one figure, with a form below to measure a new point.

    Args:
        find_runs: Returns the run folders to offer, by the names to show for them.
        measure: Measures the point in the form.
        exports: The folder under which each export gets a folder of its own.
        metric, suite, where: The selection that it opens on.
        preset: The form's first preset. None means the parameters of the run on screen.
        run_words: Returns a study's notebook as `labkit run` takes it, and then any options that
            it needs. They are for an export's commands.
    """

    def __init__(
        self,
        find_runs: Callable[[], Mapping[str, Path]],
        measure: Measure,
        exports: Path,
        metric: str | None = None,
        suite: str | None = None,
        where: Mapping[str, Any] | None = None,
        preset: str | None = None,
        run_words: Callable[[str], list[str]] = lambda study: [f"{study}.ipynb"],
    ) -> None:
        self._find_runs = find_runs
        self._folders: dict[str, Path] = {}
        self._exports = exports
        self._run_words = run_words
        # The user's last choice for each column. It comes back whenever a run has it.
        self._wanted = {name: point_cell(value) for name, value in (where or {}).items()}
        self._wanted.update(suite=suite or "", metric=metric or "")
        self._wanted_variants: dict[str, bool] = {}  # those that the user has turned on or off
        self._run: Run | None = None
        self._is_updating = False  # while the explorer moves its own controls
        self._scaled_for: tuple[str, str] | None = None  # the suite and metric of the y axis
        self._points: View | None = None  # as `view`, but with every variant
        self.view: View | None = None

        self.run = widgets.Dropdown(description="Run")
        self.path = widgets.Text(description="Or a folder", continuous_update=False)
        self.refresh = widgets.Button(description="Find new runs")
        self.suite = widgets.Dropdown(description="Suite")
        self.metric = widgets.Dropdown(description="Metric")
        self.logarithmic = widgets.Checkbox(description="Logarithmic", indent=False)
        self.filters: dict[str, widgets.Dropdown] = {}
        self.variants = widgets.SelectMultiple(description="Variants", rows=4)
        self._filter_row = ControlRow()
        self.screen = Screen()
        self.export = widgets.Button(description="Export")
        self.exported = widgets.HTML()
        self.form = PointForm(measure, self._show_measured, preset)
        run_row = ControlRow(self.run, self.path, self.refresh)
        metric_row = ControlRow(self.suite, self.metric, self.logarithmic)
        below = [self.screen, self.export, self.exported, self.form]
        super().__init__([run_row, metric_row, self._filter_row, *below])

        self.run.observe(self._load, "value")
        self.path.observe(self._show_typed_folder, "value")
        self.refresh.on_click(lambda _: self.find_new_runs())
        self.export.on_click(self._export)
        self._follow(self.suite, "suite")
        self._follow(self.metric, "metric")
        self.variants.observe(self._note_variants, "value")
        self._follow(self.logarithmic)
        self.find_new_runs()

    def find_new_runs(self) -> None:
        """Add them to the list, and read the run on screen again."""
        names = [self._list(name, folder) for name, folder in self._find_runs().items()]
        self._show(self.run.value or next(iter(names), None))

    def _show_typed_folder(self, _change: Any) -> None:
        if name := self.path.value.strip():
            self._show(self._list(name, find_recorded(name)))

    def _show_measured(self, folder: Path) -> None:
        self._show(self._list(f"measured here: {folder.parent.name}", folder))

    def _list(self, name: str, folder: Path) -> str:
        """Add a run to the list, unless it is there already. Returns the name that it has there."""
        for listed, other in self._folders.items():
            if os.path.realpath(other) == os.path.realpath(folder):
                return listed
        self._folders[name] = folder
        return name

    def _show(self, name: str | None) -> None:
        with self._updating():
            self.run.options = list(self._folders)
            self.run.value = name
        self._load()

    def _note_variants(self, change: Any) -> None:
        if self._is_updating:
            return
        for name in set(change["old"]) ^ set(change["new"]):
            self._wanted_variants[name] = name in change["new"]
        self._redraw(keep_variants=True)

    def _follow(self, control: Any, column: str | None = None) -> None:
        """Redraw when the user moves `control`, and remember the choice for its `column`."""

        def moved(_change: Any) -> None:
            if self._is_updating:
                return
            if column:
                self._wanted[column] = control.value
            self._redraw()

        control.observe(moved, "value")

    @contextlib.contextmanager
    def _updating(self) -> Iterator[None]:
        self._is_updating = True
        try:
            yield
        finally:
            self._is_updating = False

    def _load(self, _change: Any = None) -> None:
        if not self._is_updating:
            self._run = self._scaled_for = None
            self._redraw()

    def _redraw(self, keep_variants: bool = False) -> None:
        self.view = self._points = None
        self.exported.value = ""
        with self._updating():
            self.export.disabled = not self.screen.show(lambda: self._answer(keep_variants))
        self.form.offer(self._points)

    def _answer(self, keep_variants: bool) -> Answer:
        """Narrow the rows by one control after another. Each offers what those before it leave."""
        if self.run.value is None:
            raise NothingToDraw(
                "This study's first run will appear here, once the cells below have run."
            )
        self._run = self._run or read_run(self._folders[self.run.value])
        rows = self._run.results
        if rows.empty:
            raise NothingToDraw(f"{self._run.folder} has no rows yet.")
        if not self._wanted["suite"]:
            suites_with_metric = rows.loc[rows["metric"] == self._wanted["metric"], "suite"]
            self._wanted["suite"] = next(iter(suites_with_metric), "")
        rows = self._choose(self.suite, "suite", rows)
        rows = self._choose(self.metric, "metric", rows)
        rows, where = self._choose_points(rows)
        if not keep_variants:
            self._offer_variants(rows)
        self._choose_scale(rows)

        selection = (self._run, self.metric.value, self.suite.value, where)
        self._points = View(*selection)
        if rows["value"].isna().all():
            raise NothingToDraw("No variant has a value here.", *gap_lines(rows))
        if not self.variants.value:
            raise NothingToDraw("Choose one or more variants.")
        self.view = View(*selection, self.variants.value, self.logarithmic.value)
        is_drawn = rows["variant"].isin(self.variants.value)
        is_empty = ~rows["variant"].isin(_with_values(rows))
        lines = [self.view.caption(), *gap_lines(rows[is_drawn | is_empty])]
        return self.view.figure(PAGE_IN), lines

    def _choose(
        self, control: Any, column: str, rows: pd.DataFrame, default: str | None = None
    ) -> pd.DataFrame:
        """Offer the column's values, and return the rows that have the chosen one.

        That is the user's last choice if it is on offer, or else `default`, or else the first.
        """
        values = choices(rows, column)
        options = tuple(values) if column in ("suite", "metric") else (EVERY, *values)
        if control.options != options:
            control.options = options
        wanted = self._wanted.get(column)
        control.value = wanted if wanted in options else default or values[0]
        return rows if control.value == EVERY else narrowed(rows, column, control.value)

    def _choose_points(self, rows: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, str]]:
        """Show a filter for each column that varies. Returns the rows left and the fixed values."""
        counts = {name: len(choices(rows, name)) for name in sweep_columns(rows)}
        varying = [name for name, count in counts.items() if count > 1]
        x_column = max(varying, key=counts.__getitem__, default=None)
        where = {}
        for name in varying:
            if name not in self.filters:
                self.filters[name] = widgets.Dropdown(description=name)
                self._follow(self.filters[name], name)
            rows = self._choose(self.filters[name], name, rows, EVERY if name == x_column else None)
            if self.filters[name].value != EVERY:
                where[name] = self.filters[name].value
        self._filter_row.show(*(self.filters[name] for name in varying), self.variants)
        return rows, where

    def _offer_variants(self, rows: pd.DataFrame) -> None:
        """Select those that have values. The user's choices stand, unless they would leave none."""
        names = tuple(choices(rows, "variant"))
        valued = _with_values(rows)
        wanted = [name for name in names if self._wanted_variants.get(name, name in valued)]
        if names != self.variants.options:
            self.variants.options = names
        self.variants.value = wanted if set(wanted) & set(valued) else valued

    def _choose_scale(self, rows: pd.DataFrame) -> None:
        """Choose once for each metric, so that the user's own choice stands afterwards."""
        quantity = (self.suite.value, self.metric.value)
        if quantity != self._scaled_for:
            self._scaled_for = quantity
            values = rows["value"].dropna()
            self.logarithmic.value = bool(0 < _WIDE_RATIO * values.min() < values.max())

    def _export(self, _button: Any) -> None:
        assert self.view is not None
        study = self.view.run.record["study"]
        folders = (self._exports / f"{study}-{number}" for number in itertools.count(1))
        out = next(folder for folder in folders if not folder.exists())
        try:
            notebook, *options = self._run_words(study)
            self.view.export(out, notebook, options=options)
            self.exported.value = lines_html(f"Wrote {out}. To repeat it:", self.view.command(out))
        except Exception as error:
            self.exported.value = error_html(error)


def _with_values(rows: pd.DataFrame) -> list[str]:
    """The variants that have a value in any of these rows."""
    return list(rows.dropna(subset="value")["variant"].unique())
