"""Runs as one HTML page that needs no other file, no network and no script."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from ..files.sealed import SEAL, check_replaceable, write_sealed
from ..results import Run, read_run
from .page_parts.drawn import read_drawn
from .page_parts.markup import as_html, counted
from .page_parts.run_names import run_names, started
from .page_parts.section import Section
from .page_parts.stylesheet import STYLESHEET
from .prose import listed

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_GENERATOR = f'<meta name="generator" content="labkit"><meta name="checksum" content="{SEAL}">'


def write_page(folders: Sequence[Path], file: Path, overwrite: bool = False) -> Path:
    """Write a page of what each run has already drawn, and return its path."""
    if file.is_dir():
        file /= "report.html"
    check_replaceable(file, "a report", overwrite)
    runs = [read_run(folder) for folder in folders]
    title = as_html(_title(runs))
    sections = _sections(runs)
    parts = [
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8">{_GENERATOR}',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title><style>{STYLESHEET}</style></head><body>",
        f"<header><h1>{title}</h1>",
        *(f"<p>{as_html(paragraph)}</p>" for paragraph in _introduction(runs)),
        '</header><nav id="contents" aria-label="Contents"><h2>Contents</h2><ol>',
        *(section.entry(with_answer=len(runs) > 1) for section in sections),
        "</ol></nav><main>",
        *(section.html() for section in sections),
        "</main></body></html>\n",
    ]
    write_sealed(file, "\n".join(parts))
    return file


def _sections(runs: Sequence[Run]) -> list[Section]:
    """One for each run, in the order given, but with the runs of a study together."""
    studies = [run.record["study"] for run in runs]
    runs = sorted(runs, key=lambda run: studies.index(run.record["study"]))
    sections = []
    for number, (run, name) in enumerate(zip(runs, run_names(runs), strict=True), start=1):
        has_siblings = studies.count(run.record["study"]) > 1
        sections.append(Section(number, run, read_drawn(run), name, has_siblings))
    return sections


def _title(runs: Sequence[Run]) -> str:
    studies, devices = _distinct(runs, "study"), _distinct(runs, "device")
    what = studies[0] if len(studies) == 1 else f"{len(studies)} studies"
    where = devices[0] if len(devices) == 1 else f"{len(devices)} devices"
    return f"{what} on {where}"


def _introduction(runs: Sequence[Run]) -> Iterator[str]:
    studies = counted(len(_distinct(runs, "study")), "study", "studies")
    devices = listed(_distinct(runs, "device"))
    dates = sorted({time.date() for time in map(started, runs) if time})
    days = [f"{date.day} {date:%B %Y}" for date in dates]
    when = ""
    if days:
        when = f", on {days[0]}" if len(days) == 1 else f", between {days[0]} and {days[-1]}"
    yield (
        f"This report covers {counted(len(runs), 'run')} of {studies}, measured on {devices}{when}."
        " It was made with labkit, a workbook on where a transformer's time goes on real hardware."
    )
    yield (
        "A study asks one question. Its section gives the answer first, then the figures and tables"
        " behind it, and last the settings and versions that you need to repeat it. The results"
        " hold for the device and the shapes that are named with them."
    )


def _distinct(runs: Sequence[Run], field: str) -> list[str]:
    return list(dict.fromkeys(run.record[field] for run in runs))
