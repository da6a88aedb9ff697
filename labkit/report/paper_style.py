"""A paper's style: its font, widths and colours, and its names for series. It is read from YAML."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from matplotlib.colors import CSS4_COLORS, is_color_like, to_hex
from matplotlib.font_manager import fontManager

from ..errors import Refused, suggestion
from ..files.text import read_text
from ..files.yaml_text import Fields, load_yaml

COLUMN_IN = 3.3  # one column of a two-column paper, in inches
PAGE_IN = 6.9  # both columns
LEAST_FONT_SIZE = 6  # in points; journals send smaller text back

_SHIPPED = Path(__file__).parent / "styles"
_MOST_FONT_SIZE = 36
_WIDTHS_IN = (1, 20)  # a number beyond these is in another unit


@dataclass(frozen=True)
class PaperStyle:
    """How figures and tables look in one paper. Most fields are keys of a style's file.

    Attributes:
        name: A shipped style's name, or a file's name without its suffix.
        font: The family of the figures' text.
        font_size: The size of that text, in points.
        table_font_size: The size of a table's text, in points.
        column_in: The width of one column, in inches.
        page_in: The width of all the columns together.
        palette: Colours that replace labkit's, in order.
        colors: The colour of a series, by its code name or by the words shown for it.
        rename: What to call a series.
        drop: The series that figures leave out.
        given: The keys that the file sets.
    """

    name: str = "default"
    font: str = "DejaVu Sans"  # ships with matplotlib, so every machine draws alike
    font_size: float = 7
    table_font_size: float = 8
    column_in: float = COLUMN_IN
    page_in: float = PAGE_IN
    palette: tuple[str, ...] = ()
    colors: Mapping[str, str] = field(default_factory=dict)
    rename: Mapping[str, str] = field(default_factory=dict)
    drop: tuple[str, ...] = ()
    given: frozenset[str] = frozenset()

    def sets(self, key: str) -> bool:
        """Whether the style says anything about `key`. What it says beats a user's rcParams."""
        return key in self.given or getattr(self, key) != getattr(DEFAULT, key)


DEFAULT = PaperStyle()


def shipped_styles() -> list[str]:
    return [DEFAULT.name, *sorted(file.stem for file in _SHIPPED.glob("*.yaml"))]


def load_style(source: str | Path) -> PaperStyle:
    """Return the shipped style of this name, or else the style in this file."""
    return _load(source, Path(), ())


def _load(source: str | Path, folder: Path, heirs: tuple[Path, ...]) -> PaperStyle:
    """A path is relative to `folder`. `heirs` are the files that have this one as their base."""
    if isinstance(source, str) and source.lower() in shipped_styles():
        if source.lower() == DEFAULT.name:
            return DEFAULT
        source = _SHIPPED / f"{source.lower()}.yaml"
    file = folder / Path(source).expanduser()
    if not file.is_file():
        if file.suffix:
            raise Refused(f"the style file {file} does not exist")
        hint = suggestion(str(source), shipped_styles())
        raise Refused(f"{str(source)!r} is neither a file nor a shipped style; {hint}")
    if file.resolve() in heirs:
        raise Refused(f"{file} is its own base")

    fields = _read_fields(file)
    base = DEFAULT
    values = {}
    for key, value in fields.items():
        try:
            if key == "base":
                base = _load(_text(value), file.parent, (*heirs, file.resolve()))
            else:
                values[key] = _READERS[key](value)
        except ValueError as error:
            raise Refused(f"{file}, line {fields.lines[key]}: {key}: {error}") from None
    style = _extended(base, file.stem, values)
    if style.column_in > style.page_in:
        widths = f"column_in is {style.column_in:g} and page_in is {style.page_in:g}"
        raise Refused(f"{file}: {widths}, but a column cannot be wider than the page")
    return style


def _read_fields(file: Path) -> Fields:
    try:
        fields = load_yaml(read_text(file), file)
    except OSError as error:
        raise Refused(f"{file}: {error.strerror}") from None
    if not isinstance(fields, Fields):
        raise Refused(f"{file} sets nothing; write one `key: value` on each line")
    keys = ["base", *_READERS]
    for key, line in fields.lines.items():
        if key not in keys:
            raise Refused(f"{file}, line {line}: a style has no key {key}; {suggestion(key, keys)}")
    return fields


def _extended(base: PaperStyle, name: str, values: dict[str, Any]) -> PaperStyle:
    """What `values` say of series adds to what `base` says. Any other value replaces its own."""
    merged: dict[str, Any] = values | {
        "colors": {**base.colors, **values.get("colors", {})},
        "rename": {**base.rename, **values.get("rename", {})},
        "drop": (*base.drop, *values.get("drop", ())),
    }
    return dataclasses.replace(base, name=name, given=base.given.union(values), **merged)


def _text(value: Any) -> str:
    if value is None or value == "":
        raise ValueError("the value is empty")
    if not isinstance(value, str):
        raise ValueError(f"give one value, not {value!r}")
    return value


def _number(value: Any, least: float, most: float, unit: str) -> float:
    text = _text(value)
    try:
        number = float(text.removesuffix(unit))
    except ValueError:
        raise ValueError(f"{text!r} is not a number of {unit}") from None
    if not least <= number <= most:
        raise ValueError(f"{number:g} is not from {least} to {most} {unit}")
    return number


def _font_size(value: Any) -> float:
    return _number(value, LEAST_FONT_SIZE, _MOST_FONT_SIZE, "pt")


def _width(value: Any) -> float:
    return _number(value, *_WIDTHS_IN, "in")


def _font(value: Any) -> str:
    name = _text(value)
    generic = {"serif": "STIXGeneral", "sans-serif": DEFAULT.font, "monospace": "DejaVu Sans Mono"}
    installed = sorted(fontManager.get_font_names())
    known = {font.casefold(): font for font in installed} | generic
    if name.casefold() not in known:
        hint = suggestion(name, [*generic, *installed])
        raise ValueError(f"{name!r} is not installed (serif is like Times, and always is); {hint}")
    return known[name.casefold()]


def _color(value: Any) -> str:
    if value is None:
        raise ValueError('a colour is empty; write "#0072B2" in quotes, since # starts a comment')
    text = _text(value)
    if not is_color_like(text) or text.lower() == "none":
        raise ValueError(
            f'{text!r} is no colour, such as "#0072B2"; {suggestion(text, CSS4_COLORS)}'
        )
    return to_hex(text)


def _list_of(read: Callable[[Any], str]) -> Callable[[Any], tuple[str, ...]]:
    return lambda value: tuple(map(read, value if isinstance(value, list) else [value]))


def _by_series(read: Callable[[Any], str]) -> Callable[[Any], dict[str, str]]:
    def read_each(value: Any) -> dict[str, str]:
        if not isinstance(value, Fields):
            raise ValueError("write one `series: value` on each line below it, indented")
        found = {}
        for name, item in value.items():
            try:
                found[name] = read(item)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        return found

    return read_each


_READERS: dict[str, Callable[[Any], Any]] = {
    "font": _font,
    "font_size": _font_size,
    "table_font_size": _font_size,
    "column_in": _width,
    "page_in": _width,
    "palette": _list_of(_color),
    "colors": _by_series(_color),
    "rename": _by_series(_text),
    "drop": _list_of(_text),
}
