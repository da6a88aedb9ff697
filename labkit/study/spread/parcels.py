"""A run folder's files as JSON, so that replicas need no file system in common."""

from __future__ import annotations

import base64
from collections.abc import Iterable, Mapping
from pathlib import Path

from ...results.files import replace_file
from ...results.rows import ARTIFACTS

Parcel = dict[str, str]  # base64, by the path within the folder


def artifacts(folder: Path) -> list[str]:
    return [f"{ARTIFACTS}/{path.name}" for path in folder.glob(f"{ARTIFACTS}/*") if path.is_file()]


def pack(folder: Path, names: Iterable[str]) -> Parcel:
    return {name: base64.b64encode((folder / name).read_bytes()).decode() for name in names}


def contents(parcel: Mapping[str, str]) -> dict[str, bytes]:
    return {name: base64.b64decode(text) for name, text in parcel.items()}


def unpack(folder: Path, parcel: Mapping[str, str]) -> None:
    for name, content in contents(parcel).items():
        path = folder / ARTIFACTS / Path(name).name if "/" in name else folder / Path(name).name
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, content)
