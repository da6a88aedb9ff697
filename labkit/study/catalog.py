"""Find a study's notebook and its runs."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import Refused, suggestion
from ..paths import WORKBOOK, notebook_folders
from ..results.races import is_race
from ..results.reader import check_run
from ..results.rows import RECORD
from .cells import LOST_TAG, assigned_names
from .executed import carry_over_values, has_tag

# Finds the name in `Study("name", ...)` or `Study(name="name", ...)`, unless it is in a comment.
_STUDY_CALL = re.compile(r"""^[^#\n]*\bStudy\(\s*(?:name\s*=\s*)?["']([\w.-]+)["']""", re.MULTILINE)
_RACE_NOTEBOOK = Path(__file__).with_name("draw_race.ipynb")


@dataclass(frozen=True)
class Notebook:
    """A study's notebook, read but not run."""

    path: Path
    question: str  # its title
    parameters: tuple[str, ...]  # the names that its parameters cell assigns
    cells: tuple[tuple[str, bool], ...]  # each code cell, and whether it is the parameters cell
    text: str  # its JSON, to execute

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def study(self) -> str:
        """The name that it gives to `Study`, or else its file's."""
        call = _STUDY_CALL.search("\n".join(source for source, _ in self.cells))
        return call[1] if call else self.name

    @property
    def is_built_in(self) -> bool:
        return self.path in built_in().values()

    def import_paths(self) -> list[str]:
        """Where it finds modules. A built-in notebook looks only beside itself."""
        if self.path.parent == _RACE_NOTEBOOK.parent:  # which needs only labkit
            return []
        folders = [self.path.parent] if self.is_built_in else notebook_folders(self.path)
        return list(map(str, folders))


def built_in() -> dict[str, Path]:
    """The notebook of each study that ships with labkit, by the study's name."""
    return {path.stem: path for path in sorted(WORKBOOK.glob("notebooks/*.ipynb"))}


def run_argument(study: str) -> str:
    """What `labkit run` takes for a study, supposing that its notebook is named after it."""
    return study if study in built_in() else f"{study}.ipynb"


def find_notebook(study: str) -> Notebook:
    """Read a notebook, given a built-in study's name or the path of an .ipynb file."""
    if study.lower().endswith(".ipynb"):
        return read_notebook(Path(study).expanduser().absolute())
    studies = built_in()
    if study.lower() not in studies:
        raise Refused(f"unknown study {study}; {suggestion(study, studies)}")
    return read_notebook(studies[study.lower()])


def notebook_of(run: Path, own: Sequence[Notebook] = ()) -> Notebook:
    """Return the notebook that draws a run: one of the user's `own`, or else a built-in one.

    Only the study's name counts. A run may come from anyone, so it never names a file to execute.
    """
    record = check_run(run)  # a damaged run starts nothing
    study = record["study"]
    for notebook in own:
        if notebook.study == study:
            return notebook
    if is_race(record):
        return _race_notebook(study)
    if study not in built_in():
        raise Refused(f"{run} is a run of {study}, which is not built in; pass --notebook")
    return read_notebook(built_in()[study])


def _race_notebook(study: str) -> Notebook:
    """A race has no notebook of its own. One draws them all, and takes the name of each."""
    return replace(read_notebook(_RACE_NOTEBOOK), path=_RACE_NOTEBOOK.with_stem(study))


def read_notebook(path: Path) -> Notebook:
    """Read a notebook. An executed copy keeps the values that it was run with, as its defaults."""
    try:
        document = json.loads(path.read_bytes())
        tagged = [cell for cell in document["cells"] if has_tag(cell, "parameters")]
        if len(tagged) == 1:
            carry_over_values(document)
        prose = [cell for cell in document["cells"] if cell["cell_type"] == "markdown"]
        code = [cell for cell in document["cells"] if cell["cell_type"] == "code"]
        opening = "".join(prose[0]["source"]) if prose else ""
        cells = tuple(("".join(cell["source"]), has_tag(cell, "parameters")) for cell in code)
    except OSError as error:
        raise Refused(f"{path}: {error.strerror}") from None
    except SyntaxError as error:
        raise Refused(f"{path}: the cell of injected parameters is not Python: {error}") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Refused(f"{path} is not a Jupyter notebook") from None
    if len(tagged) != 1:
        raise Refused(f"{path}: {LOST_TAG}")
    return Notebook(
        path=path,
        question=opening.partition("\n")[0].lstrip("# "),
        parameters=tuple(dict.fromkeys(assigned_names(tagged[0]["source"]))),
        cells=cells,
        text=json.dumps(document),
    )


def find_runs(folder: Path) -> list[Path]:
    """Return `folder` if it is a study's run, or else the runs one or two levels below it."""
    if (folder / RECORD).exists():
        return [folder]
    children = [path.parent for path in folder.glob(f"*/{RECORD}")]
    grandchildren = [path.parent for path in folder.glob(f"*/*/{RECORD}")]
    return sorted(children + [run for run in grandchildren if run.parent not in children])


def runs_in(folders: Sequence[str]) -> list[Path]:
    """The runs in the folders that a user names. The default is `figures/` here, or labkit's."""
    if not folders:
        return find_runs(Path("figures").absolute()) or find_runs(WORKBOOK / "figures")
    runs = []
    for name in folders:
        folder = Path(name).expanduser().absolute()
        if not folder.exists():
            raise Refused(f"{folder} holds no run: it does not exist")
        found = find_runs(folder)
        if not found:
            raise Refused(f"{folder} holds no run: it has no {RECORD}, nor have its folders")
        runs += found
    return list(dict.fromkeys(run.resolve() for run in runs))
