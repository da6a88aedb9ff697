"""How a run that did not reach its end is reported."""

from __future__ import annotations

import contextlib
from pathlib import Path

from ..results import writer
from ..results.reader import read_record

TO_RESUME = "; to resume"


class Ended(Exception):
    """The notebook did not run to its end. `status` is the exit status to pass on."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


def how_to_resume(folder: Path, state: str) -> str:
    """Record how an unfinished run ended. Returns where, and how to go on."""
    with contextlib.suppress(ValueError, OSError):
        if read_record(folder).get("state") in ("running", "interrupted"):
            with writer.locked(folder):
                point = writer.mark(folder, state).get("point")
            where = f" at {writer.describe(point)}" if point else ""
            return f"{where}{TO_RESUME}, run again with --out {folder.parent} and no --overwrite"
    return ""
