"""The executed copy of a notebook: where it is kept, and what happens when it is run again."""

from __future__ import annotations

import ast
import itertools
import json
import re
from pathlib import Path
from typing import Any

from ..errors import Refused
from ..files.sealed import checksum
from ..paths import public_text, public_value
from .cells import assigned_names

Document = dict[str, Any]  # a notebook's JSON
_COLOUR = re.compile(r"\x1b\[[\d;]*m")  # a traceback's codes, which hide where a path begins
_TEXT_FIELDS = {"text", "evalue", "traceback", "text/plain", "text/html", "text/markdown"}
INJECTED_TAG = "injected-parameters"
# With these, running the copy would go into the same folder, and could erase what is there.
_NOT_CARRIED_OVER = {"out", "overwrite"}


def carry_over_values(document: Document) -> None:
    """Add the values that papermill injected to the parameters cell, as its new defaults.

    The injected cell goes. papermill would replace it in a later run, and so forget them.
    """
    lines: list[str] = []
    for cell in document["cells"]:
        if has_tag(cell, INJECTED_TAG):
            lines += map(ast.unparse, ast.parse("".join(cell["source"])).body)
    lines = [line for line in lines if _NOT_CARRIED_OVER.isdisjoint(assigned_names(line))]
    parameters = next(cell for cell in document["cells"] if has_tag(cell, "parameters"))
    parameters["source"] = "".join(parameters["source"]).rstrip("\n")
    if lines:
        parameters["source"] += "\n\n# Given when it was run\n" + "\n".join(lines)
    document["cells"] = [cell for cell in document["cells"] if not has_tag(cell, INJECTED_TAG)]


def has_tag(cell: dict[str, Any], tag: str) -> bool:
    return tag in cell["metadata"].get("tags", [])


def place_for_copy(wanted: Path, source: Path, overwrite: bool) -> Path:
    """Return `wanted`, unless an edited copy is there; then `<study>.2.ipynb`, and so on."""
    if wanted.exists() and (wanted.samefile(source) or not _is_executed(wanted)):
        raise Refused(f"the executed notebook would overwrite {wanted}; choose another --out")
    if overwrite:
        return wanted
    place = wanted
    numbers = itertools.count(2)
    while place.exists() and (place.samefile(source) or not _is_unedited_copy(place)):
        place = wanted.with_suffix(f".{next(numbers)}.ipynb")
    return place


def copy_text(document: Document) -> str:
    """Return the file to keep, with no absolute path in its parameters or its outputs."""
    papermill = document["metadata"]["papermill"]
    given = {name: _public_parameter(value) for name, value in papermill["parameters"].items()}
    document["metadata"]["papermill"] = public_value(papermill | {"parameters": given})
    for cell in document["cells"]:
        if has_tag(cell, INJECTED_TAG):
            cell["source"] = "\n".join(f"{name} = {value!r}" for name, value in given.items())
        for output in cell.get("outputs", []):
            _hide_paths(output)
            _hide_paths(output.get("data", {}))
    carry_over_values(document)
    return sealed_text(document)


def sealed_text(document: Document) -> str:
    """Return a notebook's file, with a checksum by which `is_sealed` notices an edit.

    Only the cells' text is sealed, since JupyterLab rewrites the rest by opening the file.
    """
    document["metadata"]["labkit"] = _seal(document)
    return json.dumps(document, indent=1, ensure_ascii=False) + "\n"


def is_sealed(path: Path) -> bool:
    """Whether labkit wrote this notebook, and nobody has edited its cells."""
    document = _read(path)
    return document is not None and document["metadata"].get("labkit") == _seal(document)


def _public_parameter(value: Any) -> Any:
    """Only a whole path changes, and each path of a list that was typed with commas."""
    if isinstance(value, str):
        return ",".join(map(public_value, value.split(",")))
    return public_value(value)


def _hide_paths(output: dict[str, Any]) -> None:
    """Rewrite the fields that hold text, each of which is a string or a list of lines."""
    for field in output.keys() & _TEXT_FIELDS:
        text = output[field]
        if isinstance(text, str):
            output[field] = public_text(_COLOUR.sub("", text))
        else:
            output[field] = [public_text(_COLOUR.sub("", line)) for line in text]


def _is_unedited_copy(path: Path) -> bool:
    return _is_executed(path) and is_sealed(path)


def _is_executed(path: Path) -> bool:
    document = _read(path)
    return document is not None and "papermill" in document["metadata"]


def _read(path: Path) -> Document | None:
    """Return None for anything but a notebook."""
    try:
        document = json.loads(path.read_bytes())
        _seal(document)  # which fails if it has no cells
        return document if isinstance(document["metadata"], dict) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _seal(document: Document) -> dict[str, str]:
    sources = ["".join(cell["source"]) for cell in document["cells"]]
    return {"cells_sha256": checksum(json.dumps(sources).encode())}
