"""Read a user's table of devices or models, from CSV or YAML, as people really save one."""

from __future__ import annotations

import codecs
import csv
import difflib
import io
import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import yaml

_SIZE_LIMIT_BYTES = 2**20
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?")
_NULL = "tag:yaml.org,2002:null"


class Entry(NamedTuple):
    where: str  # the file and line, for messages
    cells: dict[str, str]  # without the empty ones

    def number(self, name: str) -> float | None:
        """A decimal comma is read as one, unless it could as well group thousands."""
        if (text := self.cells.get(name)) is None:
            return None
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
            whole, part = (text.replace(",", mark) for mark in ("", "."))
            raise ValueError(f"{self.where}: {name} is {text}, which could be {whole} or {part}")
        if not _NUMBER.fullmatch(plain := text.replace(",", ".")):
            raise ValueError(f"{self.where}: {name} is {text!r}, which is not a finite number")
        return float(plain)


def read_text(path: Path) -> str:
    with path.open("rb") as file:
        content = file.read(_SIZE_LIMIT_BYTES + 1)
    if len(content) > _SIZE_LIMIT_BYTES:
        raise ValueError(f"{path} is larger than the 1 MiB limit")
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = content.decode("cp1252", "replace")
    if "\0" in text:
        raise ValueError(f"{path} is not text; save it as UTF-8")
    return text


def read_entries(file: str | os.PathLike[str], key: str, columns: Collection[str]) -> list[Entry]:
    """Each has a `key` of its own, and only `columns`. Names match in any case."""
    path = Path(file).expanduser()
    parse = _yaml if path.suffix.lower() in (".yaml", ".yml") else _csv
    entries: dict[str, Entry] = {}
    for line, pairs in parse(read_text(path), path, key):
        where, cells = f"{path}, line {line}", {}
        for name, value in ((_plain(name), value.strip()) for name, value in pairs):
            if name in cells:
                raise ValueError(f"{where}: {name} is given twice")
            if value and name not in columns:
                raise ValueError(f"{where}: unknown field {name!r}; {nearest(name, columns)}")
            if value:
                cells[name] = value
        if key not in cells:
            raise ValueError(f"{where}: {key} is missing")
        if cells[key].casefold() in entries:
            raise ValueError(f"{where}: {cells[key]} is there twice")
        entries[cells[key].casefold()] = Entry(where, cells)
    if not entries:
        raise ValueError(f"{path} has no entries")
    return list(entries.values())


def nearest(word: str, known: Iterable[str]) -> str:
    names = {name.casefold(): name for name in known}
    holding = [name for name in names if word.casefold() in name]
    close = difflib.get_close_matches(word.casefold(), names, n=3, cutoff=0)
    found = list(dict.fromkeys(holding + close))[: min(8, max(3, len(holding)))]
    return f"the nearest are {', '.join(names[name] for name in found)}"


Rows = Iterator[tuple[int, list[tuple[str, str]]]]


def _plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _csv(text: str, path: Path, key: str) -> Rows:
    for separator in ",;\t":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator)
        try:
            rows = [(reader.line_num, row) for row in reader if any(map(str.strip, row))]
        except csv.Error as error:
            raise ValueError(f"{path}, line {reader.line_num}: {error}") from None
        for at, (_, header) in enumerate(rows):  # title rows may come first
            if len(header) > 1 and key in map(_plain, header):
                for line, row in rows[at + 1 :]:
                    if any(map(str.strip, row[len(header) :])):
                        sizes = f"{len(row)} cells under {len(header)} headings"
                        raise ValueError(f"{path}, line {line}, has {sizes}")
                    yield line, list(zip(header, row, strict=False))
                return
    raise ValueError(f"{path} has no header row with a column {key!r}")


def _yaml(text: str, path: Path, key: str) -> Rows:
    """A list of mappings, or a mapping from each key to its fields. Values stay text."""
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if isinstance(root, yaml.MappingNode) and any(
        _plain(str(k.value)) == key for k, _ in root.value
    ):
        items = [(None, root)]
    elif isinstance(root, yaml.MappingNode):
        items = root.value
    else:
        items = [(None, item) for item in root.value] if isinstance(root, yaml.SequenceNode) else []
    for name, item in items:
        line = (name or item).start_mark.line + 1
        if not isinstance(item, yaml.MappingNode):
            raise ValueError(f"{path}, line {line}: an entry is a set of `field: value` lines")
        pairs = [(_scalar(k, path), _scalar(v, path)) for k, v in item.value]
        yield line, pairs if name is None else [(key, _scalar(name, path)), *pairs]


def _scalar(node: yaml.Node, path: Path) -> str:
    parts = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(part, yaml.ScalarNode) for part in parts):
        raise ValueError(f"{path}, line {node.start_mark.line + 1}: a field cannot be nested")
    return "|".join(part.value for part in parts if part.tag != _NULL)
