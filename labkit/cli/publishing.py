"""`labkit paper`, `report`, `compare` and `plot`. None of them needs a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import click

from ..results.exports import Kept
from ..study.catalog import read_notebook, run_argument, runs_in
from ..study.endings import Ended
from .options import assignments, complain, in_style, overwrite_option, style_option, user_path
from .workbook import mention_edited_copy

_ABOUT_FOLDERS = (
    "A FOLDER is a run, or has runs one or two levels below it. Without one, the runs are those in "
    "figures/ in the current folder, or else labkit's recorded runs."
)

_folders_argument = click.argument("folders", nargs=-1, metavar="[FOLDER]...")
_out_folder_option = click.option(
    "--out", required=True, type=user_path, metavar="DIR", help="Write the files to this folder."
)
_overwrite_edits_option = overwrite_option("Also replace files that have been edited.")
_variant_option = click.option(
    "--variant", "variants", multiple=True, help="Take only this variant. It may be repeated."
)


@click.command(epilog=_ABOUT_FOLDERS)
@_folders_argument
@_out_folder_option
@click.option(
    "--notebook",
    "files",
    multiple=True,
    type=user_path,
    metavar="FILE",
    help="Use this notebook to draw the runs of its study. It may be repeated.",
)
@style_option
@click.option("--allow-incomplete", is_flag=True, help="Also draw unfinished and failed runs.")
@_overwrite_edits_option
def paper(
    folders: Sequence[str],
    out: Path,
    files: Sequence[Path],
    style: str | None,
    allow_incomplete: bool,
    overwrite: bool,
) -> int:
    """Write figures, tables and macros for a LaTeX paper."""
    from ..study.paper import choose_notebooks, write_paper

    own = [read_notebook(file.absolute()) for file in files]
    notebooks = choose_notebooks(runs_in(folders), own)
    for notebook in dict.fromkeys(notebooks.values()):
        mention_edited_copy(notebook, drawing=True)
    try:
        with in_style(style):
            kept = write_paper(notebooks, out.absolute(), allow_incomplete, overwrite)
    except Ended as ended:
        complain(ended)
        return ended.status
    return _conclude(out, kept)


@click.command(epilog=_ABOUT_FOLDERS)
@_folders_argument
@click.option(
    "--out", default="report.html", type=user_path, metavar="FILE", help="Write the page here."
)
@overwrite_option("Replace FILE, even if it has been edited.")
def report(folders: Sequence[str], out: Path, overwrite: bool) -> int:
    """Write what runs have drawn as one HTML page."""
    from ..report.page import write_page

    print(write_page(runs_in(folders), out.absolute(), overwrite))
    return 0


@click.command()
@click.argument("before", metavar="A")
@click.argument("after", metavar="B")
@click.option(
    "--metric", "metrics", multiple=True, help="Take only this metric. It may be repeated."
)
@_variant_option
@click.option(
    "--tolerance", default=3.0, metavar="PERCENT", help="Count a smaller change as no change."
)
@click.option("--fail-on-regression", is_flag=True, help="Exit with 1 if B is worse or lacks rows.")
@click.option("--out", type=user_path, metavar="FILE.csv", help="Write every pair of rows here.")
@overwrite_option("Replace FILE.csv, even if it has been edited.")
def compare(
    before: str,
    after: str,
    metrics: Sequence[str],
    variants: Sequence[str],
    tolerance: float,
    fail_on_regression: bool,
    out: Path | None,
    overwrite: bool,
) -> int:
    """Show what changed from run A to run B.

    Each side is a run, or a folder of runs. Several runs of one study count as repeats.
    """
    from ..report.comparison import compare_folders

    comparison = compare_folders(runs_in([before]), runs_in([after]), tolerance, metrics, variants)
    if out:
        comparison.save(out, overwrite)
    print(comparison.text())
    return comparison.gate() if fail_on_regression else 0


@click.command()
@click.argument("folder", type=user_path)
@click.option("--metric", required=True, help="Draw this metric.")
@click.option("--suite", help="Draw this suite. The default is the first that has the rows.")
@click.option(
    "--where",
    multiple=True,
    metavar="COLUMN=VALUE",
    help="Fix a column. It may be repeated, and the other columns make the x axis.",
)
@_variant_option
@click.option("--log", is_flag=True, help="Make the y axis logarithmic.")
@style_option
@_out_folder_option
@_overwrite_edits_option
def plot(
    folder: Path,
    metric: str,
    suite: str | None,
    where: Sequence[str],
    variants: Sequence[str],
    log: bool,
    style: str | None,
    out: Path,
    overwrite: bool,
) -> int:
    """Draw one metric of a run, as an explorer does."""
    from ..report.view import View
    from ..results import read_run

    run = read_run(folder)
    with in_style(style):
        view = View(run, metric, suite, assignments(where), variants, log)
        kept = view.export(out, run_argument(run.record["study"]), overwrite)
    return _conclude(out, kept)


def _conclude(out: Path, kept: Sequence[Kept]) -> int:
    """Name the edited files that were kept. The status is 2 if one of them is out of date."""
    for file in kept:
        complain(file.message)
    print(out.absolute())
    return 2 if any(file.stale for file in kept) else 0
