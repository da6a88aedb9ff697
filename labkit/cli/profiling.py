"""`labkit profile`, which is the study of that name on one model or trace."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from ..errors import Refused
from ..paths import new_out
from ..study.catalog import find_notebook
from ..study.endings import Ended
from .options import complain, overwrite_option, user_path
from .workbook import mention_edited_copy


@click.command()
@click.argument("subject", metavar="MODEL_OR_TRACE")
@click.option(
    "--phase",
    type=click.Choice(["prefill", "decode", "train"], case_sensitive=False),
    help="Profile this. The default is prefill, which is one forward pass of any model.",
)
@click.option("--batch-size", type=int, help="Run this many rows. The default is 1.")
@click.option("--length", type=int, help="Give each row this many tokens. The default is 128.")
@click.option("--graph", is_flag=True, help="Capture the work in a CUDA graph.")
@click.option("--dtype", help="Run in bfloat16, float16 or float32.")
@click.option("--device", help="Run on cpu, cuda or cuda:N.")
@click.option("--hardware", metavar="NAME", help="Take the floors from this device's ceilings.")
@click.option("--out", type=user_path, metavar="DIR", help="Write the run to DIR/profile.")
@overwrite_option("Replace another run in DIR.")
def profile(subject: str, out: Path | None, **options: Any) -> int:
    """Show where a model's time goes, and what to fix first.

    MODEL_OR_TRACE is a hub name, a model's folder, a config.json, or a trace from torch.profiler.
    A config gives random weights. The result is also a run folder, which `labkit compare` takes.
    """
    from ..results import read_run
    from ..study.launch import execute

    given = {name: x for name, x in options.items() if x is not None and x is not False}
    given |= {"suites": "workloads", "trace" if _is_trace(subject) else "model": subject}
    notebook = find_notebook("profile")
    mention_edited_copy(notebook, drawing=False)
    out = out.absolute() if out else new_out()
    try:
        execute(notebook, given, out)
    except Ended as ended:
        complain(ended)
        return ended.status

    run = read_run(out / notebook.study)
    if reasons := run.results["note"][run.results["status"] != "ok"].tolist():
        raise Refused(f"{subject} cannot be profiled: {reasons[0]}")
    for workload in run.rows("busy")["workload"]:
        print((run.folder / "artifacts" / f"{workload}.txt").read_text("utf-8"))
    return 0


def _is_trace(subject: str) -> bool:
    """Any file but a model's config is taken for a trace, and so is a missing one of that name."""
    from ..hf import find_files, read_settings

    path = Path(subject).expanduser()
    if not path.is_file():
        return path.name.lower().endswith((".json", ".gz"))
    try:
        return "model_type" not in read_settings(find_files(path))
    except ValueError:
        return True
