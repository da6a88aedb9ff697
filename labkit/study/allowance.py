"""A run's `max_seconds`, counted from its first point."""

from __future__ import annotations

import time


class Allowance:
    def __init__(self, seconds: float | None = None) -> None:
        self._seconds = seconds or float("inf")
        self._deadline: float | None = None

    def start(self) -> None:
        self._deadline = self._deadline or time.monotonic() + self._seconds

    def left(self) -> bool:
        return self._deadline is None or time.monotonic() < self._deadline
