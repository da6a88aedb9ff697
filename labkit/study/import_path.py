"""Have a notebook import the files beside it, and above all its own copy of `labkit_studies`.

`labkit init` puts that copy beside the notebooks, for the user to edit. If the installed package
ran in its place, the edits would be ignored and the results mislabelled.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import psutil

from ..errors import Refused, warn
from ..paths import child_environment, notebook_folders
from .catalog import built_in
from .import_graph import LIBRARY_FOLDERS, NATIVE_SUFFIXES

STUDIES = "labkit_studies"
_is_set = False  # whether this process knows where its notebook lies


def set_import_paths(folders: Sequence[str]) -> None:
    """Before the first cell: let the notebook import from `folders`, of which its own is first."""
    global _is_set
    if folder := folder_with_studies(folders):
        _prefer_studies_in(folder)
    # JupyterLab has the notebook's folder in this place: after the standard library.
    libraries = [index for index, path in enumerate(sys.path) if path.endswith(LIBRARY_FOLDERS)]
    index = min(libraries, default=len(sys.path))
    sys.path[index:index] = folders
    _is_set = True


def use_own_studies(study: str) -> None:
    """In a kernel that labkit did not start: take the copy beside the notebook, or refuse.

    Where the notebook cannot be found at all, the run says which copy it uses.
    """
    if _is_set:
        return
    # A kernel is never told its notebook, but JupyterLab starts it in the notebook's folder.
    notebook = _papermill_input() or Path.cwd() / f"{study}.ipynb"
    if folder := folder_with_studies(notebook_folders(notebook)):
        set_import_paths([str(folder)])
    elif study in built_in() and not notebook.is_file():
        warn(
            f"The installed {STUDIES} is used, because the notebook's folder is not known. "
            "To use a copy beside the notebook, give papermill that folder as cwd"
        )


def folder_with_studies(folders: Iterable[str | Path]) -> Path | None:
    """The first of `folders` that holds a copy of `labkit_studies`."""
    for folder in folders:
        if Path(folder, STUDIES, "__init__.py").is_file():
            return Path(folder).resolve()
    return None


def studies_files(folder: Path) -> dict[str, bytes]:
    """Read the source files of the copy in `folder`, by their paths from there."""
    files = {}
    for path in (folder / STUDIES).rglob("*"):
        name = path.relative_to(folder).as_posix()
        if path.suffix in (".py", *NATIVE_SUFFIXES) and "/." not in name and path.is_file():
            files[name] = path.read_bytes()
    return files


def _prefer_studies_in(folder: Path) -> None:
    copy = folder / STUDIES
    imported = sys.modules.get(STUDIES)
    if imported and not copy.samefile(imported.__path__[0]):
        raise Refused(
            f"{copy} is the notebook's own copy, but {imported.__path__[0]} was imported. Use "
            f"labkit run, or give papermill --cwd {folder} and keep other copies off PYTHONPATH"
        )
    # It goes before every other copy, even one on PYTHONPATH.
    holders = [index for index, path in enumerate(sys.path) if folder_with_studies([path])]
    sys.path.insert(min(holders, default=len(sys.path)), str(folder))
    os.environ.update(child_environment([folder]))  # for a profiler that runs a study's module


def command_folder() -> Path:
    """The folder in which the user typed the command. `papermill --cwd` has left it."""
    has_moved = any(word.startswith("--cwd") for word in _papermill_command())
    # Only the shell's variable then still says where that was.
    return Path(os.environ.get("PWD", ".")).absolute() if has_moved else Path.cwd()


def _papermill_input() -> Path | None:
    """The notebook on the command line of the papermill that started this kernel, if one did."""
    notebooks = [
        command_folder() / word for word in _papermill_command() if word.endswith(".ipynb")
    ]
    return notebooks[0] if notebooks and notebooks[0].is_file() else None


def _papermill_command() -> list[str]:
    """The words of the papermill command that started this kernel. There are none if none did."""
    with contextlib.suppress(psutil.Error, KeyError, ValueError):
        words = psutil.Process(int(os.environ["JPY_PARENT_PID"])).cmdline()
        if any(Path(word).stem == "papermill" for word in words):
            return words
    return []
