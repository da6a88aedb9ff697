"""One execution of a study's notebook: measure into a run folder, then draw from it."""

from __future__ import annotations

import contextlib
import copy
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pandas as pd
import torch
from IPython.core.getipython import get_ipython
from IPython.display import Image, Markdown, display
from matplotlib.figure import Figure

from ..bench.progress import in_live_notebook, say
from ..bench.racing import seed_device
from ..bench.sweep import POINT_LIMIT, Measure
from ..errors import Refused
from ..hardware.device import resolve_device
from ..paths import new_out, public_text
from ..report.contents import CONTENTS, render_contents
from ..report.figure_files import figure_files
from ..report.latex import Latex, latex_label
from ..report.numbers import render_macros, shown_numbers
from ..report.tables import markdown_paragraph, render_table
from ..report.theme import SCREEN_DPI
from ..results import Run, read_run, writer
from ..results.artifacts import is_artifact_name
from ..results.exports import Files
from ..results.points import distinct_points
from ..results.reader import STUDY_NAME, check_run, read_record
from ..results.rows import ARTIFACTS
from ..results.values import Point
from . import context, fingerprint
from .cells import check_injected
from .endings import RunFailed, closing_message, conclude
from .executor import Executor, Opening, Sweep
from .findings import render_findings
from .import_path import use_own_studies
from .notebook_code import sweep_statements
from .parameters import Param, common_parameters, resolve
from .run_folder import RunFolder
from .run_record import as_stored, new_record
from .watching import Watcher, watch

# These say where and how much to run, not what a result is, so they may change on resuming.
_CONTROLS = ("out", "overwrite", "suites", "max_seconds", "recorded")


