"""contents.json: a study's question, and its figures and tables in the notebook's order."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping

CONTENTS = "contents.json"


def render_contents(question: str, items: Iterable[Mapping[str, str] | tuple[str, str]]) -> str:
    """Return the file's text. An item is `(kind, name)`, or a mapping with those two keys."""
    pairs = [(x["kind"], x["name"]) if isinstance(x, Mapping) else x for x in items]
    listed = [{"kind": kind, "name": name} for kind, name in pairs]
    return json.dumps({"question": question, "items": listed}, indent=1) + "\n"
