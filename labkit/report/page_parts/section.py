"""One run's part of the page: question, answer, figures, tables, further findings, provenance."""

from __future__ import annotations

import base64
from collections.abc import Iterator
from dataclasses import dataclass

from ...results import Run
from ...results.reader import has_chosen_points
from ...results.rows import FAULTS
from ..theme import SCREEN_DPI
from .drawn import Drawn, Item
from .markup import as_html, counted, scrolling
from .provenance import provenance
from .values import value_tables

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_INCHES_A_METRE = 39.37
_MOST_OPEN_ROWS = 20  # a longer table starts folded
_MOST_OPEN_VALUES = 100  # the same, where values are all that a run has to show


@dataclass(frozen=True)
class Section:
    """`name` tells the run from the others, and `has_siblings` is whether its study has more."""

    number: int
    run: Run
    drawn: Drawn
    name: str
    has_siblings: bool

    def entry(self, with_answer: bool) -> str:
        """Its line in the contents."""
        parts = [f'<a href="#run-{self.number}">{self._heading()}</a>', self._byline()]
        if with_answer and self.drawn.answer:
            parts += [f"<p>{self.drawn.answer}</p>", *self._cautions()]
        return f"<li>{''.join(parts)}</li>"

    def html(self) -> str:
        subsections = {heading: body for heading, body in self._subsections() if body}
        anchors = {
            heading: f"run-{self.number}-{heading.split()[-1].lower()}" for heading in subsections
        }
        parts = [
            f'<section id="run-{self.number}">',
            self._bar(anchors),
            f"<h2>{self.number}. {self._heading()}</h2>",
            self._byline(),
        ]
        if self.drawn.answer:
            parts.append(f'<p class="answer">{self.drawn.answer}</p>')
        parts += self._cautions()
        for heading, body in subsections.items():
            parts.append(f'<h3 id="{anchors[heading]}">{heading}</h3>\n{body}')
        return "\n".join([*parts, "</section>"])

    def _heading(self) -> str:
        heading = as_html(self.drawn.question or self.run.record["study"])
        return f"{heading} <small>{as_html(self.name)}</small>" if self.has_siblings else heading

    def _byline(self) -> str:
        byline = f"{self.run.record['study']} on {self.run.record['device']}"
        if not self.has_siblings:
            byline += f" · {self.name}"
        return f'<p class="byline">{as_html(byline)}</p>'

    def _bar(self, anchors: dict[str, str]) -> str:
        """Links that stay at the top of the window while this section is in it."""
        study = f"{self.number}. {as_html(self.run.record['study'])}"
        links = ['<a href="#contents">↑ Contents</a>', f'<a href="#run-{self.number}">{study}</a>']
        for heading, anchor in anchors.items():
            links.append(f'<a href="#{anchor}">{heading.split()[-1].title()}</a>')
        return f'<nav class="bar" aria-label="{study}">{"".join(links)}</nav>'

    def _cautions(self) -> list[str]:
        """What a reader must know before quoting the run."""
        record = self.run.record
        cautions = []
        if has_chosen_points(record):
            cautions.append("This run holds only the points given to labkit measure.")
        elif not record["finished"]:
            cautions.append("This run is incomplete: some of its points were not measured.")
        if faults := int(self.run.results["status"].isin(FAULTS).sum()):
            cautions.append(f"This run has {counted(faults, 'wrong or failed row')}.")
        if record["preset"] == "smoke":
            cautions.append("The smoke preset only shows that a study runs, at toy sizes.")
        return [f'<p class="caution">{" ".join(cautions)}</p>'] if cautions else []

    def _subsections(self) -> Iterator[tuple[str, str]]:
        drawn = self.drawn
        if not drawn.answer:  # so the findings as a whole stand in its place
            yield "Findings", drawn.findings
        figures = enumerate(drawn.figures, start=1)
        yield "Figures", "\n".join(self._figure(index, item) for index, item in figures)
        yield "Tables", self._tables(drawn.tables, _MOST_OPEN_ROWS)
        if not drawn.figures and not drawn.tables:
            yield "Values", self._values()
        if drawn.answer:
            yield "Further findings", drawn.findings
        yield "Provenance", provenance(self.run.record)

    def _values(self) -> str:
        tables = self._tables(list(value_tables(self.run)), _MOST_OPEN_VALUES)
        if not tables:
            return "<p>This run has no rows yet.</p>"
        if has_chosen_points(self.run.record):
            return tables
        advice = "This run has no figures or tables. <code>labkit draw</code> makes its study's."
        return f"<p>{advice}</p>\n{tables}"

    def _figure(self, index: int, item: Item) -> str:
        title = f"Figure {self.number}.{index}"
        if size := _shown_size(item.picture):
            width, height = size
            source = f"data:image/png;base64,{base64.b64encode(item.picture).decode()}"
            words = f"{title}: {_in_words(item.name)}"
            image = f'<img src="{source}" alt="{words}" width="{width}" height="{height}">'
        else:
            image = f'<p class="caution">{as_html(item.name)}.png is damaged.</p>'
        return f"<figure>{image}{_caption(title, item)}</figure>"

    def _tables(self, items: list[Item], most_open_rows: int) -> str:
        parts = []
        for index, item in enumerate(items, start=1):
            title = f"Table {self.number}.{index}"
            table = scrolling(item.table, title)
            rows = item.table.count("<tr>") - 1
            if rows > most_open_rows:
                table = f"<details><summary>Its {rows:,} rows</summary>{table}</details>"
            parts.append(f"<figure>{_caption(title, item)}{table}</figure>")
        return "\n".join(parts)


def _shown_size(picture: bytes) -> tuple[int, int] | None:
    """The width and height in pixels at which to show a PNG. It is None for any other file."""
    if not picture.startswith(_PNG_SIGNATURE):
        return None
    _, _, resolution = picture[:1024].partition(b"pHYs")
    dots_an_inch = int.from_bytes(resolution[:4]) / _INCHES_A_METRE or SCREEN_DPI
    width, height = int.from_bytes(picture[16:20]), int.from_bytes(picture[20:24])
    scale = SCREEN_DPI / dots_an_inch
    return round(scale * width), round(scale * height)


def _caption(title: str, item: Item) -> str:
    return f"<figcaption><b>{title}.</b> {item.caption or _in_words(item.name) + '.'}</figcaption>"


def _in_words(name: str) -> str:
    words = name.replace("_", " ")
    return as_html(words[:1].upper() + words[1:])
