"""Walk the tuples, lists, mappings and dataclasses that a function takes or returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any


def leaves(value: Any, name: str) -> dict[str, Any]:
    """Return what is inside `value`, by names such as `output[0]['scores']`."""
    parts: Iterable[tuple[Any, Any]]
    if isinstance(value, Mapping):
        parts = value.items()
    elif isinstance(value, tuple | list):
        parts = enumerate(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    else:
        return {name: value}
    found: dict[str, Any] = {}
    for key, part in parts:
        found |= leaves(part, f"{name}[{key!r}]")
    return found
