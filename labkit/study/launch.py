"""Execute a notebook with papermill, in this Python, and end cleanly whatever happens to it."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import pickle
import sys
import tempfile
from collections.abc import Iterator, Mapping
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple

import papermill
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from papermill.execute import ERROR_MARKER_TAG

from ..errors import Refused
from ..files import replace_file
from ..paths import PYTHON, child_environment, short_temporary_folder
from ..results import writer
from ..results.reader import read_record
from ..results.rows import RECORD
from . import kernel
from .catalog import Notebook
from .endings import Ended, abandon, cell_name, conclude
from .executed import INJECTED_TAG, copy_text, has_tag, place_for_copy
from .parameters import Param
from .signals import Interrupted, handled_by, kill_group

_POLL_SECONDS = 0.1


class _Failure(NamedTuple):
    cell: str
    cause: str
    refused: bool


def execute(
    notebook: Notebook, parameters: Mapping[str, Any], out: Path, styled: bool = False
) -> None:
    """Run a notebook into `<out>/<study>/`, and keep the executed copy as `<out>/<study>.ipynb`.

    If `styled`, it draws in the style that is in force here. Raises `Refused` for bad input, and
    `Ended` if the run failed or was interrupted.
    """
    folder = out / notebook.study
    wanted = out / f"{notebook.name}.ipynb"
    overwrite = Param(bool, False).resolve("overwrite", parameters.get("overwrite"), "quick")
    executed = place_for_copy(wanted, notebook.path, overwrite)
    # papermill formats braces in its paths, and writes even when the parameters are refused.
    with tempfile.TemporaryDirectory(dir=short_temporary_folder()) as scratch:
        execution = _Execution(notebook, Path(scratch))
        try:
            with _sharing_style(execution.style_file) if styled else contextlib.nullcontext():
                failure = execution.run({**parameters, "out": str(out)})
        except Interrupted as signal:
            raise Ended(f"interrupted{abandon(folder, 'interrupted')}", signal.status) from None
        except DeadKernelError:
            raise Ended(f"the kernel died{abandon(folder, 'failed')}") from None
        if failure and failure.refused:
            raise Refused(failure.cause)
        executed.parent.mkdir(parents=True, exist_ok=True)
        replace_file(executed, copy_text(json.loads(execution.result.read_bytes())))
    if executed != wanted:
        note = f"kept {wanted}, which may have been edited; the new copy is {executed}"
        print(f"labkit: {note}", file=sys.stderr)
    if failure:
        raise Ended(f"{notebook.name}: {failure.cell}: {failure.cause} (see {executed})")
    if parameters.get("recorded") is None and _is_left_open(folder):
        with writer.locked(folder):
            if faults := conclude(folder):
                raise Ended(f"{notebook.name}: {faults}")


@contextlib.contextmanager
def _sharing_style(file: Path) -> Iterator[None]:
    """Give the kernel the style in force, and learn afterwards which series its figures had."""
    from ..report.styling import current_styling  # only a styled run waits for matplotlib here

    file.write_bytes(pickle.dumps(current_styling()))
    yield
    current_styling().add_asked(pickle.loads(file.read_bytes()).asked)


def _is_left_open(folder: Path) -> bool:
    """Whether the notebook measured, and may never have called `study.finish()`."""
    return (folder / RECORD).exists() and read_record(folder).get("state") != "finished"


class _Execution:
    """One call of papermill, on a copy of the notebook in the folder `scratch`."""

    def __init__(self, notebook: Notebook, scratch: Path) -> None:
        self.result = scratch / "out.ipynb"
        self.style_file = scratch / "style.pickle"
        self._notebook = notebook
        self._scratch = scratch
        self._kernels: list[AsyncKernelManager] = []
        self._failures: list[_Failure] = []

    def run(self, parameters: dict[str, Any]) -> _Failure | None:
        """Return the first failure of a cell, if there was one."""
        for name in ("papermill", "traitlets"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        signals: list[int] = []
        # In the main thread, papermill would take the signals and report Ctrl-C as success.
        with (
            handled_by(lambda number, _frame: signals.append(number)),
            futures.ThreadPoolExecutor(1) as pool,
        ):
            running = pool.submit(self._call_papermill, parameters)
            while futures.wait([running], _POLL_SECONDS).not_done:
                if signals:  # again each time, since the kernel may not have started yet
                    self._kill_kernels()
        if signals:
            raise Interrupted(signals[0])
        try:
            running.result()
        except papermill.PapermillExecutionError as error:  # it finds errors that were only shown
            cell = self._cell_name(error.cell_index, error.source)
            self._failures.append(_Failure(cell, f"{error.ename}: {error.evalue}", refused=False))
        return self._failures[0] if self._failures else None

    def _call_papermill(self, parameters: dict[str, Any]) -> None:
        source = self._scratch / "in.ipynb"
        source.write_text(self._notebook.text, "utf-8")
        papermill.execute_notebook(
            source,
            self.result,
            parameters,
            kernel_name="python3",
            language="python",
            progress_bar=False,
            kernel_manager_class=self._kernel_manager_class(),
            on_cell_executed=self._note_failure,
        )

    def _kernel_manager_class(self) -> type[AsyncKernelManager]:
        """Start labkit's kernel, whatever the notebook names and whichever are installed."""
        command = [*PYTHON, "-m", kernel.__name__, json.dumps(self._notebook.import_paths())]
        command += [str(self.style_file), "-f", "{connection_file}"]
        command += ["--InteractiveShellApp.ignore_cwd=True"]  # the import paths say if it counts
        command += ["--log-level=CRITICAL"]  # or a normal shutdown may be logged as Ctrl-C
        # A socket file, in a folder of our own, in place of TCP ports.
        address = {"transport": "ipc", "ip": str(self._scratch / "k")} if os.name == "posix" else {}
        search_path = {"PYTHONPATH": child_environment()["PYTHONPATH"]}
        kernels = self._kernels

        class Manager(AsyncKernelManager):
            def __init__(self, **options: Any) -> None:
                super().__init__(**options | address)
                kernels.append(self)

            @property
            def kernel_spec(self) -> KernelSpec:
                return KernelSpec(argv=command, env=search_path, language="python")

        return Manager

    def _note_failure(self, cell: Any, cell_index: int, execute_reply: dict[str, Any]) -> None:
        """The kernel reports every error. papermill passes over some, such as sys.exit(0)."""
        if has_tag(cell, "raises-exception"):
            return
        for payload in execute_reply["content"].get("payload", []):
            if payload.get("source") == kernel.FAILURE:
                name = self._cell_name(cell_index, cell.source)
                self._failures.append(_Failure(name, payload["cause"], payload["refused"]))

    def _cell_name(self, index: int, source: str) -> str:
        """Number a cell as the user's own file has it, without the cells that papermill adds."""
        cells = json.loads(self.result.read_bytes())["cells"]
        run = [cell for cell in cells if not has_tag(cell, ERROR_MARKER_TAG)][: index + 1]
        own = [cell for cell in run if not has_tag(cell, INJECTED_TAG)]
        return cell_name(sum(cell["cell_type"] == "code" for cell in own), source)

    def _kill_kernels(self) -> None:
        for manager in self._kernels:
            if pid := getattr(manager.provisioner, "pid", None):
                kill_group(pid)
