"""Tell runs apart by folder, date and preset, without giving away a home folder or a user."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from ...results import Run

_MOST_FOLDERS = 3
_HOMES = ("home", "Users")  # each folder in these is named after a user


def run_names(runs: Sequence[Run]) -> list[str]:
    """Such as `h100/split_kv, 2026-12-25 15:25 UTC, preset full`."""
    places = [_last_folders(run.folder) for run in runs]
    names = []
    for run, place in zip(runs, places, strict=True):
        is_shared = any(other != place and other[-2:] == place[-2:] for other in places)
        parts = ["/".join(place if is_shared else place[-2:])]
        if time := started(run):
            parts.append(f"{time:%Y-%m-%d %H:%M} UTC")
        parts.append(f"preset {run.record['preset']}")
        names.append(", ".join(filter(None, parts)))
    return names


def started(run: Run) -> datetime | None:
    """When the run started, if its record says."""
    try:
        return datetime.fromisoformat(run.record["started"]).astimezone(UTC)
    except (KeyError, TypeError, ValueError, OverflowError):
        return None


def _last_folders(folder: Path) -> list[str]:
    """The end of the folder's path. It stops short of any home folder, and of the top folder."""
    folder, home = Path(os.path.abspath(folder)), Path.home()
    names: list[str] = []
    for place in (folder, *folder.parents)[:_MOST_FOLDERS]:
        if place == home or place.parent.name in _HOMES or len(place.parts) <= 2:
            break
        names.insert(0, _without_user(place.name, home.name))
    return names


def _without_user(name: str, user: str) -> str:
    as_a_word = rf"(?<![a-z]){re.escape(user)}(?![a-z])"
    return re.sub(as_a_word, "user", name, flags=re.IGNORECASE) if user else name
