"""Decide from two run.json records whether their rows may share a folder."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

Record = Mapping[str, Any]
_MUST_AGREE = (
    "study", "preset", "parameters", "files", "device", "threads", "versions", "code_hash",
)  # fmt: skip


def differences(stored: Record, record: Record) -> Iterator[str]:
    """Name each difference that matters, as in `seed was 0, and is now 1`."""
    yield from dict.fromkeys(_differences(_identity(stored), _identity(record)))


def _identity(record: Record) -> dict[str, Any]:
    """An input file counts by its name and hash, because its path depends on the current folder."""
    identity = {name: record.get(name) for name in _MUST_AGREE}
    identity["parameters"] = {
        name: _file_name(value) if name in record.get("files", {}) else value
        for name, value in record["parameters"].items()
    }
    return identity


def _file_name(value: Any) -> Any:
    if isinstance(value, list):
        return [_file_name(item) for item in value]
    return value.rpartition("/")[2] if isinstance(value, str) else value


def _differences(stored: Record, record: Record) -> Iterator[str]:
    for name in dict.fromkeys([*record, *stored]):
        old, new = stored.get(name), record.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _differences(old, new)
        elif old != new:
            yield f"{name} was {old}, and is now {new}"
