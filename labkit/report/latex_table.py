"""A table in booktabs LaTeX, laid out for the style in force."""

from __future__ import annotations

import re

from .latex import Latex, latex_caption, latex_text
from .paper_style import PaperStyle
from .styling import current_style
from .table_layout import COLUMN_SEP, LINE_SPACING, PART_SEP, Cell, Column, Layout, Part

_CONTINUED = r"{\small\tablename~\thetable, continued.\par}\smallskip"


def latex_table(
    header: list[str], rows: list[list[str]], numeric: list[bool], caption: str, label: str
) -> str:
    """Return one float or several. Without a caption, it is a bare `tabular`."""
    style = current_style()
    columns = []
    for heading, texts, is_numeric in zip(header, zip(*rows, strict=True), numeric, strict=True):
        cells = [(_number(text) if is_numeric else text,) for text in texts]
        columns.append(Column((heading,), cells, is_numeric, style))
    layout = Layout(columns, style)
    if not caption:
        return _tabular(layout.columns) + "\n"
    kind = "table*" if layout.spans_page else "table"
    lines = []
    for index, parts in enumerate(layout.floats(caption)):
        lines += [rf"\begin{{{kind}}}", r"\centering"]
        lines += [_CONTINUED if index else latex_caption(caption, label), table_font(style)]
        lines.append(f"\n\\par\\vspace{{{PART_SEP}pt}}\n".join(map(_tabular, parts)))
        lines.append(rf"\end{{{kind}}}")
    return "\n".join(lines) + "\n"


def table_font(style: PaperStyle) -> str:
    """The commands that set a table as its layout expects."""
    size = style.table_font_size
    font = rf"\fontsize{{{size:g}}}{{{LINE_SPACING * size:g}}}\selectfont"
    return font + rf"\setlength{{\tabcolsep}}{{{COLUMN_SEP}pt}}"


def _number(text: str) -> str:
    """With a true minus sign, and a power of ten in place of `e`."""
    if found := re.fullmatch(r"(.+)e([+-]\d+)", text):
        return Latex(rf"${found[1]}{{\times}}10^{{{int(found[2])}}}$")
    return text.replace("-", "\N{MINUS SIGN}")


def _tabular(columns: Part) -> str:
    sides = ["r" if column.is_numeric else "l" for column in columns]

    def line(row: list[Cell], anchor: str) -> str:
        cells = (_cell(cell, side, anchor) for cell, side in zip(row, sides, strict=True))
        return " & ".join(cells) + r" \\"

    top = line([column.heading for column in columns], "b")
    body = [line(list(row), "t") for row in zip(*(x.cells for x in columns), strict=True)]
    lines = [rf"\begin{{tabular}}{{{''.join(sides)}}}", r"\toprule", top, r"\midrule", *body]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])


def _cell(lines: Cell, side: str, anchor: str) -> str:
    """`anchor` says which of several lines is level with the row: `t`, the top, or `b`."""
    text = r"\\".join(map(latex_text, lines))
    if len(lines) == 1:
        return text
    return rf"\begin{{tabular}}[{anchor}]{{@{{}}{side}@{{}}}}{text}\end{{tabular}}"
