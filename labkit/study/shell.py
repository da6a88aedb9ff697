"""Run a notebook's code cells in this process, where no executed copy of it is wanted."""

from __future__ import annotations

import contextlib
import io
import sys
from collections.abc import Mapping, Sequence
from typing import Any

Cells = Sequence[tuple[str, bool]]  # the source, and whether it is the parameters cell


def add_import_paths(folders: Sequence[str]) -> None:
    """Where JupyterLab has the notebook's folder: after the standard library, before the rest."""
    ends = ("site-packages", "dist-packages")
    at = next((at for at, path in enumerate(sys.path) if path.endswith(ends)), len(sys.path))
    sys.path[at:at] = folders


def run_cells(
    cells: Cells, parameters: Mapping[str, Any], import_paths: Sequence[str] = ()
) -> None:
    """As papermill would, but what they print is dropped. A cell's error is raised as it is."""
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    shell = InteractiveShell.instance(config=Config(HistoryManager=Config(enabled=False)))
    add_import_paths(import_paths)
    shell.showtraceback = lambda *_, **__: None
    for source, declares in cells:
        with contextlib.redirect_stdout(io.StringIO()):
            shell.run_cell(source, store_history=True).raise_error()
        if declares:
            shell.user_ns.update(parameters)
