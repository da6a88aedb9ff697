"""`labkit paper`, `report`, `compare` and `plot`. None of them needs a GPU."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from ..study.catalog import read_notebook, run_argument, runs_in
from . import add_command, pairs, path

_FOLDERS = "runs, or folders of runs (default: figures/ here, or else labkit's recorded runs)"


def add_to(commands: Any) -> None:
    many = {"action": "append", "default": []}

    add = add_command(commands, "paper", "redraw runs for a LaTeX paper", _paper, "folders")
    add("folders", nargs="*", metavar="FOLDER", help=_FOLDERS)
    add("--out", metavar="DIR", type=path, required=True)
    add("--notebook", **many, metavar="FILE", type=path, help="draws the runs of its own study")
    add("--allow-incomplete", action="store_true", help="also draw unfinished and failed runs")

    add = add_command(commands, "report", "write runs as one HTML page", _report, "folders")
    add("folders", nargs="*", metavar="FOLDER", help=_FOLDERS)
    add(
        "--out", metavar="FILE", type=path, default=Path("report.html"), help="default: report.html"
    )

    add = add_command(commands, "compare", "show what changed between two runs", _compare)
    add("before", metavar="A", help="a run, or a folder of runs")
    add("after", metavar="B")
    add("--metric", **many, help="only this one; may be repeated")
    add("--variant", **many, help="only this one; may be repeated")
    add("--tolerance", type=float, default=3, metavar="PERCENT", help="of a change (default: 3)")
    add("--fail-on-regression", action="store_true", help="exit with 1 if B is surely worse")
    add("--out", metavar="FILE.csv", type=path, help="write every row's comparison there")

    add = add_command(commands, "plot", "draw one metric of a run, as an explorer does", _plot)
    add("folder", metavar="FOLDER", type=path)
    add("--metric", required=True)
    add("--suite", help="default: the first that has the metric")
    add("--where", **many, metavar="COLUMN=VALUE", help="the other columns make the x axis")
    add("--variant", **many, help="may be repeated (default: all)")
    add("--log", action="store_true", help="a logarithmic y axis")
    add("--out", metavar="DIR", type=path, required=True)


def _paper(args: argparse.Namespace) -> int:
    from ..workbook.paper import write_paper

    own = [read_notebook(file.absolute()) for file in args.notebook]
    return write_paper(runs_in(args.folders), args.out.absolute(), own, args.allow_incomplete)


def _report(args: argparse.Namespace) -> int:
    from ..report.page import write_page

    print(write_page(runs_in(args.folders), args.out.absolute()))
    return 0


def _compare(args: argparse.Namespace) -> int:
    from ..report.comparison import compare_folders

    runs = runs_in([args.before]), runs_in([args.after])
    found = compare_folders(*runs, args.tolerance, args.metric, args.variant)
    if args.out:
        found.save(args.out)
    print(found.text())
    if args.fail_on_regression and not found.regressions and found.doubt:
        raise ValueError(f"no regression can be ruled out: {found.doubt}")
    return int(args.fail_on_regression and found.regressions > 0)


def _plot(args: argparse.Namespace) -> int:
    from ..report.view import View
    from ..results import read_run

    run, where = read_run(args.folder), pairs(args.where)
    view = View(run, args.metric, args.suite, where, args.variant, args.log)
    view.export(args.out, run_argument(run.record["study"]))
    print(args.out.absolute())
    return 0
