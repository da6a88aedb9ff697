"""findings.md: a study's own paragraphs, and then what a reader must know of the run."""

from __future__ import annotations

from collections.abc import Iterable

from ..report.contents import INCOMPLETE, MEASURED_ON
from ..report.tables import markdown_paragraph, markdown_text
from ..results import Run
from .endings import reasons, unfinished_suites


def render_findings(run: Run, paragraphs: Iterable[str]) -> str:
    """The answer and the other `paragraphs`, the warnings, what is lacking, and the device."""
    record = run.record
    paragraphs = list(paragraphs)
    if unfinished := unfinished_suites(record):
        notice = f"{INCOMPLETE}: points are missing in {', '.join(unfinished)}."
        paragraphs.insert(1, notice)  # straight after the answer, which it qualifies
    blocks = [f"# {markdown_text(record['study'])}: findings"]
    blocks += map(markdown_paragraph, paragraphs)
    lists = {
        "Warnings": record.get("warnings", []),
        "Not measured": reasons(run.results[run.results["status"] != "ok"]),
    }
    for heading, items in lists.items():
        if items:
            blocks.append(f"## {heading}")
            blocks.append("\n".join(f"- {markdown_paragraph(item)}" for item in items))
    versions = record.get("versions", {})
    stack = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
    blocks.append(f"## {MEASURED_ON}")
    blocks.append(markdown_paragraph(f"{record['device']}; preset {record['preset']}; {stack}."))
    return "\n\n".join(blocks) + "\n"
