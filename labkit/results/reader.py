"""Read a run folder. Nothing in it is executed or changed."""

from __future__ import annotations

import codecs
import csv
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .rows import (
    ARTIFACTS,
    CHOSEN,
    COLUMNS,
    FORMAT,
    LABELS,
    RECORD,
    RESULTS,
    SAMPLES,
    STATUSES,
    point_cell,
)

if TYPE_CHECKING:
    import pandas as pd

SIZE_LIMIT_BYTES = 2**30
_NUMBERS = ("value", "low", "high", "n")
_FIELDS = {"study": str, "preset": str, "parameters": dict, "device": str, "finished": bool}
_FIELDS |= {"rows": int, "samples_bytes": int, "suites": dict, "text_columns": list}


@dataclass(frozen=True)
class Run:
    folder: Path
    record: dict[str, Any]  # run.json
    results: pd.DataFrame  # results.csv

    def samples(self) -> list[dict[str, Any]]:
        """The raw samples: for each row that has some, its identifying columns and `samples`."""
        return read_samples(self.folder, self.record)


def read_run(folder: str | os.PathLike[str]) -> Run:
    """Read one study's folder, such as `figures/h100/hrm_tiering`."""
    import pandas as pd  # slow to import, and the command line only needs run.json

    folder = Path(folder).expanduser()
    record = read_record(folder)
    header, rows = read_rows(folder, record)
    table = pd.DataFrame(rows, columns=header, dtype=str)
    for name in header[1 : -len(COLUMNS)]:
        if name not in record["text_columns"]:
            table[name] = pd.array([json.loads(x.lower() or "null") for x in table[name]])
    for name in _NUMBERS:
        table[name] = pd.Series([float(cell or "nan") for cell in table[name]], dtype=float)
    return Run(folder, record, table.astype({"n": "Int64"}))