class Study:
    """A notebook's parameters, its run folder, and the way to measure into it and draw from it.

    Create it in the cell after the parameters.

    Args:
        name: The name of the study, and of its run folder.
        namespace: The notebook's `globals()`, which hold the values that the user gave.
        suites: The names of its experiments. Each has one sweep.
        parameters: The study's own parameters, besides those that every study has.
        question: What the study asks, which is the notebook's title. A report opens with it.

    Attributes:
        parameters: The final value of each parameter, as an attribute.
        given: The names of the parameters that the user set.
        measuring: False when a `recorded` run is drawn. The parameters are then that run's, and
            sweeps do nothing.
        device: The torch device to measure on. It is set only while measuring.
        folder: The run folder.
    """

    def __init__(
        self,
        name: str,
        namespace: Mapping[str, Any],
        *,
        suites: Sequence[str],
        parameters: Mapping[str, Param],
        question: str = "",
    ) -> None:
        declared = {**common_parameters(suites), **parameters}
        check_injected(namespace.get("In", ()), declared)
        if not STUDY_NAME.fullmatch(name):
            raise Refused(f"{name!r} cannot name a study: use letters, digits, _, - and dots")
        self._typed = {key: copy.deepcopy(namespace.get(key)) for key in declared}
        values = resolve(declared, self._typed)

        self.name = name
        self.given = frozenset(key for key, value in self._typed.items() if value is not None)
        self.measuring = values["recorded"] is None
        self.folder: Path = (values["out"] or new_out()) / name
        with self.checking():
            if self.measuring:
                self.device = resolve_device(values["device"])
                values["device"] = str(self.device)
            else:
                values |= self._recorded_values(values)
        self.parameters = SimpleNamespace(**values)

        self._namespace = namespace
        self._suites = suites
        self._question = public_text(question)
        self._items: dict[str, tuple[str, str]] = {}  # by one of its files, a kind and a name
        self._executor = context.executor or Executor()
        self._run_folder = RunFolder(
            self.folder, self._open, measuring=self.measuring, overwrite=values["overwrite"]
        )
        self._tracked: dict[str, Path | bytes] = {}
        self._cell_failed = False
        self._paragraphs: list[str] | None = None  # of the findings
        self._warnings_in_findings = 0
        watch(Watcher(namespace, self._run_folder, self._executor.say_warning, self._note_failure))
        if get_ipython():
            use_own_studies(name)
        fingerprint.note_loaded()

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Inside, an error about input stops the notebook with its message alone."""
        try:
            yield
        except Refused:
            raise
        except (ValueError, OSError) as error:
            raise Refused(str(error)) from None

    def track(self, name: str, file: Path | bytes) -> None:
        """Before the first sweep: record the hash of an input that no parameter names by itself.

        The run then resumes only while that file, or that content, is unchanged.
        """
        self._tracked[name] = file

    def sweep(
        self, suite: str, points: Iterable[Point], measure: Measure, *, compared: Sequence[str] = ()
    ) -> None:
        """Save the rows that `measure(**point)` yields, for each point that has none yet.

        Args:
            suite: One of the study's suites. Nothing happens if the user has left it out.
            points: Mappings from column to value, such as those of `bench.grid`.
            measure: Takes a point's columns as keywords, and yields its `Row`s.
            compared: On several devices, points that differ only in these columns stay on one.
        """
        if suite not in self._suites:
            raise ValueError(f"suite {suite!r} is not one of the study's: {list(self._suites)}")
        if not self.measuring:
            return
        if suite not in self.parameters.suites:
            self._run_folder.expect_code(suite, self._suite_hash(measure))
            return
        points = _checked_points(suite, points, compared)
        sweep = Sweep(suite, points, list(compared), self._suite_hash(measure))

        def seeded(**point: Any) -> Any:  # a resumed point draws what it would have drawn
            seed_device(self.device, self.parameters.seed)
            return measure(**point)

        on_gpu = self.device.type == "cuda"
        with self._held(), torch.cuda.device(self.device) if on_gpu else contextlib.nullcontext():
            self._executor.sweep(self._run_folder, sweep, seeded)

    def read(self) -> Run:
        """Return the run as it is on disk: the only source for figures, tables and findings."""
        with self._held():
            return read_run(self.folder)

    def artifact(self, name: str) -> Path:
        """Return where a point keeps a file or folder that is not a number, such as a trace."""
        within = Path(ARTIFACTS, name).as_posix()
        if not is_artifact_name(within):
            raise ValueError(f"the artifact {name!r} would lie outside the run's folder")
        with self._held():
            if self.measuring:
                self._run_folder.add_artifact(within)
        path = self.folder / within
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def save_figure(self, name: str, figure: Figure, caption: str = "") -> None:
        """Write `<name>.pdf` and `<name>.png`, and show the figure above its caption.

        The caption goes to `<name>.caption.txt`, and with a label to `<name>.caption.tex`.
        """
        caption = _public_caption(caption)
        label = latex_label("figure", self.name, name)
        files = figure_files(name, figure, caption, label, context.figure_formats)
        self._items[f"{name}.png"] = ("figure", name)
        self._export(files)
        width = round(SCREEN_DPI * figure.get_figwidth())
        display(Image(files[f"{name}.png"], width=width))
        if caption:
            display(Markdown(markdown_paragraph(caption)))

    def save_table(self, name: str, table: pd.DataFrame, caption: str = "") -> None:
        """Write `<name>.csv`, `.tex` and `.md`, and show the table.

        With a caption, the LaTeX is a float with a label. Without one, it is a bare `tabular`.
        """
        label = latex_label("table", self.name, name)
        files = render_table(table, _public_caption(caption), label)
        self._items[f"{name}.md"] = ("table", name)
        self._export({f"{name}.{suffix}": text for suffix, text in files.items()})
        display(Markdown(files["md"]))

    def save_numbers(self, numbers: Mapping[str, Any]) -> None:
        """Write the headline numbers to `numbers.json`, and as macros to `numbers.tex`.

        Text is kept as it is, a number gets three figures, and `None` or NaN is left out.
        """
        shown = shown_numbers(numbers)
        macros = render_macros({self.name: shown})
        self._export({"numbers.json": json.dumps(shown, indent=1) + "\n", "numbers.tex": macros})

    def explore(self, metric: str | None = None, suite: str | None = None, **where: Any) -> None:
        """In JupyterLab, show an explorer of the study's runs that opens on this selection.

        A headless run shows nothing, and none of its results comes from here.
        """
        if in_live_notebook():
            from .exploring import explorer

            first = None if self.measuring else self.parameters.recorded
            display(explorer(self.name, first, self.folder, metric, suite, where))

    def save_findings(self, paragraphs: Iterable[str]) -> None:
        """Write plain-text paragraphs to `findings.md`, and show them.

        The first is the answer to the study's question. The run's warnings follow the last, with
        what it lacks and what it was measured on.
        """
        self._paragraphs = [public_text(paragraph) for paragraph in paragraphs]
        text = render_findings(self.read(), self._paragraphs)
        self._export({"findings.md": text})
        self._warnings_in_findings = len(self._run_folder.warnings)
        display(Markdown(text))

    def finish(self) -> None:
        """The last cell. Record the run's state, and fail if a point was wrong or failed.

        It also removes what an earlier form of the notebook drew, and this one does not.
        """
        has_later_warnings = len(self._run_folder.warnings) > self._warnings_in_findings
        if self._paragraphs is not None and has_later_warnings:
            self._export({"findings.md": render_findings(self.read(), self._paragraphs)})
        self._export({})  # a cell that was run again may have withdrawn some of the contents
        with self._held():
            self._run_folder.remove_withdrawn()
            if not context.quiet:
                say(closing_message(self.folder, self.measuring, self.parameters.overwrite))
            if self.measuring:
                self._run_folder.list_artifacts()
                if faults := conclude(self.folder, self._cell_failed):
                    raise RunFailed(faults)

    @contextlib.contextmanager
    def _held(self) -> Iterator[None]:
        """Hold the run folder, if the parameters are still those that the run records."""
        for key, typed in self._typed.items():
            if repr(self._namespace.get(key)) != repr(typed):
                raise Refused(f"{key} changed after the study began; rerun from the Study cell")
        with self.checking(), self._run_folder.held():
            yield

    def _open(self) -> None:
        values = self.parameters
        if self.measuring:
            opening = Opening(self._record(), values.overwrite, values.suites, values.max_seconds)
            self._executor.open(self.folder, opening, self.device)
        else:
            check_run(values.recorded)  # refuse a damaged run before touching anything
            writer.copy_run(values.recorded, self.folder, values.overwrite)

    def _record(self) -> dict[str, Any]:
        """What run.json says of a new run."""
        values = _without_controls(vars(self.parameters))
        given = self.given - {*_CONTROLS, "preset", "device"}
        return new_record(self.name, values, given, self._tracked, self.device)

    def _recorded_values(self, values: dict[str, Any]) -> dict[str, Any]:
        """The parameters of the recorded run. Any that the user gave must agree with them."""
        record = read_record(values["recorded"])
        if record["study"] != self.name:
            raise Refused(f"{values['recorded']} is a run of {record['study']}, not of {self.name}")
        stored = record["parameters"]
        for key in sorted(self.given - set(_CONTROLS)):
            if as_stored(values[key]) not in (stored.get(key), as_stored(stored.get(key))):
                raise Refused(f"{key} was {stored.get(key)} in the recorded run; leave it unset")
        return {key: stored[key] for key in _without_controls(values) if key in stored}

    def _suite_hash(self, measure: Measure) -> str:
        # run.json has the parameters' values, so the slice stops at them and at the study.
        own_names = [name for name, value in self._namespace.items() if value is self]
        statements = sweep_statements(self._namespace, ignored={*self._typed, *own_names})
        return fingerprint.suite_hash(measure, statements)

    def _note_failure(self, error: BaseException) -> None:
        """Record that a cell failed. Refused input leaves an earlier attempt's state as it was."""
        self._cell_failed = True  # under a magic such as %%capture, the later cells still run
        if self.measuring and self._run_folder.run_id is not None:
            with contextlib.suppress(Refused), self._held():
                was_running = read_record(self.folder).get("state") == "running"
                if was_running or not isinstance(error, Refused):
                    self._run_folder.mark_stopped_by(error)

    def _export(self, files: Files) -> None:
        """Write the files, and the contents as they then are."""
        if not self._executor.keeps_drawing:
            return
        items = [
            item
            for file, item in self._items.items()
            if file in files or self._run_folder.has_drawn(file)
        ]
        if self._question or items:
            files = {**files, CONTENTS: render_contents(self._question, items)}
        if files:
            with self._held():
                self._run_folder.draw(files)


def _public_caption(caption: str) -> str:
    return caption if isinstance(caption, Latex) else public_text(caption)


def _checked_points(suite: str, points: Iterable[Point], compared: Sequence[str]) -> list[Point]:
    points = list(itertools.islice(points, POINT_LIMIT + 1))
    if len(points) > POINT_LIMIT:
        raise Refused(f"suite {suite} has more than the limit of {POINT_LIMIT} points")
    points = distinct_points(points)
    if not points:
        raise Refused(f"suite {suite} has no points")
    if unknown := set(compared).difference(*points):
        raise ValueError(f"compared names {sorted(unknown)}, which the points do not have")
    return points


def _without_controls(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in _CONTROLS}
