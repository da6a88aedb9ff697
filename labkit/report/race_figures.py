"""A race's figures and its table, each with a caption."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from pandas.api.types import is_any_real_numeric_dtype

from ..results import Run
from ..results.races import DTYPE_NOTE
from .charts import draw_bars, draw_points, legend, new_figure
from .paper_style import COLUMN_IN, PAGE_IN
from .prose import paragraph
from .race_answer import answer, caveats
from .race_findings import above_roof, method, roof_sentences
from .race_results import as_drawn, assignments, dimensions, functions_of, keywords_of, varying
from .series import series_label

_MOST_PANELS = 12
_PANELS_A_ROW = 3


def race_figures(run: Run) -> Iterator[tuple[str, Figure, str]]:
    """Yield each figure's name, the figure and its caption. There is none if nothing was timed."""
    if run.rows("latency").empty:
        return
    drawn = as_drawn(run)
    how = f"{_setting(run)} Times are {method(run)} Vertical lines are 95% intervals."
    yield "latency", _figure(run, "latency", "Latency (µs)", log=True), f"{answer(drawn)} {how}"
    if roof := list(roof_sentences(drawn)):
        figure = _figure(run, "share_of_roof", "Share of the roof (%)", scale=100)
        yield "share_of_roof", figure, paragraph(*roof, *above_roof(run), *caveats(drawn), how)


def race_table(run: Run) -> tuple[pd.DataFrame, str]:
    """Return a row for each function at each point, and the caption."""
    keywords = varying(run)
    first = series_label(functions_of(run)[0])
    lines = []
    results = run.results[run.results["variant"].isin(functions_of(run))]
    for _, at_point in results.groupby(["suite", *keywords], sort=False, dropna=False):
        for name in functions_of(run):
            own = at_point[at_point["variant"] == name].set_index("metric")
            if "latency" in own.index:
                point = [own[column].iloc[0] for column in keywords]
                lines.append([*point, series_label(name), *_cells(own)])
    measures = ["Latency (µs)", "Speed-up", "Of roof (%)", "Error", "Status"]
    table = pd.DataFrame(lines, columns=[*keywords.values(), "Function", *measures])
    table = table.dropna(axis="columns", how="all")
    table = table.astype(dict.fromkeys(table.select_dtypes(bool), str))  # flags are no numbers
    caption = f"Speed-up and relative error are against {first}. {_setting(run)}"
    if len(run.rows("latency")):
        caption = f"The latency of each function. {caption} Times are {method(run)}"
    if roofs := list(run.rows("share_of_roof")["note"].unique()):
        caption += f" The roof is set by {' or '.join(roofs)}."
    return table, caption


def _cells(rows: pd.DataFrame) -> list[Any]:
    """`rows` are one function's at one point, by metric."""
    values = rows["value"].reindex(["latency", "speedup", "share_of_roof", "error"])
    latency, speedup, share, error = values
    status = rows.loc["latency", "status"].replace("_", " ")
    return [latency, speedup, 100 * share, error, None if status == "ok" else status]


def _setting(run: Run) -> str:
    """A sentence with the device, the dtype, and what all the points share."""
    record, differing = run.record, varying(run)
    facts = [f"Measured on {record['device']}"]
    if threads := record.get("threads"):
        facts.append(f"with {threads} thread{'s' if threads > 1 else ''}")
    dtypes = run.rows("latency")["note"].str.extract(rf"{DTYPE_NOTE}(\w+)")[0].dropna()
    if len(dtypes):
        facts.append(f"in {' or '.join(dtypes.unique())}")
    shared = {column: word for column, word in keywords_of(run).items() if column not in differing}
    if shared and len(run.results):
        facts.append(f"at {assignments(shared, run.results.iloc[0])}")
    return f"{', '.join(facts)}."


def _figure(run: Run, metric: str, label: str, scale: float = 1, log: bool = False) -> Figure:
    names = functions_of(run)
    rows = run.results[run.results["metric"] == metric]
    x, by = _layout(rows, dimensions(run))
    panels = [panel for _, panel in rows.groupby(["suite", *by], sort=False, dropna=False)]
    columns = 2 if len(panels) == 4 else min(len(panels), _PANELS_A_ROW)
    lines = math.ceil(len(panels) / columns)
    width = COLUMN_IN if columns == 1 else PAGE_IN
    height = 0.5 + 1.8 * lines
    with new_figure(width, height, lines, columns, squeeze=False, sharey=True) as (figure, grid):
        for axes, panel in zip(grid.flat, panels, strict=False):
            if x:
                draw_points(
                    axes, panel, list(x), names, scale=scale, log=log, log_x=_log_x(panel, x)
                )
                axes.set_xlabel(" × ".join(x.values()))
            else:
                draw_bars(axes, panel, ["variant"], names, scale=scale, values=True)
            if by:
                axes.set_title(assignments(by, panel.iloc[0]))
        for axes in grid.flat[len(panels) :]:
            axes.remove()
        for axes in grid[:, 0]:
            axes.set_ylabel(label)
        if not log:
            grid[0, 0].set_ylim(bottom=0)
        if x:
            legend(figure)
    return figure


def _log_x(rows: pd.DataFrame, x: dict[str, str]) -> bool | None:
    """True for sizes that span a factor of 4, on which a power law is then straight."""
    values = rows[next(iter(x))]
    is_wide = is_any_real_numeric_dtype(values) and 0 < 4 * values.min() <= values.max()
    return True if is_wide else None


def _layout(rows: pd.DataFrame, swept: dict[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Split the columns into those along x and those that make panels.

    The x axis takes the numeric column with the most values. If that leaves too many panels, or
    panels of one point, it lists the points instead.
    """
    if len(swept) < 2:
        return swept, {}
    x = max(swept, key=lambda name: (is_any_real_numeric_dtype(rows[name]), rows[name].nunique()))
    by = {column: word for column, word in swept.items() if column != x}
    panels = len(rows.drop_duplicates(list(by)))
    if panels > _MOST_PANELS or panels == len(rows.drop_duplicates(list(swept))):
        return swept, {}
    return {x: swept[x]}, by
