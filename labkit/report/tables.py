"""A table as CSV, booktabs LaTeX and Markdown. Text in it stays text in all three."""

from __future__ import annotations

import math
import re
from numbers import Integral
from typing import Any

import pandas as pd

from ..errors import is_number
from ..files.writing import csv_text
from ..results.values import unwrapped
from .latex_table import latex_table

UNITS = {"us": "µs", "x": "×"}  # as they are printed
_MISSING = "–"
# Spreadsheets skip blanks and invisible characters before a formula, and take full-width signs.
_FORMULA = re.compile(r"[\t\r]|[\s\0-\x1f\u200b-\u200f\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20]")


def significant(value: Any, digits: int = 3) -> str:
    """Write a number with at least `digits` significant figures, and a dash for no value.

    No digit before the point is rounded away, so 3350.4 is written as 3350.
    """
    if pd.isna(value):
        return _MISSING
    if isinstance(value, Integral) or value == 0:
        return str(int(value))
    if not 1e-4 <= abs(value) < 1e9:
        return f"{value:.{digits}g}"
    rounded = float(f"{value:.{digits}g}")
    leading_place = math.floor(math.log10(abs(rounded)))
    decimals = max(0, digits - 1 - leading_place)
    return f"{value:.{decimals}f}"


def markdown_text(text: str) -> str:
    """Escape whatever Markdown, HTML or Jupyter's mathematics would act on."""
    text = re.sub(r"[\\`*\[\]|$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def markdown_paragraph(text: str) -> str:
    """As `markdown_text`, and never a heading, a list or a rule."""
    return re.sub(r"^(?=[#+=-])|^\d+(?=[.)](?: |$))", r"\g<0>\\", markdown_text(text))


def render_table(table: pd.DataFrame, caption: str = "", label: str = "") -> dict[str, str]:
    """Return the files' contents by their suffix. A named index becomes the first columns."""
    header, rows, numeric = _cells(table)
    shown = [[_shown(x) for x in row] for row in rows]
    return {
        "csv": _csv([header, *rows]),
        "tex": latex_table(header, shown, numeric, caption, label),
        "md": _markdown(header, shown, numeric, caption),
    }


def markdown_table(table: pd.DataFrame) -> str:
    """The Markdown of `render_table` alone."""
    header, rows, numeric = _cells(table)
    return _markdown(header, [[_shown(x) for x in row] for row in rows], numeric, "")


def _cells(table: pd.DataFrame) -> tuple[list[str], list[tuple[Any, ...]], list[bool]]:
    """Return the header, the rows, and whether each column holds numbers."""
    if table.empty:
        raise ValueError("the table has no rows: check the filter that chose them")
    if any(name is not None for name in table.index.names):
        table = table.reset_index()
    header = [name if isinstance(name, str) else str(name) for name in table.columns]
    columns = [_values(column) for _, column in table.items()]
    numeric = [all(is_number(x) or pd.isna(x) for x in column) for column in columns]
    return header, list(zip(*columns, strict=True)), numeric


def _values(series: pd.Series) -> list[Any]:
    """As plain Python values. pandas turns integers with a gap into floats, and this undoes it."""
    column = [unwrapped(x) for x in series.tolist()]
    present = [x for x in column if not pd.isna(x)]
    if all(is_number(x) and float(x).is_integer() for x in present):
        return [x if pd.isna(x) else int(x) for x in column]
    return column


def _shown(value: Any) -> str:
    if isinstance(value, str):
        return value
    return significant(value) if is_number(value) or pd.isna(value) else str(value)


def _csv(rows: list[Any]) -> str:
    def cell(value: Any) -> str:
        if pd.isna(value):
            return ""
        if is_number(value):
            return str(value) if isinstance(value, Integral) else f"{value:.6g}"
        return f"'{value}" if _FORMULA.match(str(value)) else str(value)

    return csv_text(map(cell, row) for row in rows)


def _markdown(header: list[str], rows: list[list[str]], numeric: list[bool], caption: str) -> str:
    top, *body = (f"| {' | '.join(map(markdown_text, row))} |" for row in (header, *rows))
    rule = f"|{'|'.join('---:' if flag else '---' for flag in numeric)}|"
    above = [markdown_paragraph(caption), ""] if caption else []
    return "\n".join([*above, top, rule, *body]) + "\n"
