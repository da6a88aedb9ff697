"""One metric of a run, filtered: what an explorer shows, and what `labkit plot` draws."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import yaml
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..paths import shell_path
from ..results import Run
from ..results.exports import Kept, write_exports
from ..results.races import is_race
from ..results.reader import has_chosen_points
from ..results.rows import COLUMNS, RECORD, point_cell
from .charts import draw_points, legend, new_figure
from .figure_files import figure_files
from .latex import latex_label
from .paper_style import COLUMN_IN, DEFAULT, PAGE_IN, PaperStyle, load_style, shipped_styles
from .race_results import functions_of
from .selection import point_labels
from .series import series_label, shown_series
from .styling import current_style
from .tables import UNITS, render_table

MOST_POINTS = 3000  # on a numeric x axis
_MOST_CATEGORIES = 64  # on any other x axis
_STYLE_FILE = "figure.style.yaml"  # an export's copy of a user's own style
_MOST_SLANTED = 24  # categories; more have upright labels
# What one column of a paper has room for.
_COLUMN_SERIES = 8
_COLUMN_CATEGORIES = 8
_COLUMN_MARKERS = 32  # side by side
_COLUMN_CHARACTERS = 24  # of a label
_AXES_HEIGHT_IN = 2.2
_LEGEND_ROW_IN = 0.15
_LEGEND_ENTRY_IN = 1.4  # its usual width
_CHARACTER_IN = 0.05


class View:
    """Columns that `where` leaves open, and that still vary, make the x axis."""

    def __init__(
        self,
        run: Run,
        metric: str,
        suite: str | None = None,
        where: Mapping[str, str] | None = None,
        variants: Sequence[str] = (),
        log: bool = False,
    ) -> None:
        rows = narrowed(run.results, "metric", metric)
        self.run = run
        self.metric = metric
        self.log = log
        self.where = dict(where or {})
        self.suite = suite or _first_suite(rows, self.where, variants)
        rows = narrowed(rows, "suite", self.suite)
        columns = sweep_columns(rows)
        rows = _asked_for(rows, self.where, variants)
        self.variants = list(variants) or choices(rows, "variant")
        self.rows = rows[rows["variant"].isin(self.variants)]
        self.x = [name for name in columns if self.rows[name].nunique(dropna=False) > 1]
        self._fixed = {
            name: cells(self.rows, name).iloc[0] for name in columns if name not in self.x
        }

    def figure(self, width_in: float | None = None) -> Figure:
        """Draw the rows. By default the figure is one column wide, if they fit in one."""
        self._check_drawable()
        variants = shown_series(self.variants)
        if not variants:
            raise ValueError(f"the style drops every variant: {', '.join(self.variants)}")
        rows = self.rows[self.rows["variant"].isin(variants)]
        x = self.x or ["variant"]
        series = [series_label(name) for name in variants] if self.x else []
        categories = self._categories(rows)

        width_in = width_in or (COLUMN_IN if _fits_column(series, categories) else PAGE_IN)
        legend_rows = math.ceil(len(series) / (width_in // _LEGEND_ENTRY_IN))
        height_in = _AXES_HEIGHT_IN + _LEGEND_ROW_IN * legend_rows
        height_in += _CHARACTER_IN * max(map(len, categories), default=0)
        with new_figure(width_in, height_in) as (figure, axes):
            axes.set(xlabel=" × ".join(map(_in_words, x)), ylabel=self._quantity())
            draw_points(axes, rows, x, variants, log=self.log)
            if categories:
                _label_every_category(axes, categories)
            self._mark_values(axes)
            if series:
                legend(figure)
        return figure

    def caption(self) -> str:
        """What the figure shows, where that was measured, and what its marks mean."""
        caption = self._subject()
        valued = self.rows.dropna(subset="value")
        if valued["low"].notna().any():
            caption += " Vertical bars are 95% intervals."
        if not_measured := sorted(set(valued["label"]) - {"MEASURED"}):
            caption += f" Hollow markers are {' or '.join(not_measured).lower()}, not measured."
        return caption

    def command(self, out: Path) -> str:
        words = ["labkit", "plot", shell_path(self.run.folder), f"--suite={self.suite}"]
        words += [f"--metric={self.metric}", *(f"--where={k}={v}" for k, v in self.where.items())]
        words += [f"--variant={name}" for name in self.variants]
        if self.log:
            words.append("--log")
        style = current_style()
        if not _is_shipped(style):
            words.append(f"--style={shell_path(out / _STYLE_FILE)}")
        elif style != DEFAULT:
            words.append(f"--style={style.name}")
        return shlex.join([*words, f"--out={shell_path(out)}"])

    def export(
        self, out: Path, notebook: str, overwrite: bool = False, options: Sequence[str] = ()
    ) -> list[Kept]:
        """Write the figure, its caption, its table, and the commands that give them again.

        `notebook` is the study, as `labkit run` takes it, and `options` are any that it needs.
        """
        if (out / RECORD).exists():
            raise ValueError(f"{out} is a run's own folder; export to another")
        kept = [*sweep_columns(self.rows), "variant", "value", "low", "high", "n", "unit", "label"]
        if gap_lines(self.rows):
            kept += ["status", "note"]
        rows = self.rows[kept].reset_index(drop=True)
        table = render_table(rows, self._subject(), self._label("table"))
        formats = ("pdf", "svg", "png")
        files = figure_files(
            "figure", self.figure(), self.caption(), self._label("figure"), formats
        )
        files |= {f"table.{suffix}": text for suffix, text in table.items()}
        if not _is_shipped(current_style()):
            files[_STYLE_FILE] = _style_text(current_style())
        lines = ["# To draw this again:", self.command(out), "# To measure it again:"]
        files["commands.txt"] = "\n".join([*lines, *self._measuring(notebook, options), ""])
        out.mkdir(parents=True, exist_ok=True)
        return write_exports(out, files, "plot_", overwrite=overwrite)  # no other command's lists

    def _measuring(self, notebook: str, options: Sequence[str]) -> list[str]:
        if is_race(self.run.record):
            return ["# Run the script or cell that called labkit.race."]
        given = [*parameter_words(self.run.record), *options]
        if not has_chosen_points(self.run.record):
            return [shlex.join(["labkit", "run", notebook, *given, "-p", "suites", self.suite])]
        columns = [f"{name}=" + cells(self.rows, name) for name in sweep_columns(self.rows)]
        points = dict.fromkeys(zip(*columns, strict=True)) or [()]
        return [shlex.join(["labkit", "measure", notebook, self.suite, *p, *given]) for p in points]

    def _label(self, kind: str) -> str:
        """It names the selection, so that a paper can have several views of one run."""
        fixed = [f"{name}-{value}" for name, value in self.where.items()]
        name = ":".join([self.suite, self.metric, *fixed])
        return latex_label(kind, self.run.record["study"], name)

    def _subject(self) -> str:
        """The sentences that the figure's caption and the table's share."""
        record = self.run.record
        valued = self.rows.dropna(subset="value")
        subject = self._quantity()
        if self.x:
            subject += f" against {' and '.join(map(_in_words, self.x))}"
        fixed = [f"{_in_words(name)} {value}" for name, value in self._fixed.items() if value]
        if fixed:
            subject += f", at {', '.join(fixed)}"

        setting = [record["device"]]
        if not is_race(record):
            setting.append(f"preset {record['preset']}")
        if dtype := record["parameters"].get("dtype"):
            setting.append(str(dtype))
        setting += [f"{cache} caches" for cache in valued["cache"].unique() if cache]
        setting += [f"{clock} clock" for clock in valued["clock"].unique() if clock]
        origin = f"From the suite {self.suite} of {record['study']}: {', '.join(setting)}."
        notes = valued["note"].unique()
        if len(notes) == 1 and notes[0] and not self._race_peer():  # such as the peer of a ratio
            origin += f" Note: {notes[0].rstrip('.')}."
        return f"{subject[0].upper()}{subject[1:]}. {origin}"

    def _quantity(self) -> str:
        units = [UNITS.get(unit, unit) for unit in self.rows["unit"].unique() if unit]
        peer = self._race_peer()
        metric = f"speed-up over {peer}" if peer else _in_words(self.metric)
        return f"{metric} ({', '.join(units)})" if units else metric

    def _race_peer(self) -> str:
        """What the metric is a speed-up over, if it is one of a race's speed-ups."""
        if not is_race(self.run.record):
            return ""
        if self.metric == "speedup":
            return series_label(functions_of(self.run)[0])
        return "the best of the others" if self.metric == "speedup_over_best" else ""

    def _check_drawable(self) -> None:
        x = self.x or ["variant"]
        count = len(self.rows.drop_duplicates(x))
        if count > (MOST_POINTS if self._has_numeric_x() else _MOST_CATEGORIES):
            raise ValueError(f"{count} points are too many to read; choose one {' or '.join(x)}")
        if self.rows["value"].isna().all():
            raise ValueError(f"no value to draw: {'; '.join(gap_lines(self.rows))}")
        if self.log and (self.rows["value"] <= 0).any():
            raise ValueError("a logarithmic axis would hide the values that are not above 0")

    def _has_numeric_x(self) -> bool:
        if len(self.x) != 1:
            return False
        column = self.rows[self.x[0]]
        return pd.api.types.is_any_real_numeric_dtype(column) and bool(column.notna().all())

    def _categories(self, rows: pd.DataFrame) -> list[str]:
        """The labels along the x axis. A numeric axis has none."""
        if self._has_numeric_x():
            return []
        if self.x:
            return list(dict.fromkeys(point_labels(rows, self.x)))
        return [series_label(name) for name in rows["variant"]]

    def _mark_values(self, axes: Axes) -> None:
        low, high = axes.get_ylim()
        if not self.log:
            axes.yaxis.set_major_formatter(lambda y, _: f"{y:,.10g}")
        elif high < 4 * low:  # too narrow for steps within a power of ten
            axes.yaxis.set_major_locator(MaxNLocator(6))
            axes.set_yticks([], minor=True)


