"""Redraw runs for a paper: each in a process of its own, side by side, with no kernel to start."""

from __future__ import annotations

import json
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from ..report.numbers import macro_name, render_macros
from ..report.specimen import render_specimen
from ..results import writer
from ..results.files import replace_file
from ..results.reader import read_record
from ..results.rows import RECORD, RESULTS
from ..study import context
from ..study.catalog import Notebook, notebook_of
from ..study.shell import run_cells

Files = dict[str, bytes]


def write_paper(runs: Sequence[Path], out: Path, own: Sequence[Notebook]) -> int:
    """Returns the exit status. Unless every run can be drawn, nothing is written."""
    notebooks = {run: notebook_of(run, own) for run in runs}
    names = _names(runs)
    if taken := [name for name in names.values() if (out / name / RECORD).exists()]:
        raise ValueError(f"{out / taken[0]} is a run's own folder; choose another --out")
    out.mkdir(parents=True, exist_ok=True)
    longest_first = sorted(runs, key=lambda run: -sum(f.stat().st_size for f in run.glob(RESULTS)))
    drawn: dict[Path, Files] = {}
    with _pool(len(runs)) as pool:
        jobs = {run: pool.submit(_draw, notebooks[run], run) for run in longest_first}
        for run, job in jobs.items():
            if isinstance(result := job.result(), tuple):
                pool.shutdown(cancel_futures=True)
                refused, message = result
                print(f"labkit: {run}: {message}", file=sys.stderr)
                return 2 if refused else 1
            drawn[run] = result
            print(f"Drew {run}", file=sys.stderr)
    numbers = {names[run]: json.loads(drawn[run].get("numbers.json", "{}")) for run in runs}
    macros = render_macros(numbers)
    for run, files in drawn.items():
        kept = {name: content for name, content in files.items() if Path(name).stem != "numbers"}
        _replace_exports(out / names[run], kept)
    replace_file(out / "numbers.tex", macros)
    replace_file(out / "specimen.tex", render_specimen({names[r]: drawn[r] for r in runs}, numbers))
    print(out)
    return 0


def _replace_exports(folder: Path, files: Files) -> None:
    """What is stale goes last, so that a full disk leaves the paper every file that it had."""
    folder.mkdir(exist_ok=True)
    writer.write_exports(folder, files)
    for name in set(writer.exports(folder)) - set(files):
        (folder / name).unlink()
    writer.write_exports(folder, {})


def _names(runs: Sequence[Path]) -> dict[Path, str]:
    """The study's, after its parent folder's where two runs are of one study."""
    studies = [read_record(run)["study"] for run in runs]
    names = {}
    for run, study in zip(runs, studies, strict=True):
        parent = "".join(c if c.isascii() and c.isalnum() else "_" for c in run.parent.name)
        names[run] = study if studies.count(study) == 1 else f"{parent}_{study}"
    macros = [macro_name(name).lower() for name in names.values()]
    if alike := [str(run) for run, m in zip(runs, macros, strict=True) if macros.count(m) > 1]:
        raise ValueError(f"{' and '.join(alike)} would share their names; rename a parent folder")
    return names


def _pool(jobs: int) -> ProcessPoolExecutor:
    """A fresh process for each run, forked from one that has done the slow imports."""
    forks = "forkserver" in multiprocessing.get_all_start_methods()
    method = multiprocessing.get_context("forkserver" if forks else "spawn")
    method.set_forkserver_preload(["labkit.study.study", "labkit.cost", __name__])
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return ProcessPoolExecutor(min(jobs, cores or 1), method, max_tasks_per_child=1)


def _draw(notebook: Notebook, run: Path) -> Files | tuple[bool, str]:
    """The drawn files; or whether the run was refused, and why it could not be drawn."""
    context.figure_formats, context.quiet = ("pdf", "svg", "png"), True
    with tempfile.TemporaryDirectory() as scratch:
        try:
            run_cells(notebook.cells, {"recorded": str(run), "out": scratch})
        except Exception as error:
            refused = type(error).__name__ == "Refused"
            return refused, str(error) if refused else f"{type(error).__name__}: {error}"
        folder = Path(scratch, read_record(run)["study"])
        return {name: (folder / name).read_bytes() for name in writer.exports(folder)}
