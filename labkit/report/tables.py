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
from .latex import Latex, latex_caption, latex_text

_MISSING = "–"
# Spreadsheets skip blanks and invisible characters before a formula, and take full-width signs.
_FORMULA = re.compile(r"[\t\r]|[\s\0-\x1f\u200b-\u200f\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_PAGE_CHARACTERS = 115  # across two columns, in the tables' size of type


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
    if table.empty:
        raise ValueError("the table has no rows: check the filter that chose them")
    if any(name is not None for name in table.index.names):
        table = table.reset_index()
    header = [name if isinstance(name, str) else str(name) for name in table.columns]
    columns = [_values(column) for _, column in table.items()]
    right = [all(is_number(x) or pd.isna(x) for x in column) for column in columns]
    rows = list(zip(*columns, strict=True))
    shown = [[_shown(x) for x in row] for row in rows]
    return {
        "csv": _csv([header, *rows]),
        "tex": _latex(header, shown, right, caption, label),
        "md": _markdown(header, shown, right, caption),
    }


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


def _latex(
    header: list[str], rows: list[list[str]], right: list[bool], caption: str, label: str
) -> str:
    columns = "".join("r" if flag else "l" for flag in right)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    padding = 3 * len(header)
    characters = sum(map(max, widths, map(len, header))) + padding
    if characters > _PAGE_CHARACTERS:
        header = list(map(_stacked, header, widths, columns))
    top, *body = (" & ".join(map(latex_text, row)) + r" \\" for row in (header, *rows))
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", top, r"\midrule", *body]
    lines += [r"\bottomrule", r"\end{tabular}"]
    if caption:
        opening = [r"\begin{table*}", r"\centering\footnotesize\setlength{\tabcolsep}{4pt}"]
        lines = [*opening, latex_caption(caption, label), *lines, r"\end{table*}"]
    return "\n".join(lines) + "\n"


def _stacked(heading: str, width: int, side: str) -> str:
    """Break a heading that is wider than its column into two lines, near its middle."""
    spaces = [at for at, character in enumerate(heading) if character == " "]
    if isinstance(heading, Latex) or len(heading) <= width or not spaces:
        return heading
    at = min(spaces, key=lambda at: abs(2 * at - len(heading)))
    lines = rf"{latex_text(heading[:at])}\\{latex_text(heading[at + 1 :])}"
    return Latex(rf"\begin{{tabular}}[b]{{@{{}}{side}@{{}}}}{lines}\end{{tabular}}")


def _markdown(header: list[str], rows: list[list[str]], right: list[bool], caption: str) -> str:
    top, *body = (f"| {' | '.join(map(markdown_text, row))} |" for row in (header, *rows))
    rule = f"|{'|'.join('---:' if flag else '---' for flag in right)}|"
    above = [markdown_paragraph(caption), ""] if caption else []
    return "\n".join([*above, top, rule, *body]) + "\n"
