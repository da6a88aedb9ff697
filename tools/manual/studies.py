"""What every study's page has: its findings, its parameters, and the files that it draws."""

from __future__ import annotations

import json
import re
from typing import Any

from . import RECORDED, ROOT, markdown_table, wrapped

# These are the same in every study, and docs/guides/running.md explains them.
COMMON = {"preset", "device", "seed", "out", "overwrite", "suites", "max_seconds", "recorded"}
PARAMETER = re.compile(r"^(\w+): (.+?) = None +# (.*)$", re.MULTILINE)
MOST_ITEMS_SHOWN = 9


def first_findings(study: str, count: str) -> str:
    """Quote the first `count` paragraphs of `findings.md`."""
    _title, *paragraphs = _read(study, "findings.md").split("\n\n")
    return "\n>\n".join(wrapped(text, "> ") for text in paragraphs[: int(count)])


def nth_finding(study: str, number: str) -> str:
    """One paragraph of `findings.md`, counted from 1."""
    return wrapped(_read(study, "findings.md").split("\n\n")[int(number)])


def stored_table(study: str, name: str) -> str:
    """A table that the study drew, without its caption."""
    _caption, table = _read(study, f"{name}.md").split("\n\n")
    return table


def parameters(study: str) -> str:
    """The notebook's own parameters, with the value that each had in the recorded run."""
    notebook = json.loads((ROOT / "notebooks" / f"{study}.ipynb").read_text(encoding="utf-8"))
    (cell,) = [cell for cell in notebook["cells"] if cell["metadata"].get("tags") == ["parameters"]]
    recorded = json.loads(_read(study, "run.json"))["parameters"]
    rows = [
        (f"`{name}`", f"`{kind}`", meaning, _shown(recorded.get(name)))
        for name, kind, meaning in PARAMETER.findall("".join(cell["source"]))
        if name not in COMMON
    ]
    return markdown_table(["Parameter", "Type", "Help", "Recorded with"], rows, text_columns=4)


def drawn_files(study: str) -> str:
    """Links to the recorded run's figures and tables."""
    drawn = json.loads(_read(study, "exports.json"))
    figures = [name.removesuffix(".png") for name in drawn if name.endswith(".png")]
    tables = [name.removesuffix(".csv") for name in drawn if name.endswith(".csv")]
    folder = f"../../figures/h100/{study}"
    rows = [
        ("Figures", ", ".join(f"[`{name}`]({folder}/{name}.png)" for name in figures)),
        ("Tables", ", ".join(f"[`{name}`]({folder}/{name}.md)" for name in tables)),
        ("Findings", f"[`findings.md`]({folder}/findings.md)"),
        ("Macros", f"[`numbers.tex`]({folder}/numbers.tex)"),
    ]
    return markdown_table(["Kind", "In the recorded run"], rows, text_columns=2)


def _shown(value: Any) -> str:
    if value is None:
        return "–"
    if not isinstance(value, list):
        return str(value)
    if len(value) > MOST_ITEMS_SHOWN:
        return f"{len(value)} values, from {value[0]} to {value[-1]}"
    return ", ".join(map(str, value))


def _read(study: str, name: str) -> str:
    return (RECORDED / study / name).read_text(encoding="utf-8")
