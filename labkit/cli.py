"""The `labkit` command: run and redraw studies, train what they measure, and solve Sudoku."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import __version__
from .results.reader import read_record
from .study import model_commands
from .study.catalog import Notebook, built_in, find_notebook, read_notebook
from .study.parameters import Param, Refused, check_names
from .study.provenance import new_out
from .study.yaml_input import parse_parameters, read_parameter_file

__all__ = ["main"]

_LISTS = "Write a list with commas: -p batch_sizes 1,8,32"


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 2 for refused input, 1 for a run that failed."""
    if arguments is None:  # the process is ours
        # jsonschema would spend seconds building a parser for IRIs, which notebooks do not hold.
        sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
    parser = _parser()
    words = sys.argv[1:] if arguments is None else list(arguments)
    args, extra = parser.parse_known_args(words)
    try:
        studies = getattr(args, "studies", [])
        if args.command == "run":
            studies += [word for word in extra if not word.startswith("-")]
            extra = [word for word in extra if word.startswith("-")]
        if extra:
            parser.error(f"unrecognized arguments: {' '.join(extra)}")
        if stray := [word for word in studies if word.strip(",.").isdigit()]:
            raise Refused(f"stray values {' '.join(stray)}. {_LISTS}")
        return args.action(args)
    except BrokenPipeError:  # a reader such as head has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError) as error:
        print(f"labkit: {error}", file=sys.stderr)
        return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="labkit", description="Run and redraw labkit's studies.")
    parser.add_argument("--version", action="version", version=f"labkit {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", help="show the studies").set_defaults(action=_list)

    epilog = f"{_LISTS}. --preset and --out beat -p, which beats -y, which beats -f."
    run = commands.add_parser("run", help="measure and draw", epilog=epilog, allow_abbrev=False)
    run.set_defaults(action=_run)
    add = run.add_argument
    add("studies", nargs="*", metavar="STUDY", help="a name or an .ipynb file (default: all)")
    add("--preset", metavar="smoke|quick|full", help="the size of the run (default: quick)")
    add("-p", nargs=2, action="append", default=[], metavar=("NAME", "VALUE"), help="a parameter")
    add("-y", action="append", default=[], metavar="YAML", help="parameters as YAML text")
    add("-f", action="append", default=[], metavar="PARAMS.yaml", help="parameters in a YAML file")

    draw = commands.add_parser("draw", help="redraw a recorded run", allow_abbrev=False)
    draw.set_defaults(action=_draw)
    draw.add_argument("folder", metavar="FOLDER", help="such as figures/h100/hrm_tiering")
    draw.add_argument("--notebook", metavar="FILE", help="draw with this notebook of your own")
    for command in (run, draw):
        command.add_argument("--out", metavar="DIR", help="default: a new folder under runs/")
        command.add_argument("--overwrite", action="store_true", help="replace another run in DIR")

    model_commands.add_to(commands)
    return parser


def _list(args: argparse.Namespace) -> int:
    for name, path in built_in().items():
        print(f"{name:20} {read_notebook(path).question}")
    return 0


def _run(args: argparse.Namespace) -> int:
    notebooks = [find_notebook(study) for study in dict.fromkeys(args.studies or built_in())]
    given: dict[str, Any] = {}
    for name in args.f:
        values = read_parameter_file(Path(name).expanduser())
        if not values:
            print(f"labkit: {name} is empty, so it sets no parameter", file=sys.stderr)
        given |= values
    for text in args.y:
        given |= parse_parameters(text, "-y")
    given |= dict(args.p)
    if args.preset is not None:
        given["preset"] = args.preset
    check_names(given, list(dict.fromkeys(name for n in notebooks for name in n.parameters)))
    return _execute(notebooks, given, args)


def _draw(args: argparse.Namespace) -> int:
    folder = Path(args.folder).expanduser().absolute()
    study = read_record(folder)["study"]
    if args.notebook:
        notebook = read_notebook(Path(args.notebook).expanduser().absolute())
    elif study in built_in():  # never a path: a run folder does not choose what is executed
        notebook = read_notebook(built_in()[study])
    else:
        raise Refused(f"{folder} is a run of {study}, which is not built in; pass --notebook")
    return _execute([notebook], {"recorded": str(folder)}, args)


def _execute(notebooks: list[Notebook], given: dict[str, Any], args: argparse.Namespace) -> int:
    from .study.launch import Ended, execute  # papermill is slow to import

    named = given.get("out") if args.out is None else args.out
    out = Param(Path)._resolve("out", named, "quick") or new_out()
    if args.overwrite:
        given["overwrite"] = True
    status = 0
    for notebook in notebooks:
        try:
            execute(notebook, {k: v for k, v in given.items() if k in notebook.parameters}, out)
        except Ended as ended:
            print(f"labkit: {ended}", file=sys.stderr)
            status = ended.status
            if status > 128:
                break
    return status
