"""A reading copy: a study's notebook, with what its recorded run drew already in place.

No cell runs to make one. The outputs are the run's own files, so it takes a moment.
"""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..files import replace_file
from ..paths import WORKBOOK
from ..report.contents import CONTENTS, parse_contents
from ..report.tables import markdown_paragraph, markdown_text
from ..report.theme import PRINT_DPI, SCREEN_DPI
from ..results.exports import exports
from ..results.reader import read_record
from ..results.rows import RECORD
from .catalog import read_notebook
from .cells import saving_cell, with_values
from .executed import Document, has_tag, is_sealed, sealed_text

READING = "reading"  # the folder of the copies, within a workbook
RECORDED = "figures/h100"
_FINDINGS = "findings.md"
_PNG_WIDTH = slice(16, 20)  # the bytes of the file that hold it
# An escaped character, or else one that can start HTML, a link, an image, code or mathematics.
_ACTIVE = re.compile(r"(\\.)|[<\[`$]")

Output = dict[str, Any]  # of a cell


def recorded_run(workbook: Path, study: str) -> Path | None:
    """The workbook's recorded run of a study, or else labkit's, if there is one."""
    folders = (root / RECORDED / study for root in (workbook, WORKBOOK))
    return next((folder for folder in folders if (folder / RECORD).is_file()), None)


def recorded_answer(run: Path) -> str:
    """The first paragraph of a run's findings, as Markdown. It is empty if the run has none."""
    if _FINDINGS not in _own_files(run):
        return ""
    _title, *blocks = _inert_markdown(run / _FINDINGS).strip().split("\n\n")
    # Findings that an earlier labkit wrote have the device first.
    provenance = markdown_text(f"{read_record(run)['device']}; preset")
    paragraphs = [block for block in blocks if not block.startswith(provenance)]
    return paragraphs[0] if paragraphs and not paragraphs[0].startswith("#") else ""


def write_reading_copies(workbook: Path) -> Iterator[str]:
    """Copy each notebook that has a recorded run. Yields a line about each that was not copied."""
    for notebook in sorted(workbook.glob("notebooks/*.ipynb")):
        run = recorded_run(workbook, notebook.stem)
        copy = workbook / READING / notebook.name
        if run is None:
            continue
        if copy.exists() and not is_sealed(copy):
            yield f"kept {copy}, which has been edited. To have it made afresh, delete it"
            continue
        try:
            text = reading_copy(notebook, run)
            if not copy.exists() or copy.read_text("utf-8") != text:
                copy.parent.mkdir(exist_ok=True)
                replace_file(copy, text)
        except (ValueError, OSError) as error:
            yield f"could not write {copy}: {error}"


def reading_copy(notebook: Path, run: Path) -> str:
    """The notebook's text, set to draw `run`, and with the run's figures, tables and findings."""
    document: Document = json.loads(read_notebook(notebook).text)
    document["metadata"].pop("papermill", None)
    code = [cell for cell in document["cells"] if cell["cell_type"] == "code"]
    for cell in code:
        cell.update(outputs=[], execution_count=None)
        if has_tag(cell, "parameters"):
            recorded = {"recorded": f"{RECORDED}/{run.name}"}
            cell["source"] = with_values("".join(cell["source"]), recorded)

    sources = ["".join(cell["source"]) for cell in code]
    index = 0
    for kind, name in _drawn_items(run):
        index = saving_cell(sources, kind, name, previous=index)
        code[index]["outputs"] += _outputs(run, kind, name)

    _add_opening(document, notebook, run)
    return sealed_text(document)


def _own_files(run: Path) -> list[str]:
    """The names of the run's drawn files, but for links, which may lead out of its folder."""
    return [name for name in exports(run) if not (run / name).is_symlink()]


def _inert_markdown(file: Path) -> str:
    """A run may come from anyone. What labkit wrote is already escaped, and stays as it is."""
    return _ACTIVE.sub(lambda found: found[1] or markdown_text(found[0]), file.read_text("utf-8"))


def _drawn_items(run: Path) -> list[tuple[str, str]]:
    """The kind and the name of all that the run has drawn, in the notebook's order if it has it."""
    files = [Path(name) for name in _own_files(run)]
    items = [("figure", file.stem) for file in files if file.suffix == ".png"]
    tables = [file for file in files if file.suffix == ".md" and file.name != _FINDINGS]
    items += [("table", file.stem) for file in tables]
    if Path(CONTENTS) in files:
        listed = parse_contents((run / CONTENTS).read_text("utf-8")).items
        items.sort(key=lambda item: listed.index(item) if item in listed else len(listed))
    if Path(_FINDINGS) in files:
        items.append(("findings", "findings"))
    return items


def _outputs(run: Path, kind: str, name: str) -> list[Output]:
    """What `Study` shows when it saves this figure, this table or the findings."""
    if kind != "figure":
        return [_displayed("text/markdown", _inert_markdown(run / f"{name}.md"))]
    png = (run / f"{name}.png").read_bytes()
    outputs = [_displayed("image/png", base64.b64encode(png).decode())]
    pixels = int.from_bytes(png[_PNG_WIDTH])
    outputs[0]["metadata"]["image/png"] = {"width": round(SCREEN_DPI / PRINT_DPI * pixels)}
    caption = run / f"{name}.caption.txt"
    if caption.name in _own_files(run):
        outputs.append(_displayed("text/markdown", markdown_paragraph(caption.read_text("utf-8"))))
    return outputs


def _displayed(media_type: str, content: str) -> Output:
    return {"output_type": "display_data", "data": {media_type: content}, "metadata": {}}


def _add_opening(document: Document, notebook: Path, run: Path) -> None:
    """Under the title, give the answer, and say what this copy is."""
    prose = [cell for cell in document["cells"] if cell["cell_type"] == "markdown"]
    if not prose:
        return
    all_prose = "\n".join("".join(cell["source"]) for cell in prose)
    sections = re.findall(r"^## (Results|Findings|Limits)$", all_prose, re.MULTILINE)
    device = markdown_text(read_record(run)["device"])
    source = f"notebooks/{notebook.name}"
    paragraphs = [
        recorded_answer(run),
        " · ".join(f"**[{section}](#{section})**" for section in sections),
        f"*This copy shows the run that was recorded on the {device}. Run All Cells draws that run "
        "again, adds the explorer, and measures nothing. To measure on this machine, open* "
        f"[{markdown_text(source)}](../{source}) *and run all its cells.*",
    ]
    opening = "\n>\n".join(f"> {paragraph}" for paragraph in paragraphs if paragraph)
    title, _, rest = "".join(prose[0]["source"]).partition("\n")
    prose[0]["source"] = f"{title}\n\n{opening}\n\n{rest.lstrip()}"