def read_record(folder: Path) -> dict[str, Any]:
    path = folder / RECORD
    if not path.is_file():
        inside = sorted(str(found.parent) for found in folder.glob(f"*/{RECORD}"))
        cause = f"has no {RECORD}" if folder.exists() else "does not exist"
        hint = f"; did you mean {' or '.join(inside)}?" if inside else ""
        raise ValueError(f"{folder} is not a study's run folder: it {cause}{hint}")
    try:
        record = json.loads(_text(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    version = record.get("format") if isinstance(record, dict) else None
    if version != FORMAT:
        newer = isinstance(version, int) and version > FORMAT
        advice = "upgrade labkit" if newer else "it is damaged"
        raise ValueError(f"{path} has format {version!r}, and this labkit reads {FORMAT}: {advice}")
    for name, kind in _FIELDS.items():
        if not isinstance(record.get(name), kind):
            raise ValueError(f"{path} is damaged: {name} is missing or is not a {kind.__name__}")
    if not re.fullmatch(r"\w[\w.-]*", record["study"]):
        raise ValueError(f"{path} is damaged: {record['study']!r} is not a study's name")
    return record


def read_rows(folder: Path, record: dict[str, Any]) -> tuple[list[str], list[dict[str, str]]]:
    """The header, and the rows of the points that run.json counts as saved."""
    path = folder / RESULTS
    text = _text(path)
    start = re.search(r'^ *"?suite"? *([,;\t])( ?)', text, re.MULTILINE | re.IGNORECASE)
    if start is None:
        raise ValueError(f"{path} is damaged: no header row starts with `suite`")
    body = io.StringIO(text[start.start() :], newline="")
    reader = csv.reader(body, delimiter=start[1], skipinitialspace=bool(start[2]))
    skipped = text.count("\n", 0, start.start())

    def split() -> Iterator[list[str]]:
        try:
            yield from reader
        except csv.Error as error:
            raise ValueError(f"{path} is damaged, perhaps by a stray quote: {error}") from None

    lines = split()
    header = [name.strip().lower() for name in next(lines)]
    while not header[-1]:
        header.pop()
    if tuple(header[-len(COLUMNS) :]) != COLUMNS:
        raise ValueError(f"{path} is damaged: its last columns must be {', '.join(COLUMNS)}")
    swept = [name for name in header[1 : -len(COLUMNS)] if name not in record["text_columns"]]
    rows: list[dict[str, str]] = []
    # What follows an unfinished run's rows is a point that was being written when it was killed.
    while record["finished"] or len(rows) < record["rows"]:
        if (cells := next(lines, None)) is None:
            break
        if any(cell.strip() for cell in cells):
            try:
                rows.append(_parse_row(header, cells, swept, decimal_comma=start[1] != ","))
            except ValueError as error:
                raise ValueError(f"{path}, line {skipped + reader.line_num}: {error}") from None
    if len(rows) != record["rows"]:
        raise ValueError(f"{path} is damaged: it has {len(rows)} rows, not {record['rows']}")
    return header, rows


def read_samples(folder: Path, record: dict[str, Any]) -> list[dict[str, Any]]:
    lines = _sample_lines(folder, record)
    try:
        # A point that was measured again appends its samples again, and the last ones stand.
        latest = {json.dumps({**x, "samples": None}): x for x in map(json.loads, lines)}
    except (ValueError, TypeError) as error:
        raise ValueError(f"{folder / SAMPLES} cannot be read: {error}") from None
    return list(latest.values())


def has_chosen_points(record: dict[str, Any]) -> bool:
    return CHOSEN.items() <= record.get("files", {}).items()


def check_run(folder: Path) -> dict[str, Any]:
    """Refuse a run of which any part is damaged, before it is resumed or drawn. Gives run.json."""
    read_rows(folder, record := read_record(folder))
    if record["samples_bytes"]:
        _sample_lines(folder, record)
    return record


def artifact_names(folder: Path) -> list[str]:
    """By their paths within the run's folder. Links are left out, and not followed."""
    found = (Path(top, name) for top, _, names in os.walk(folder / ARTIFACTS) for name in names)
    files = (path for path in found if path.is_file() and not path.is_symlink())
    return sorted(path.relative_to(folder).as_posix() for path in files)


def _sample_lines(folder: Path, record: dict[str, Any]) -> list[bytes]:
    path, size = folder / SAMPLES, record["samples_bytes"]
    try:
        if len(packed := path.read_bytes()[:size]) < size:
            raise ValueError(f"it has {len(packed)} bytes, not {size}")
        with gzip.open(io.BytesIO(packed)) as file:
            content = file.read(SIZE_LIMIT_BYTES + 1)
        if len(content) > SIZE_LIMIT_BYTES:
            raise ValueError("it unpacks to more than the 1 GiB limit")
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise ValueError(f"{path} cannot be read: {error}") from None
    return content.splitlines()


def _parse_row(
    header: list[str], cells: list[str], swept: list[str], decimal_comma: bool
) -> dict[str, str]:
    """`swept` names the sweep's columns of numbers and flags, which get their written spelling."""
    if len(cells) < len(header) or any(cells[len(header) :]):
        raise ValueError(f"{len(cells)} cells under {len(header)} columns")
    row = dict(zip(header, cells, strict=False))
    for name in (*swept, *_NUMBERS):
        cell = row[name].strip()
        if name in swept and cell.title() in ("True", "False"):
            row[name] = cell.title()
            continue
        row[name] = cell.replace(",", ".") if decimal_comma else cell
        if cell and not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", row[name]):
            raise ValueError(f"{name} is {cell!r}, not a plain number")
        if cell and name in swept:
            whole = re.fullmatch(r"[-+]?\d+", row[name])
            row[name] = point_cell(int(row[name]) if whole else float(row[name]))
    row["label"], row["status"] = row["label"].strip().upper(), row["status"].strip().lower()
    for name, allowed in (("label", LABELS), ("status", STATUSES)):
        if row[name] not in allowed:
            raise ValueError(f"{name} is {row[name]!r}, not one of {', '.join(allowed)}")
    if (row["status"] == "ok") != bool(row["value"]):
        raise ValueError(f"status {row['status']} does not go with value {row['value']!r}")
    return row


def _text(path: Path) -> str:
    if not path.is_file():
        raise ValueError(f"{path} is missing")
    if path.stat().st_size > SIZE_LIMIT_BYTES:
        raise ValueError(f"{path} is larger than the 1 GiB limit")
    content = path.read_bytes()
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None
