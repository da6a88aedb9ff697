"""Headline numbers as LaTeX macros, so that a paper's text follows its data."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import pandas as pd

from .latex import latex_text
from .tables import significant

_DIGITS = ("Zero", "One", "Two", "Three", "Four", "Five", "Six", "Seven", "Eight", "Nine")
_SCIENTIFIC = re.compile(r"(?<![\w.=])(\d(?:\.\d+)?)e([+-]\d\d+)\b")  # as `significant` writes it


def shown_numbers(numbers: Mapping[str, Any]) -> dict[str, str]:
    """Text as it is, and numbers to three figures. What the run lacks is left out."""
    present = {name: value for name, value in numbers.items() if not pd.isna(value)}
    return {k: v if isinstance(v, str) else significant(v) for k, v in present.items()}


def macro_name(*words: str) -> str:
    """Letters alone, as TeX needs: `split_kv` and `p99` give `SplitKvPNineNine`."""
    parts = re.findall(r"[A-Za-z]+|[0-9]", " ".join(words))
    return "".join(_DIGITS[int(p)] if p.isdigit() else p[0].upper() + p[1:] for p in parts)


def render_macros(groups: Mapping[str, Mapping[str, str]]) -> str:
    """A macro for each number, named after its group and itself."""
    owners: dict[str, str] = {}
    lines = []
    for group, numbers in groups.items():
        for name, text in numbers.items():
            macro = macro_name(group, name)
            whose = f"{name} of {group}"
            if not macro or owners.setdefault(macro, whose) != whose:
                raise ValueError(f"{whose} has no macro name of its own; rename it")
            body = re.sub(r"^-(?=\d)", r"\\ensuremath{-}", latex_text(text))
            body = _SCIENTIFIC.sub(_power_of_ten, body)
            lines.append(rf"\newcommand{{\{macro}}}{{{body}}}")
    return "".join(f"{line}\n" for line in lines)


def _power_of_ten(number: re.Match[str]) -> str:
    return rf"\ensuremath{{{number[1]}\times10^{{{int(number[2])}}}}}"
