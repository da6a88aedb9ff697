"""Write what is drawn from a race into its run folder, and show it to the user."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from ..bench.progress import say
from ..errors import Refused, warn
from ..paths import new_out
from ..report.contents import CONTENTS, render_contents
from ..report.figure_files import figure_files
from ..report.latex import latex_label
from ..report.numbers import render_macros, shown_numbers
from ..report.race_figures import race_figures, race_table
from ..report.race_findings import race_findings, race_numbers, race_question, race_summary
from ..report.tables import markdown_paragraph, render_table, significant
from ..results import Run, read_run, writer
from ..results.exports import exports, remove_exports, write_exports
from ..results.reader import check_run
from . import context
from .endings import reasons
from .findings import render_findings
from .run_folder import say_kept

_TABLE = "summary"
_MOST_ROWS_SHOWN = 40


def draw_race(folder: Path, overwrite: bool = False, *, strict: bool = False) -> None:
    """Write the figures, the table, the findings and the numbers. The caller holds the lock.

    A figure that cannot be drawn gives a warning, or an error if `strict`.
    """
    run = read_run(folder)
    study = run.record["study"]
    files: dict[str, bytes | str] = {}
    items = []
    for name, figure, caption in race_figures(run):
        label = latex_label("figure", study, name)
        try:
            files |= figure_files(name, figure, caption, label, context.figure_formats)
            items.append(("figure", name))
        except ValueError as error:
            if strict:
                raise
            warn(f"the figure {name} is left out: {error}")
    table, caption = race_table(run)
    if not table.empty:
        texts = render_table(table, caption, latex_label("table", study, _TABLE))
        files |= {f"{_TABLE}.{suffix}": text for suffix, text in texts.items()}
        items.append(("table", _TABLE))
    numbers = shown_numbers(race_numbers(run))
    files["numbers.json"] = json.dumps(numbers, indent=1) + "\n"
    files["numbers.tex"] = render_macros({study: numbers})
    files["findings.md"] = render_findings(run, race_findings(run))
    files[CONTENTS] = render_contents(race_question(run), items)
    say_kept(write_exports(folder, files, overwrite=overwrite))
    say_kept(remove_exports(folder, files, overwrite=overwrite))


def redraw_race(recorded: str, out: str | None, overwrite: bool | None) -> None:
    """Copy a race to `<out>/<study>/` and draw it there, as a study does with a recorded run."""
    try:
        folder = Path(out or new_out(), check_run(Path(recorded))["study"])
        with writer.locked(folder):
            writer.copy_run(Path(recorded), folder, bool(overwrite))
            draw_race(folder, bool(overwrite), strict=True)
    except (ValueError, OSError) as error:
        raise Refused(str(error)) from None
    if not context.quiet:
        _show_figures(folder)
        say(f"Wrote {folder}")


def show_race(run: Run) -> None:
    """Print the table, the answer and whatever was not timed. A notebook also gets the figures."""
    _show_figures(run.folder)
    table, _ = race_table(run)
    if 0 < len(table) <= _MOST_ROWS_SHOWN:
        cells = table.map(lambda cell: cell if isinstance(cell, str) else significant(cell))
        print(cells.to_string(index=False))
    for line in (*race_summary(run), *reasons(run.results[run.results["status"] != "ok"])):
        print(line)
    print(f"Wrote {run.folder}")


def _show_figures(folder: Path) -> None:
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    if not hasattr(shell, "kernel"):  # a script or a terminal shows no pictures
        return
    from IPython.display import Image, Markdown, display

    for picture in (folder / name for name in exports(folder) if name.endswith(".png")):
        display(Image(picture.read_bytes(), retina=True))
        caption = picture.with_suffix(".caption.txt").read_text("utf-8")
        display(Markdown(markdown_paragraph(caption)))
