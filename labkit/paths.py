"""Where things are, and how a path may be published without a home folder or user name."""

from __future__ import annotations

import os
import re
import sys
import tempfile
import uuid
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).parent
# The source tree that labkit runs from. It is None where a wheel was installed.
CHECKOUT = PACKAGE.parent if (PACKAGE.parent / "notebooks" / "labkit_studies").is_dir() else None
START = "start.ipynb"
WORKBOOK = CHECKOUT or PACKAGE  # labkit's own START, notebooks/ and figures/
# The built-in studies' code: beside their notebooks in a checkout, and else beside this package.
STUDIES = (CHECKOUT / "notebooks" if CHECKOUT else PACKAGE.parent) / "labkit_studies"
# This interpreter, for a child. With -P, a file in the current folder cannot hide a library.
PYTHON = (sys.executable, "-P")

ELIDED = ".../"  # stands for the folders that are left out
# An absolute path within text. It starts the text, or follows a space, a quote or punctuation.
_ABSOLUTE = re.compile(r"""(?<![^\s'"(\[<>=,:`])(/|[A-Za-z]:\\)[^\s'"()\[\]<>,;:`]+""")


def home() -> Path:
    """The workbook that the current folder is in, or else the checkout, or else that folder."""
    return workbook_around(Path.cwd()) or CHECKOUT or Path.cwd()


def workbook_around(place: Path) -> Path | None:
    """The nearest folder, from `place` upwards, that has a start page and notebooks."""
    for folder in (place, *place.parents):
        if (folder / START).is_file() and (folder / "notebooks").is_dir():
            return folder
    return None


def notebook_folders(notebook: Path) -> list[Path]:
    """Where a user's notebook finds modules, in order.

    Those are its own folder, the current one, and `notebooks/` of the workbook around either. So
    an executed copy under `runs/` has the workbook's labkit_studies too.
    """
    places = [notebook.parent, Path.cwd()]
    workbooks = filter(None, map(workbook_around, places))
    return list(dict.fromkeys([*places, *(workbook / "notebooks" for workbook in workbooks)]))


def find_recorded(path: Path | str) -> Path:
    """Where a recorded run is, given its folder as the user typed it.

    A relative path is looked for from the current folder, then from the workbook's root, and then
    among labkit's own recorded runs. One that is nowhere is returned as it is, for the error.
    """
    typed = Path(os.path.expanduser(path))
    places = (typed, home() / typed, WORKBOOK / typed)
    return next(filter(os.path.exists, places), typed)


def new_out() -> Path:
    """Name a new folder under `runs/`, after the present time."""
    name = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"
    return home() / "runs" / name


def child_environment(first: Iterable[str | os.PathLike[str]] = ()) -> dict[str, str]:
    """The environment in which a child Python imports this labkit, installed or not.

    The child looks for modules in the folders `first` before any others.
    """
    folders = [*map(str, first), os.environ.get("PYTHONPATH", "")]
    if CHECKOUT:
        folders += [str(CHECKOUT), str(CHECKOUT / "notebooks")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}


def short_temporary_folder() -> str:
    """Where a socket file can go. Its whole path must fit in about 100 bytes."""
    usual = tempfile.gettempdir()
    return usual if len(os.fsencode(usual)) <= 64 or os.name != "posix" else "/tmp"


def public_path(path: str | os.PathLike[str]) -> str:
    """Give a path relative to the current folder if it lies in there, and else as `.../name`.

    The second form leads nowhere, so a command that repeats it cannot take another file by mistake.
    """
    path = Path(os.path.abspath(path))
    here, home = Path.cwd(), Path.home()
    spells_out_home = path.is_relative_to(home) and not here.is_relative_to(home)
    if path.is_relative_to(here) and here.parent != here and not spells_out_home:
        return "/".join(map(_without_user, path.relative_to(here).parts)) or "."
    return ELIDED + _without_user(path.name)


def shell_path(path: Path) -> str:
    """For a command that must work from any folder: absolute, but with `~` for the home folder."""
    path, home = path.absolute(), Path.home()
    return f"~/{path.relative_to(home).as_posix()}" if path.is_relative_to(home) else str(path)


def public_text(text: str) -> str:
    """Replace each of this machine's absolute paths in `text` with its `public_path`."""

    def shown(found: re.Match[str]) -> str:
        path = Path(found[0].replace("\0", " "))
        return public_path(path) if _is_local(path) else found[0]

    # A space ends a path, so NUL stands in for the spaces of the folders that are known.
    for folder in (Path.cwd(), Path.home()):
        text = text.replace(str(folder), str(folder).replace(" ", "\0"))
    return _ABSOLUTE.sub(shown, text).replace("\0", " ")


def public_value(value: Any) -> Any:
    """A parameter's value, or a list or mapping of them, as run.json keeps it."""
    if isinstance(value, dict):
        return {name: public_value(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [public_value(item) for item in value]
    path = named_path(value)
    return value if path is None else public_path(path)


def named_path(value: Any) -> Path | None:
    """The path that a parameter names: a `Path`, or text that is an absolute path."""
    if isinstance(value, str):
        text = os.path.expanduser(value) if value.startswith("~/") else value
        return Path(text) if os.path.isabs(text) and _is_local(Path(text)) else None
    return value if isinstance(value, Path) else None


def _is_local(path: Path) -> bool:
    """Whether it lies in one of this machine's top folders. It need not exist itself."""
    is_nested = len(path.parts) > 2 and os.path.exists(Path(*path.parts[:2]))
    return is_nested or path == Path.home()


def _without_user(name: str) -> str:
    """Hide the user's name where it ends a name: `torchinductor_NAME` is `torchinductor_user`."""
    user = Path.home().name
    return re.sub(rf"(^|[-_]){re.escape(user)}$", r"\1user", name) if user else name
