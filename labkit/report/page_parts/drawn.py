"""Read what a run has drawn: its question, findings, figures and tables, in the order to show."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from markdown_it.tree import SyntaxTreeNode

from ...results import Run
from ...results.exports import exports
from ..contents import CONTENTS, INCOMPLETE, MEASURED_ON, parse_contents
from .markup import MARKDOWN, as_html, tokens_as_html


class Item(NamedTuple):
    """A figure with its PNG, or a table with its HTML. The caption is HTML, and may be empty."""

    name: str
    caption: str
    picture: bytes = b""
    table: str = ""


class Drawn(NamedTuple):
    """`answer` and `findings` are HTML. Any field is empty if the run lacks it."""

    question: str
    answer: str
    findings: str
    figures: list[Item]
    tables: list[Item]


def read_drawn(run: Run) -> Drawn:
    """Read only the files that the run lists as drawn, and follow no link out of its folder."""
    paths = (run.folder / name for name in exports(run.folder))
    files = {path.name: path for path in paths if not path.is_symlink()}
    contents = parse_contents(_text(files.get(CONTENTS)))
    answer, findings = _findings(_text(files.pop("findings.md", None)), run)
    figures = []
    for file in _in_order(files.values(), ".png", "figure", contents.items):
        caption = _text(files.get(f"{file.stem}.caption.txt")).strip()
        figures.append(Item(file.stem, as_html(caption), picture=file.read_bytes()))
    tables = [_table(file) for file in _in_order(files.values(), ".md", "table", contents.items)]
    return Drawn(contents.question, answer, findings, figures, tables)


def _text(file: Path | None) -> str:
    return file.read_text("utf-8-sig", "replace") if file else ""


def _in_order(
    files: Iterable[Path], suffix: str, kind: str, items: list[tuple[str, str]]
) -> list[Path]:
    """In the order of `items`. Files that it lacks follow by name, with `q4` before `q16`."""
    by_name = {file.stem: file for file in files if file.suffix == suffix}
    listed = [name for its_kind, name in items if its_kind == kind and name in by_name]
    others = sorted(by_name, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(20), name))
    return [by_name[name] for name in dict.fromkeys([*listed, *others])]


def _table(file: Path) -> Item:
    lines = _text(file).splitlines()
    rows = [line for line in lines if line.startswith("|")]
    caption = " ".join(line for line in lines if line and not line.startswith("|"))
    return Item(file.stem, MARKDOWN.renderInline(caption), table=MARKDOWN.render("\n".join(rows)))


def _findings(markdown: str, run: Run) -> tuple[str, str]:
    """Return the answer and the other findings, without what the page says in another place.

    Findings that open on the device have no answer.
    """
    blocks = [x for x in SyntaxTreeNode(MARKDOWN.parse(markdown)).children if x.tag != "h1"]
    device = " ".join(f"{run.record['device']}; preset ".split())

    def is_said_elsewhere(block: SyntaxTreeNode) -> bool:
        words = "".join(node.content for node in block.walk() if node.type == "text")
        return words.startswith((device, INCOMPLETE)) or words == MEASURED_ON

    answer = ""
    if blocks and blocks[0].type == "paragraph" and not is_said_elsewhere(blocks[0]):
        answer = tokens_as_html(blocks.pop(0).children[0].to_tokens())
    others = [
        token for block in blocks if not is_said_elsewhere(block) for token in block.to_tokens()
    ]
    for token in others:
        if token.type in ("heading_open", "heading_close"):
            token.tag = "h4"  # below the page's own headings
    return answer, tokens_as_html(others)
