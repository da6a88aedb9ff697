"""Run a notebook's code cells in this process, where no executed copy of it is wanted."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Mapping, Sequence
from typing import Any

Cells = Sequence[tuple[str, bool]]  # the source, and whether it is the parameters cell


def run_cells(cells: Cells, parameters: Mapping[str, Any]) -> None:
    """As papermill would, but what they print is dropped. A cell's error is raised as it is."""
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    shell = InteractiveShell.instance(config=Config(HistoryManager=Config(enabled=False)))
    shell.showtraceback = lambda *_, **__: None
    for source, declares in cells:
        with contextlib.redirect_stdout(io.StringIO()):
            shell.run_cell(source, store_history=True).raise_error()
        if declares:
            shell.user_ns.update(parameters)
