"""`labkit list`, `run`, `measure` and `draw`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from ..errors import Refused
from ..paths import new_out
from ..study.catalog import Notebook, built_in, find_notebook, find_runs, notebook_of, read_notebook
from ..study.endings import Ended
from ..study.parameters import Param, check_names, parse_parameters, read_parameter_file
from .options import assignments, complain, in_style, overwrite_option, style_option, user_path
from .workbook import mention_edited_copy

Parameters = dict[str, Any]
Executor = Callable[[Notebook, Parameters, Path], object]  # the path is the folder to write under

_ABOUT_LISTS = "Write a list with commas: -p batch_sizes 1,8,32"
_EPILOG = f"{_ABOUT_LISTS}. --preset and --out beat -p, which beats -y, which beats -f."
_SIGNALLED = 128  # a status above this means that a signal ended the run

_out_option = click.option(
    "--out", metavar="DIR", help="Write to DIR/STUDY. By default, DIR is a new folder under runs/."
)
_overwrite_option = overwrite_option("Replace another run in DIR.")


def _parameter_options(command: Callable[..., int]) -> Callable[..., int]:
    """Add the options that `_given_parameters` takes."""
    options = [
        click.option(
            "--preset",
            metavar="smoke|quick|full",
            help="Choose the size of the run. The default is quick.",
        ),
        click.option(
            "-p", "pairs", nargs=2, multiple=True, metavar="NAME VALUE", help="Set one parameter."
        ),
        click.option(
            "-y", "yaml_texts", multiple=True, metavar="YAML", help="Set parameters from YAML text."
        ),
        click.option(
            "-f",
            "yaml_files",
            multiple=True,
            type=user_path,
            metavar="PARAMS.yaml",
            help="Set parameters from a YAML file.",
        ),
        _out_option,
        _overwrite_option,
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.command("list")
def list_studies() -> int:
    """Show each built-in study and its question."""
    for name, file in built_in().items():
        print(f"{name:20} {read_notebook(file).question}")
    return 0


@click.command(epilog=_EPILOG)
@click.argument("studies", nargs=-1, metavar="[STUDY]...")
@_parameter_options
@click.option("--report", is_flag=True, help="Also write DIR/report.html, and print its path.")
@click.option("--gpus", metavar="0,1,...", help="Measure on these GPUs, with a Dask worker each.")
@click.option("--scheduler", metavar="ADDRESS", help="Measure on the workers of a Dask cluster.")
@click.option("--wait", default=600.0, metavar="SECONDS", help="Wait this long for a worker.")
def run(
    studies: Sequence[str],
    report: bool,
    gpus: str | None,
    scheduler: str | None,
    wait: float,
    **options: Any,
) -> int:
    """Measure studies, and draw their results.

    A STUDY is a name from `labkit list`, or an .ipynb file. Without one, every built-in study runs.
    """
    if stray := [word for word in studies if word.strip(",.").isdigit()]:
        raise Refused(f"stray values {' '.join(stray)}. {_ABOUT_LISTS}")
    notebooks = [find_notebook(study) for study in dict.fromkeys(studies or built_in())]
    given = _given_parameters(notebooks, **options)
    out = _out_folder(given.pop("out", None))
    if gpus is None and scheduler is None:
        from ..study.launch import execute

        status = _execute_each(execute, notebooks, given, out)
    else:
        with _dask_executor(given, gpus, scheduler, wait) as execute_on_dask:
            status = _execute_each(execute_on_dask, notebooks, given, out)
    if report and status < _SIGNALLED and (runs := find_runs(out)):
        from ..report.page import write_page

        print(write_page(runs, out / "report.html", options["overwrite"]))
    return status


@click.command(epilog=_EPILOG)
@click.argument("study")
@click.argument("suite")
@click.argument("point", nargs=-1, metavar="[COLUMN=VALUE]...")
@_parameter_options
def measure(study: str, suite: str, point: Sequence[str], **options: Any) -> int:
    """Measure one point of a suite, and print its rows.

    The point may be off the grid. A column that you leave out has the value of the suite's first
    point.
    """
    from ..study.one_point import measure_one

    notebooks = [find_notebook(study)]
    given = _given_parameters(notebooks, **options)
    out = _out_folder(given.pop("out", None))
    execute = functools.partial(measure_one, suite=suite, typed=assignments(point))
    return _execute_each(execute, notebooks, given, out)


@click.command()
@click.argument("folder", type=user_path)
@click.option(
    "--notebook", "file", type=user_path, metavar="FILE", help="Draw with a notebook of your own."
)
@style_option
@_out_option
@_overwrite_option
def draw(
    folder: Path, file: Path | None, style: str | None, out: str | None, overwrite: bool
) -> int:
    """Draw a recorded run again, without measuring.

    FOLDER is one study's run, such as figures/h100/hrm_tiering. No GPU is needed.
    """
    from ..study.launch import execute

    folder = folder.absolute()
    notebook = read_notebook(file.absolute()) if file else notebook_of(folder)
    given: Parameters = {"recorded": str(folder)}
    if overwrite:
        given["overwrite"] = True

    def execute_in_style(notebook: Notebook, parameters: Parameters, out: Path) -> None:
        with in_style(style):
            execute(notebook, parameters, out, styled=style is not None)

    return _execute_each(execute_in_style, [notebook], given, _out_folder(out))


def _given_parameters(
    notebooks: Sequence[Notebook],
    *,
    yaml_files: Sequence[Path],
    yaml_texts: Sequence[str],
    pairs: Sequence[tuple[str, str]],
    preset: str | None,
    out: str | None,
    overwrite: bool,
) -> Parameters:
    """Merge the options, from the weakest to the strongest. Some notebook must take each name."""
    given: Parameters = {}
    for file in yaml_files:
        values = read_parameter_file(file)
        if not values:
            complain(f"{file} is empty, so it sets no parameter")
        given.update(values)
    for text in yaml_texts:
        given.update(parse_parameters(text, "-y"))
    given.update(pairs)
    if preset is not None:
        given["preset"] = preset
    known = dict.fromkeys(name for notebook in notebooks for name in notebook.parameters)
    check_names(given, known)
    if out is not None:
        given["out"] = out
    if overwrite:
        given["overwrite"] = True
    return given


def _out_folder(typed: Any) -> Path:
    return Param(Path).resolve("out", typed) or new_out()


@contextlib.contextmanager
def _dask_executor(
    given: Parameters, gpus: str | None, scheduler: str | None, wait_seconds: float
) -> Iterator[Executor]:
    """Start a cluster on `gpus`, which sets the device in `given`, or join that of `scheduler`."""
    from ..cluster.cluster import dask_workers, parse_gpus
    from ..cluster.coordinator import execute_spread

    if gpus is not None and scheduler is not None:
        raise Refused("--gpus starts a cluster, and --scheduler joins one; give one of them")
    if "recorded" in given:
        raise Refused("a recorded run needs no worker; use labkit draw")
    devices = [] if gpus is None else parse_gpus(gpus)
    if devices:
        if str(given.get("device", "auto")).lower() not in ("auto", "cuda"):
            raise Refused("--gpus chooses the devices, so leave device unset")
        given["device"] = "cuda"
    with dask_workers(scheduler, devices, wait_seconds) as workers:
        yield functools.partial(execute_spread, workers=workers)


def _execute_each(
    execute: Executor, notebooks: Sequence[Notebook], given: Parameters, out: Path
) -> int:
    """Give each notebook the parameters that it takes. One that fails does not stop the others."""
    status = 0
    for notebook in notebooks:
        mention_edited_copy(notebook, drawing="recorded" in given)
        parameters = {name: value for name, value in given.items() if name in notebook.parameters}
        try:
            execute(notebook, parameters, out)
        except Ended as ended:
            complain(ended)
            status = ended.status
        if status > _SIGNALLED:
            break
    return status
