"""Lay a table out so that it fits a paper's page, in width and in height. Lengths are in points.

These are tried in turn: one column of the paper, the page's width, text broken into lines, and
last the table's columns in several groups. Rows that do not fit a page go on to the next.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import combinations

from .latex import Latex
from .paper_style import PaperStyle
from .type_widths import POINTS_AN_INCH, text_width

COLUMN_SEP = 4  # on each side of a column
LINE_SPACING = 1.2  # times the font size
PART_SEP = 12  # between two parts in one float
_PAGE_HEIGHT = 8.6 * POINTS_AN_INCH  # of ACM's text, the lowest of the shipped styles
_RULES_HEIGHT = 16  # booktabs' three, with the space around them
_CAPTION_SIZE = 10
_CAPTION_SEP = 20
_MOST_HEADING_LINES = 3
_MOST_HEADING_WORDS = 20  # a longer heading is broken as any text is
_LEAST_TEXT_EMS = 10  # text is not broken into narrower lines than this

Cell = tuple[str, ...]  # its lines


@dataclass(frozen=True)
class Column:
    heading: Cell
    cells: Sequence[Cell]
    is_numeric: bool
    style: PaperStyle

    @cached_property
    def width(self) -> float:
        return _widest([self.heading, *self.cells], self.style)


Part = list[Column]  # one tabular


class Layout:
    """The layout of one table in a style.

    Attributes:
        columns: All of them, with their text broken into lines.
        spans_page: Whether they need more than one column of the paper.
    """

    def __init__(self, columns: Part, style: PaperStyle) -> None:
        self._style = style
        self._line_height = LINE_SPACING * style.table_font_size
        ways = zip(*map(_with_broken_headings, columns), strict=True)
        candidates = [list(way) for way in ways]
        for width_in in (style.column_in, style.page_in):
            self._room = width_in * POINTS_AN_INCH
            self.spans_page = width_in > style.column_in
            for candidate in candidates:
                if self._fits(candidate):
                    self.columns = candidate
                    return
        self.columns = self._narrowed(candidates[-1])

    def floats(self, caption: str) -> list[list[Part]]:
        """Return the parts of each float. The first float has the caption."""
        caption_width = text_width(caption, self._style, _CAPTION_SIZE)
        caption_lines = math.ceil(caption_width / self._room) + 1  # one for its number
        caption_height = caption_lines * LINE_SPACING * _CAPTION_SIZE + _CAPTION_SEP
        room = _PAGE_HEIGHT - caption_height
        floats: list[list[Part]] = []
        left = 0.0
        for group in self._groups():
            for part in self._pages(group, room):
                if self._height(part) > left:
                    floats.append([])
                    left = room
                floats[-1].append(part)
                left -= self._height(part) + PART_SEP
        return floats

    def _narrowed(self, columns: Part) -> Part:
        """Break the widest texts into lines until the table fits.

        If it never does, only keep each column within a third of the page, ready for `_groups`.
        """
        limit = self._room
        while limit >= _LEAST_TEXT_EMS * self._style.table_font_size:
            narrowed = [self._within(limit, column) for column in columns]
            if self._fits(narrowed):
                return narrowed
            limit *= 0.9
        return [self._within(self._room / 3, column) for column in columns]

    def _within(self, limit: float, column: Column) -> Column:
        if column.width <= limit:
            return column
        lines_of = cache(self._lines)  # a long text is often in many rows

        def broken(cell: Cell) -> Cell:
            if isinstance(cell[0], Latex) or _widest([cell], self._style) <= limit:
                return cell
            return lines_of(cell, limit)

        cells = [broken(cell) for cell in column.cells]
        return replace(column, heading=broken(column.heading), cells=cells)

    def _lines(self, cell: Cell, limit: float) -> Cell:
        """Break at spaces, and inside a word only if it is wider than a third of the page."""
        longest_word = max(limit, self._room / 3)
        lines: list[str] = []
        for word in " ".join(cell).split():
            if lines and self._width(f"{lines[-1]} {word}") <= limit:
                lines[-1] += f" {word}"
                continue
            lines.append("")
            for piece in [word] if self._width(word) <= longest_word else word:
                if self._width(lines[-1] + piece) > longest_word:
                    lines.append("")
                lines[-1] += piece
        return tuple(lines) or ("",)

    def _groups(self) -> list[Part]:
        """Deal the columns into the fewest groups that fit, as evenly as that allows.

        Each group repeats the first columns, which name the rows.
        """
        if self._fits(self.columns):
            return [self.columns]
        count = self._naming_columns()
        names, others = self.columns[:count], self.columns[count:]

        def dealt(most_columns: int) -> list[Part]:
            groups: list[Part] = [[]]
            for column in others:
                is_full = len(groups[-1]) == most_columns
                if groups[-1] and (is_full or not self._fits([*names, *groups[-1], column])):
                    groups.append([])
                groups[-1].append(column)
            return [[*names, *group] for group in groups]

        return min((dealt(most) for most in range(1, len(others) + 1)), key=len, default=[names])

    def _naming_columns(self) -> int:
        """Count the first columns that tell the rows apart, up to half of the page's width."""
        count = 1
        while self._table_width(self.columns[: count + 1]) <= self._room / 2:
            rows = list(zip(*(x.cells for x in self.columns[:count]), strict=True))
            if len(set(rows)) == len(rows):
                break
            count += 1
        return count

    def _pages(self, columns: Part, room: float) -> Iterator[Part]:
        """Divide the rows evenly over as few parts as fit."""
        lines = _lines_of_rows(columns)
        heading_height = self._height(columns) - sum(lines) * self._line_height
        most_lines = max(1, int((room - heading_height) / self._line_height))
        pages = math.ceil(sum(lines) / most_lines)
        even_lines = math.ceil(sum(lines) / pages)
        start = used = 0
        for row, own in enumerate(lines):
            if used and (used >= even_lines or used + own > most_lines):
                yield [replace(column, cells=column.cells[start:row]) for column in columns]
                start, used = row, 0
            used += own
        yield [replace(column, cells=column.cells[start:]) for column in columns]

    def _height(self, part: Part) -> float:
        lines = max(len(column.heading) for column in part) + sum(_lines_of_rows(part))
        return lines * self._line_height + _RULES_HEIGHT

    def _fits(self, columns: Part) -> bool:
        return self._table_width(columns) <= self._room

    def _table_width(self, columns: Part) -> float:
        return sum(column.width + 2 * COLUMN_SEP for column in columns)

    def _width(self, text: str) -> float:
        return text_width(text, self._style, self._style.table_font_size)


def _with_broken_headings(column: Column) -> Iterator[Column]:
    """Yield the column at its narrowest with a heading of one line, of up to two, and so on."""
    (heading,) = column.heading
    words = heading.split()
    if isinstance(heading, Latex) or len(words) > _MOST_HEADING_WORDS:
        words = []
    cells_width = _widest(column.cells, column.style)

    def cost(lines: Cell) -> tuple[float, int, float]:
        width = _widest([lines], column.style)
        return max(width, cells_width), len(lines), width

    ways = [column.heading]
    yield column
    for breaks in range(1, _MOST_HEADING_LINES):
        for places in combinations(range(1, len(words)), breaks):
            spans = zip((0, *places), (*places, None), strict=True)
            ways.append(tuple(" ".join(words[start:end]) for start, end in spans))
        yield replace(column, heading=min(ways, key=cost))


def _widest(cells: Sequence[Cell], style: PaperStyle) -> float:
    lines = {line for cell in cells for line in cell}
    return max(text_width(line, style, style.table_font_size) for line in lines)


def _lines_of_rows(columns: Part) -> list[int]:
    return [max(map(len, row)) for row in zip(*(column.cells for column in columns), strict=True)]
