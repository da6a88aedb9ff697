"""`labkit lab`, `init` and `new`: a workbook of the user's own."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from ..errors import Refused
from ..files import replace_file
from ..paths import PACKAGE, START, STUDIES, WORKBOOK, home
from ..study.catalog import Notebook, built_in, read_notebook
from .options import complain, user_path

_TEMPLATE = PACKAGE / "cli" / "my_study.ipynb"
_STUDIES_COPY = Path("notebooks", STUDIES.name)  # within a workbook


@click.command(context_settings={"ignore_unknown_options": True})
@click.option(
    "--dir",
    "folder",
    type=user_path,
    metavar="DIR",
    help="Serve this workbook. The default is the one that you are in, or else the checkout.",
)
@click.argument("jupyter_options", nargs=-1, type=click.UNPROCESSED)
def lab(folder: Path | None, jupyter_options: Sequence[str]) -> int:
    """Open the start page in JupyterLab.

    It first refreshes reading/, which has each notebook with its recorded results in it. Other
    options, such as --no-browser and --port 8888, go to Jupyter.
    """
    folder = folder or home()
    if not (folder / START).is_file():
        raise Refused(f"{folder} has no {START}; make a workbook there with labkit init")
    _prepare_reading(folder)
    os.chdir(folder)
    # Use this environment's kernel, whatever other Jupyter the user has set up.
    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    defaults = ["--ServerApp.ip=127.0.0.1", f"--LabApp.default_url=/lab/tree/{START}"]
    os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", *defaults, *jupyter_options])


@click.command()
@click.argument("folder", metavar="DIR", type=user_path)
def init(folder: Path) -> int:
    """Copy the studies to a workbook that you can edit.

    DIR gets the notebooks, their code in notebooks/labkit_studies, and the recorded runs. If a file
    there differs from labkit's file of the same name, nothing is written.
    """
    contents = {folder / name: source.read_bytes() for name, source in _workbook_files()}
    for target, content in contents.items():
        is_same = target.is_file() and target.read_bytes() == content
        if target.exists() and not is_same:
            raise Refused(f"{target} exists and differs from labkit's; choose another folder")
    for target, content in contents.items():
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            replace_file(target, content)
    _prepare_reading(folder)
    print(f"Wrote {folder.absolute()}. There, try:")
    print("  labkit lab")
    print("  labkit run notebooks/split_kv.ipynb --preset smoke")
    return 0


@click.command()
@click.argument("path", metavar="NAME", type=user_path)
def new(path: Path) -> int:
    """Start a study from a working template.

    NAME is a name such as my_study, or a path such as notebooks/my_study.ipynb.
    """
    name = path.name.removesuffix(".ipynb")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,63}", name):
        raise Refused(f"{name!r} cannot name a study: use a letter, then letters, digits, _ or -")
    if name.lower() in built_in():
        raise Refused(f"{name} is a built-in study; labkit init copies it out to edit")
    file = path.with_name(f"{name}.ipynb")
    if file.exists():
        raise Refused(f"{file} exists")
    file.parent.mkdir(parents=True, exist_ok=True)
    replace_file(file, _TEMPLATE.read_text("utf-8").replace(_TEMPLATE.stem, name))
    print(f"Wrote {file}. Run it with: labkit run {shlex.quote(str(file))} --preset smoke")
    return 0


def mention_edited_copy(notebook: Notebook, drawing: bool) -> None:
    """Before a built-in notebook runs, say so if the user's workbook has a different version."""
    workbook = home()
    copy = workbook / "notebooks" / notebook.path.name
    if not (notebook.is_built_in and copy.is_file()):
        return
    try:
        has_same_cells = read_notebook(copy).cells == notebook.cells
    except Refused:
        has_same_cells = False
    own_modules = _modules_in(workbook / _STUDIES_COPY / notebook.name)
    if not has_same_cells or own_modules != _modules_in(STUDIES / notebook.name):
        advice = "pass --notebook" if drawing else "name"
        complain(
            f"this uses labkit's own {notebook.name}, and your copy differs from it; "
            f"to use yours, {advice} {os.path.relpath(copy)}"
        )


def _prepare_reading(workbook: Path) -> None:
    from ..study.reading import write_reading_copies

    for problem in write_reading_copies(workbook):
        complain(problem)


def _workbook_files() -> Iterator[tuple[Path, Path]]:
    """Each file's place in a workbook, and the file to copy there."""
    for file in (WORKBOOK / START, *built_in().values()):
        yield file.relative_to(WORKBOOK), file
    for place, folder in ((_STUDIES_COPY, STUDIES), (Path("figures"), WORKBOOK / "figures")):
        for name in _files_in(folder):
            yield place / name, folder / name


def _modules_in(folder: Path) -> dict[Path, bytes]:
    return {name: (folder / name).read_bytes() for name in _files_in(folder, "*.py")}


def _files_in(folder: Path, pattern: str = "*") -> Iterator[Path]:
    """The files at any depth, relative to `folder`, without hidden ones and Python's caches."""
    for file in sorted(folder.rglob(pattern)):
        name = file.relative_to(folder)
        is_hidden = any(part.startswith((".", "__pycache__")) for part in name.parts)
        if file.is_file() and not is_hidden:
            yield name
