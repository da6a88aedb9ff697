"""contents.json: a study's question, and its figures and tables in the notebook's order."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import NamedTuple

CONTENTS = "contents.json"
# What labkit adds to a study's findings, and a report says in its own way.
INCOMPLETE = "This run is incomplete"
MEASURED_ON = "Measured on"
_LONGEST_QUESTION = 500  # characters


class Contents(NamedTuple):
    """An item is a kind, `figure` or `table`, and a name."""

    question: str
    items: list[tuple[str, str]]


def render_contents(question: str, items: Iterable[tuple[str, str]]) -> str:
    """Return the file's text. An item is `(kind, name)`."""
    listed = [{"kind": kind, "name": name} for kind, name in items]
    return json.dumps({"question": question, "items": listed}, indent=1) + "\n"


def parse_contents(text: str) -> Contents:
    """Take what is sound from the file's text. It may come from anyone, and may be damaged."""
    try:
        stored = json.loads(text)
    except (ValueError, RecursionError):
        stored = None
    if not isinstance(stored, dict):
        return Contents("", [])
    question, listed = stored.get("question"), stored.get("items")
    if not isinstance(question, str) or len(question) > _LONGEST_QUESTION:
        question = ""
    items = []
    for item in listed if isinstance(listed, list) else []:
        match item:
            case {"kind": str(kind), "name": str(name)}:
                items.append((kind, name))
    return Contents(question.strip(), items)
