"""The kernel of `labkit run`: `python -m labkit.study.kernel FOLDERS_AS_JSON STYLE [OPTIONS]`.

It is ipykernel's, with the notebook's folders on its path. Jupyter's protocol gives only the name
of an error's class, so this kernel adds to its reply what kind of failure a cell had.
STYLE is a file, which holds a pickled `Styling` if the notebook is to draw in a style.
"""

from __future__ import annotations

import json
import pickle
import sys
from pathlib import Path
from typing import Any

from .endings import cause_of, is_refusal
from .import_path import set_import_paths

FAILURE = "labkit_failure"  # the source of that payload in a reply


def main() -> None:
    from ipykernel.kernelapp import IPKernelApp

    def report_failure(result: Any) -> None:
        error = result and (result.error_before_exec or result.error_in_exec)
        if error is not None:
            failure = {"source": FAILURE, "cause": cause_of(error), "refused": is_refusal(error)}
            app.shell.payload_manager.write_payload(failure)

    folders, style_file, *options = sys.argv[1:]
    set_import_paths(json.loads(folders))
    app = IPKernelApp.instance()
    app.initialize(options)
    app.shell.events.register("post_run_cell", report_failure)
    if Path(style_file).exists():
        _draw_in_style(app.shell, Path(style_file))
    app.start()


def _draw_in_style(shell: Any, file: Path) -> None:
    """Put the file's style in force. After each cell, write back which series it has met."""
    from ..report.styling import put_in_force

    styling = put_in_force(pickle.loads(file.read_bytes()).style)
    shell.events.register("post_run_cell", lambda _result: file.write_bytes(pickle.dumps(styling)))


if __name__ == "__main__":
    main()
