"""The rows of a run that has drawn nothing, as a table for each suite."""

from __future__ import annotations

from collections.abc import Iterator

import pandas as pd

from ...results import Run
from ...results.rows import swept_columns
from ..tables import UNITS, markdown_table, significant
from .drawn import Item
from .markup import MARKDOWN, as_html

_MOST_ROWS = 1000  # of a suite


def value_tables(run: Run) -> Iterator[Item]:
    for suite, rows in run.results.groupby("suite", sort=False):
        table = _readable(rows.head(_MOST_ROWS))
        caption = f"The values of the suite {suite}"
        shared = _shared_columns(rows)
        if shared:
            caption += ", at " + ", ".join(f"{name} = {rows[name].iloc[0]}" for name in shared)
        caption += "."
        if len(rows) > _MOST_ROWS:
            caption += f" These are the first {_MOST_ROWS:,} of {len(rows):,} rows in results.csv."
        markdown = markdown_table(table.drop(columns=shared))
        yield Item(str(suite), as_html(caption), table=MARKDOWN.render(markdown))


def _shared_columns(rows: pd.DataFrame) -> list[str]:
    """The sweep's columns that have one value in all the rows."""
    swept = _filled(rows[swept_columns(list(rows.columns))])
    return [name for name in swept if swept[name].nunique(dropna=False) == 1]


def _readable(rows: pd.DataFrame) -> pd.DataFrame:
    ends = zip(rows["low"], rows["high"], strict=True)
    columns = {
        "Variant": rows["variant"],
        "Metric": rows["metric"],
        "Value": rows["value"],
        "Unit": rows["unit"].replace(UNITS),
        "95% interval": [_interval(low, high) for low, high in ends],
        "Samples": rows["n"],
        "Clock": rows["clock"],
        "Cache": rows["cache"],
        "Status": rows["label"].where(rows["status"] == "ok", rows["status"]).str.lower(),
        "Note": rows["note"],
    }
    point = rows[swept_columns(list(rows.columns))]
    return _filled(pd.concat([point, pd.DataFrame(columns)], axis="columns"))


def _interval(low: float, high: float) -> str:
    return "" if pd.isna(low) else f"{significant(low)} to {significant(high)}"


def _filled(table: pd.DataFrame) -> pd.DataFrame:
    """Without the columns that are blank throughout."""
    is_blank = table.isna() | (table.astype(str) == "")
    return table.loc[:, ~is_blank.all()]
