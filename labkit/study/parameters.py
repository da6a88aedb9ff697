"""Convert and check a notebook's parameters, however papermill or a person typed them."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from decimal import Decimal
from numbers import Real
from pathlib import Path
from typing import Any, get_args, get_origin

from ..errors import Refused, suggestion
from ..files.tables import NUMBER
from ..files.text import read_text
from ..files.yaml_text import Fields, is_flat, load_yaml
from ..paths import ELIDED, find_recorded

PRESETS = ("smoke", "quick", "full")
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class Param:
    """Declare one parameter of a study: its type, its defaults and the values that it may take.

    Args:
        kind: `int`, `float`, `bool`, `str` or `Path`, or a list of one, such as `list[int]`.
        default: The value where the user gives none.
        smoke, quick, full: Each replaces `default` in that preset.
        minimum: The least number allowed. Without it, a number must be above zero.
        choices: The only texts allowed. They match in any letter case.
    """

    def __init__(
        self,
        kind: Any,
        default: Any = None,
        *,
        smoke: Any = None,
        quick: Any = None,
        full: Any = None,
        minimum: float | None = None,
        choices: Sequence[str] = (),
    ) -> None:
        self._is_list = get_origin(kind) is list
        self._kind = get_args(kind)[0] if self._is_list else kind
        if self._kind not in (int, float, bool, str, Path):
            raise TypeError(f"a parameter is int, float, bool, str, Path or a list, not {kind}")
        self._default = default
        self._preset_defaults = {"smoke": smoke, "quick": quick, "full": full}
        self._minimum = minimum
        self._choices = {choice.lower(): choice for choice in choices}

    def resolve(self, name: str, given: Any, preset: str = "quick") -> Any:
        """Convert `given`, or the preset's value if it is None. `name` is for a refusal."""
        candidates = (given, self._preset_defaults[preset], self._default)
        value = next((candidate for candidate in candidates if candidate is not None), None)
        if value is None:
            return None
        try:
            return self._list(value) if self._is_list else self._scalar(value)
        except ValueError as error:
            raise Refused(f"{name}={value!r}: {error}") from None

    def _list(self, value: Any) -> list[Any]:
        if isinstance(value, str):
            items = _split_list(value)
        elif isinstance(value, Iterable) and not isinstance(value, Mapping):
            items = list(value)
        else:
            items = [value]
        if not items or "" in items:
            raise ValueError("give one or more values with a comma between them, as in 1,8,32")
        return list(dict.fromkeys(self._scalar(item) for item in items))

    def _scalar(self, value: Any) -> Any:
        word = str(value).strip().lower()
        if self._kind is bool:
            if word not in _TRUTH:
                raise ValueError("write true or false (or yes, no, 1, 0)")
            return _TRUTH[word]
        if self._kind in (int, float):
            return self._number(value)
        if self._choices:
            if word not in self._choices:
                advice = suggestion(word, self._choices.values())
                raise ValueError(f"{value!r} is unknown; {advice}")
            return self._choices[word]
        return self._text_or_path(value)

    def _number(self, value: Any) -> int | float:
        is_whole = self._kind is int
        text = str(value).strip() if isinstance(value, str | Real) else ""
        if not NUMBER.fullmatch(text) or not math.isfinite(float(text)):
            raise ValueError(f"{value!r} is not a {'whole' if is_whole else 'finite'} number")
        number = Decimal(text)  # which reads 1e3, and keeps every digit of a large integer
        if is_whole and (number != number.to_integral_value() or abs(number) >= 2**63):
            raise ValueError(f"{value!r} is not a whole number below 2**63")
        if self._minimum is None and self._kind(number) <= 0:
            raise ValueError("it must be at least 1" if is_whole else "it must be above 0")
        if self._minimum is not None and number < self._minimum:
            raise ValueError(f"it must be at least {self._minimum}")
        return self._kind(number)

    def _text_or_path(self, value: Any) -> str | Path:
        if not isinstance(value, str | Path):
            raise ValueError(
                f"it must be text, not {type(value).__name__}; with papermill, use -r in place of "
                "-p to keep the spelling"
            )
        text = str(value)
        if text.startswith(ELIDED):
            raise ValueError("a run keeps no folder's name, so give the whole path again")
        if self._kind is str:
            return text
        if not text.strip():
            raise ValueError("the path is empty")
        return self._located(Path(text).expanduser())

    def _located(self, path: Path) -> Path:
        return path.absolute()


class _RecordedRun(Param):
    """A path that is also looked for in the workbook, and among labkit's own recorded runs."""

    def _located(self, path: Path) -> Path:
        return find_recorded(path).absolute()


def _split_list(text: str) -> list[str]:
    """The items of `1,8`, `[1, 8]` or `('a', 'b')`."""
    text = text.strip()
    if text[:1] + text[-1:] in ("[]", "()"):
        text = text[1:-1]
    return [item.strip().strip("'\"") for item in text.split(",")]


def common_parameters(suites: Sequence[str]) -> dict[str, Param]:
    """The parameters that every notebook takes."""
    return {
        "preset": Param(str, "quick", choices=PRESETS),
        "device": Param(str, "auto"),
        "seed": Param(int, 0, minimum=0),
        "out": Param(Path),
        "overwrite": Param(bool, False),
        "suites": Param(list[str], list(suites), choices=suites),
        "max_seconds": Param(float),
        "recorded": _RecordedRun(Path),
    }


def resolve(declared: Mapping[str, Param], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return every parameter's final value: the given one, or else the preset's."""
    preset = declared["preset"].resolve("preset", given.get("preset"))
    return {name: param.resolve(name, given.get(name), preset) for name, param in declared.items()}


def check_names(given: Iterable[str], known: Collection[str]) -> None:
    """Refuse an unknown name. Its value is never shown, because it could be a secret."""
    for name in given:
        if name not in known:
            raise Refused(f"unknown parameter {name}; {suggestion(name, known)}")


def parse_parameters(text: str, source: str) -> dict[str, Any]:
    """Read parameters from YAML. Each value is text, a list of text, or None for an empty one."""
    fields = load_yaml(text, source)
    if fields is None:
        return {}
    if not isinstance(fields, Fields):
        found = "a list" if isinstance(fields, list) else "plain text"
        raise Refused(f"{source} holds {found}; write one `name: value` on each line")
    for name, value in fields.items():
        where = f"{source}, line {fields.lines[name]}"
        if not is_flat(value):
            raise Refused(f"{where}: a parameter is one value or a flat list, with no nesting")
        if isinstance(value, list) and None in value:
            raise Refused(f"{where}: an item of {name} is empty")
    return dict(fields)


def read_parameter_file(path: Path) -> dict[str, Any]:
    try:
        return parse_parameters(read_text(path), str(path))
    except OSError as error:
        raise Refused(f"{path}: {error.strerror}") from None
    except ValueError as error:
        raise Refused(str(error)) from None
