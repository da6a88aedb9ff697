"""What a run was measured on and with, from its run.json."""

from __future__ import annotations

from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from ...paths import ELIDED
from .markup import as_html

_FIELDS = {
    "device": "Device",
    "started": "Started",
    "state": "State",
    "preset": "Preset",
    "parameters": "Parameters",
    "files": "Inputs",
    "versions": "Versions",
    "rows": "Rows of results",
    "git_commit": "Commit",
    "code_hash": "Hash of the harness",
    "suites": "Hash of each suite",
    "id": "Run",
}


def provenance(record: dict[str, Any]) -> str:
    hashes = {suite: entry["code_hash"] for suite, entry in record["suites"].items()}
    values = record | {"suites": hashes}
    entries = [
        f"<dt>{words}</dt><dd>{as_html(_listed(values[field]))}</dd>"
        for field, words in _FIELDS.items()
        if values.get(field)
    ]
    return f"<dl>{''.join(entries)}</dl>"


def _listed(value: Any) -> str:
    if not isinstance(value, dict):
        return str(value)
    return ", ".join(f"{k}={_without_folders(v)}" for k, v in value.items() if v is not None)


def _without_folders(value: Any) -> Any:
    """A stored run may name its inputs by absolute paths, even another machine's."""
    if isinstance(value, list):
        return [_without_folders(item) for item in value]
    if isinstance(value, str):
        for path in (PurePosixPath(value), PureWindowsPath(value)):
            if path.is_absolute():
                return ELIDED + path.name
    return value