def _in_words(name: str) -> str:
    return name.replace("_", " ")


def _is_shipped(style: PaperStyle) -> bool:
    return style.name in shipped_styles() and style == load_style(style.name)


def _style_text(style: PaperStyle) -> str:
    """All that the style sets, as a file that needs no other."""
    values = dataclasses.asdict(style)
    del values["name"], values["given"]
    return yaml.safe_dump(
        {key: value for key, value in values.items() if value and style.sets(key)}
    )


def _fits_column(series: Sequence[str], categories: Sequence[str]) -> bool:
    return (
        len(series) <= _COLUMN_SERIES
        and len(categories) <= _COLUMN_CATEGORIES
        and len(series) * len(categories) <= _COLUMN_MARKERS
        and all(len(label) <= _COLUMN_CHARACTERS for label in (*series, *categories))
    )


def _label_every_category(axes: Axes, labels: Sequence[str]) -> None:
    """`draw_points` leaves some labels out of a long axis, but nobody could guess these."""
    places = range(len(labels))
    if len(labels) > _MOST_SLANTED:
        axes.set_xticks(places, labels, rotation=90, ha="center", rotation_mode="default")
    elif len(axes.get_xticks()) < len(labels):
        axes.set_xticks(places, labels, rotation=45, ha="right", rotation_mode="anchor")


