"""The run folder as one execution of a notebook uses it.

This keeps track of what the execution adds besides rows: warnings, artifacts and drawn files.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from ..bench.progress import say
from ..errors import Refused
from ..paths import public_text
from ..results import writer
from ..results.artifacts import artifact_names
from ..results.exports import Files, Kept, list_only, remove_exports, write_exports
from ..results.reader import read_record, read_rows
from ..results.values import Point


class RunFolder:
    """Call the methods that write inside `held()`. `open_run` is called on its first use."""

    def __init__(
        self, path: Path, open_run: Callable[[], None], *, measuring: bool, overwrite: bool
    ) -> None:
        self.path = path
        self.run_id: str | None = None  # None until the run is opened
        self.warnings: dict[str, None] = {}  # in the order in which they came
        self._open_run = open_run
        self._measuring = measuring
        self._overwrite = overwrite
        self._is_held = False
        self._writer: writer.SuiteWriter | None = None  # it owns run.json during a sweep
        self._artifacts: dict[str, set[str]] = {}  # each path given out, and the files it had then
        self._drawn: dict[str, str | None] = {}  # each file, and the cell that drew it
        self._cell: str | None = None
        self._expected_code: dict[str, str] = {}  # the hash of each suite that is left out

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Lock the folder, and check that it still holds this run. It may be nested."""
        if self._is_held:
            yield
            return
        with writer.locked(self.path):
            if self.run_id is None:
                self._open_run()
                self.run_id = read_record(self.path).get("id", "")
            self._check_record()
            if self._measuring and self.warnings:
                writer.note(self.path, self.warnings)
            self._is_held = True
            try:
                yield
            finally:
                self._is_held = False

    @contextlib.contextmanager
    def writing(
        self, suite: str, points: Sequence[Point], code_hash: str
    ) -> Iterator[writer.SuiteWriter]:
        """Give the writer of one suite's rows. An error inside becomes the run's state."""
        self._writer = writer.SuiteWriter(self.path, suite, points, code_hash)
        try:
            yield self._writer
        except BaseException as error:
            with contextlib.suppress(OSError):  # the disk may be why
                self.mark_stopped_by(error)
            raise
        finally:
            self._writer = None

    def expect_code(self, suite: str, code_hash: str) -> None:
        """Have `held` check a suite that this attempt leaves out, in case an earlier one ran it."""
        self._expected_code[suite] = code_hash

    def mark_stopped_by(self, error: BaseException) -> None:
        self.list_artifacts()
        writer.mark(self.path, "interrupted" if isinstance(error, KeyboardInterrupt) else "failed")

    def add_warning(self, message: str) -> bool:
        """Return whether it is new. Outside a sweep, it is saved when the folder is next held."""
        message = public_text(message)
        if message in self.warnings:
            return False
        self.warnings[message] = None
        if self._writer:
            self._writer.note(warnings=[message])
        return True

    def add_artifact(self, name: str) -> None:
        """Note a new artifact at once, in case the run is killed before `list_artifacts`."""
        if name in self._artifacts:
            return
        self._artifacts[name] = set(artifact_names(self.path, name))
        if (self.path / name).exists():
            return
        if self._writer:
            self._writer.note(artifacts=[name])
        else:
            writer.note(self.path, artifacts=[name])

    def list_artifacts(self) -> None:
        """Record as the run's the files that have appeared within the paths given out."""
        written = []
        for name, before in self._artifacts.items():
            written += [file for file in artifact_names(self.path, name) if file not in before]
        writer.list_artifacts(self.path, self._artifacts, written)

    def begin_cell(self, cell: str | None) -> None:
        """A cell that is run again withdraws what it drew before."""
        self._cell = cell
        if cell is not None:
            self._drawn = {name: drawer for name, drawer in self._drawn.items() if drawer != cell}

    def draw(self, files: Files) -> None:
        say_kept(write_exports(self.path, files, overwrite=self._overwrite))
        self._drawn |= dict.fromkeys(files, self._cell)
        list_only(self.path, self._drawn)

    def has_drawn(self, name: str) -> bool:
        """Whether this execution has drawn that file, and has not withdrawn it."""
        return name in self._drawn

    def remove_withdrawn(self) -> None:
        say_kept(remove_exports(self.path, self._drawn, overwrite=self._overwrite))

    def _check_record(self) -> None:
        record = read_record(self.path)
        if record.get("id", "") != self.run_id:
            raise Refused(f"another run has replaced {self.path}; rerun from the Study cell")
        for suite, code_hash in self._expected_code.items():
            if record["suites"].get(suite, {}).get("code_hash") in (None, code_hash):
                continue
            rows = read_rows(self.path, record)[1]
            if any(row["suite"] == suite and row["status"] != "failed" for row in rows):
                raise Refused(
                    f"the code of suite {suite} has changed since {self.path}: "
                    "choose another out, or set overwrite to true"
                )


def say_kept(kept: Iterable[Kept]) -> None:
    """Name the drawn files that were left alone, since the user has edited them."""
    for file in kept:
        say(f"labkit: {file.message}")
