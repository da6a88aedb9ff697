"""Ask for one point to be measured, and show its progress while the notebook stays usable."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ipywidgets as widgets

from ..report.point_summary import point_summary
from ..report.view import View, first_point
from ..results import Run, read_run
from ..results.reader import has_chosen_points
from ..results.rows import SOURCE
from .panel import ControlRow, error_html, lines_html

_LIKE_RUN = "as the run on screen"
_OTHER_PRESET = (
    "Preset {} may use another model than the run on screen, and the result will name it. "
    "An empty field takes its value from that preset's first point."
)
_POINTS_DONE = re.compile(r"\] (\d+)/(\d+) ")  # in a line such as `main [##..] 1/2    0 s`


class PointRequest(NamedTuple):
    run: Run  # the one on screen
    suite: str
    point: dict[str, str]  # as it was typed, without the empty fields
    preset: str | None  # None asks for the parameters of `run`


# It reports lines of progress, ends early when the event is set, and returns the new run's folder.
Measure = Callable[[PointRequest, Callable[[str], None], threading.Event], Path]


class PointForm(widgets.VBox):
    """A field for each column of a point. `measure` runs in a thread, and `done` gets its run."""

    def __init__(self, measure: Measure, done: Callable[[Path], None], preset: str | None) -> None:
        self._measure = measure
        self._done = done
        self._stopping = threading.Event()
        self._is_measuring = False
        self._view: View | None = None
        self._typed: dict[str, str] = {}  # by column; it outlasts any change of the view
        self._is_filling = False  # while the form writes to its own fields
        self.thread: threading.Thread | None = None

        self.fields: dict[str, widgets.Text] = {}
        self._field_row = ControlRow()
        self.preset = widgets.Dropdown(
            options=[_LIKE_RUN, "smoke", "quick", "full"],
            value=preset or _LIKE_RUN,
            description="Preset",
        )
        self.take_point = widgets.Button(
            description="Take the point on screen", layout={"width": "auto"}
        )
        self.about = widgets.HTML()
        self.start = widgets.Button(description="Measure here", button_style="primary")
        self.stop = widgets.Button(description="Stop", disabled=True)
        self.bar = widgets.FloatProgress(max=1, layout={"visibility": "hidden"})
        self.status = widgets.HTML()
        heading = widgets.HTML("<b>Measure a point on this machine</b>")
        actions = ControlRow(self.preset, self.start, self.stop, self.bar)
        super().__init__([heading, self.about, self._field_row, actions, self.status])
        self.preset.observe(lambda _: self.offer(self._view), "value")
        self.take_point.on_click(self._take_point)
        self.start.on_click(self._begin)
        self.stop.on_click(lambda _: self._stopping.set())

    def offer(self, view: View | None) -> None:
        """Show a field for each column of the view's points. What the user has typed stays.

        The others take the point on screen if the preset is that run's. With any other preset they
        are empty, since a point of an H100's grid can be far too large for this machine.
        """
        self._view = view
        on_screen = self._point_on_screen()
        is_like_run = self._is_like_run()
        self.fields = {name: self.fields.get(name) or self._new_field(name) for name in on_screen}
        self._is_filling = True
        for name, field in self.fields.items():
            field.value = self._typed.get(name, on_screen[name] if is_like_run else "")
        self._is_filling = False

        differs = view is not None and not is_like_run
        self._field_row.show(*self.fields.values(), *([self.take_point] if self.fields else []))
        self.about.value = lines_html(_OTHER_PRESET.format(self.preset.value)) if differs else ""
        self._set_measuring(self._is_measuring)

    def _point_on_screen(self) -> dict[str, str]:
        """The first, if there are several."""
        point = first_point(self._view.rows) if self._view else {}
        return {name: value for name, value in point.items() if name != SOURCE}

    def _is_like_run(self) -> bool:
        """Whether the chosen preset gives the parameters with which the run on screen was made."""
        if self._view is None or self.preset.value == _LIKE_RUN:
            return True
        record = self._view.run.record
        is_plain = has_chosen_points(record) or not record.get("given")
        return self.preset.value == record["preset"] and is_plain

    def _new_field(self, name: str) -> widgets.Text:
        def remember(change: Any) -> None:
            if not self._is_filling:
                self._typed[name] = change["new"]

        field = widgets.Text(description=name, placeholder="the preset's")
        field.observe(remember, "value")
        return field

    def _take_point(self, _button: Any) -> None:
        self._typed = {} if self._is_like_run() else self._point_on_screen()
        self.offer(self._view)

    def _set_measuring(self, is_measuring: bool) -> None:
        self._is_measuring = is_measuring
        self.start.disabled = is_measuring or self._view is None
        self.stop.disabled = not is_measuring
        self.bar.layout.visibility = "visible" if is_measuring else "hidden"

    def _begin(self, _button: Any) -> None:
        assert self._view is not None
        texts = {name: field.value.strip() for name, field in self.fields.items()}
        point = {name: text for name, text in texts.items() if text}
        preset = None if self.preset.value == _LIKE_RUN else self.preset.value
        request = PointRequest(self._view.run, self._view.suite, point, preset)
        self.bar.value = 0.05
        self.status.value = lines_html("Starting")
        self._set_measuring(True)
        self._stopping.clear()
        arguments = (request, self._view)
        self.thread = threading.Thread(target=self._work, args=arguments, daemon=True)
        self.thread.start()

    def _work(self, request: PointRequest, on_screen: View) -> None:
        began = time.monotonic()

        def tell(line: str) -> None:
            self.status.value = lines_html(f"{time.monotonic() - began:.0f} s: {line[:200]}")
            if counts := _POINTS_DONE.search(line):
                done, total = map(int, counts.groups())
                self.bar.value = (done + 0.5) / (total + 0.5)  # starting up counts as half a point

        try:
            folder = self._measure(request, tell, self._stopping)
            seconds = time.monotonic() - began
            summary = point_summary(read_run(folder), on_screen)
            self._done(folder)
            self.status.value = lines_html(*summary, f"Measured in {seconds:.0f} s: {folder}")
        except Exception as error:
            self.status.value = error_html(error)
        self._set_measuring(False)