def gap_lines(rows: pd.DataFrame) -> list[str]:
    """Name each variant that lacks a value, once for each status, with the first reason."""
    missing = rows[rows["status"] != "ok"].drop_duplicates(["variant", "status"])
    by_cause = missing.groupby(["status", "note"], sort=False)["variant"]
    return [f"{', '.join(names)}: {status}, {note}" for (status, note), names in by_cause]


def sweep_columns(rows: pd.DataFrame) -> list[str]:
    """Return the columns that name the points of these rows."""
    return [name for name in rows.columns[1 : -len(COLUMNS)] if (cells(rows, name) != "").any()]


def first_point(rows: pd.DataFrame) -> dict[str, str]:
    """Return the first row's point, as results.csv spells it."""
    first = rows.head(1)
    return {name: cells(first, name).iloc[0] for name in sweep_columns(first)}


def cells(rows: pd.DataFrame, column: str) -> pd.Series:
    """Return a column's values as results.csv spells them."""
    values = rows[column].astype(object)
    return values.map({x: "" if pd.isna(x) else point_cell(x) for x in values.unique()}).fillna("")


def choices(rows: pd.DataFrame, column: str) -> list[str]:
    numeric = pd.api.types.is_numeric_dtype(rows[column])
    return list(cells(rows.sort_values(column) if numeric else rows, column).unique())


def _first_suite(rows: pd.DataFrame, where: Mapping[str, str], variants: Sequence[str]) -> str:
    """The first suite that has what was asked for, or else the first of all."""
    for suite, own in rows.groupby("suite", sort=False):
        with contextlib.suppress(ValueError):
            _asked_for(own, where, variants)
            return str(suite)
    return rows["suite"].iloc[0]


def _asked_for(
    rows: pd.DataFrame, where: Mapping[str, str], variants: Sequence[str]
) -> pd.DataFrame:
    """One suite's rows at `where`. It refuses a column, a value or a variant that they lack."""
    suite, columns = rows["suite"].iloc[0], sweep_columns(rows)
    for name, value in where.items():
        if name not in columns:
            raise ValueError(f"{suite} has no column {name}; it has {', '.join(columns)}")
        rows = narrowed(rows, name, value)
    for name in sorted(set(variants) - set(rows["variant"])):
        narrowed(rows, "variant", name)  # for its message
    return rows


def narrowed(rows: pd.DataFrame, column: str, value: str) -> pd.DataFrame:
    if (found := rows[cells(rows, column) == value]).empty:
        known = choices(rows, column)
        shown = ", ".join(known if len(known) <= 30 else [*known[:30], "..."])
        raise ValueError(f"no row has {column} {value}; there is {shown or 'no row at all'}")
    return found


def parameter_words(record: Mapping[str, Any]) -> list[str]:
    """The options of `labkit run` that ask for what this run was asked for."""
    words = ["--preset", record["preset"]]
    for name in record.get("given", []):
        value = record["parameters"].get(name)
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        words += ["-p", name, text]
    return words
