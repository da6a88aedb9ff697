"""The error that ends a run with exit status 2. It is this low so that any layer can raise it."""

from __future__ import annotations


class Refused(ValueError):
    """Input that a study will not run on. A notebook shows the message without a traceback."""

    def _render_traceback_(self) -> list[str]:
        return [f"Refused: {self}"]
