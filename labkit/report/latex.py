"""Text that pdflatex prints as it was typed, with no package."""
# ruff: noqa: RUF001

from __future__ import annotations

import re
import unicodedata
from collections.abc import Mapping

from ..errors import warn

_TEXT = {c: "\\" + c for c in "_%&#${}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\texttt{\char18}",
    '"': r"\texttt{\char34}",
    "[": "{[}",  # after a line end, TeX would read [ and * as arguments
    "]": "{]}",
    "*": "{*}",
    "–": "--",
}
_SYMBOLS = {
    "times": "×", "mu": "µ", "rightarrow": "→", "leftarrow": "←", "leftrightarrow": "↔",
    "uparrow": "↑", "downarrow": "↓", "geq": "≥", "leq": "≤", "neq": "≠", "approx": "≈",
    "sim": "∼", "propto": "∝", "infty": "∞", "in": "∈", "surd": "√", "partial": "∂",
    "nabla": "∇", "ell": "ℓ", "ll": "≪", "gg": "≫", "cdot": "·⋅", "pm": "±", "div": "÷",
}  # fmt: skip
_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
)
_MATH = {c: "\\" + name for name, characters in _SYMBOLS.items() for c in characters}
_MATH |= {"°": r"^\circ", "−": "-", "¹": "{}^1", "²": "{}^2", "³": "{}^3"}
for _name in _GREEK.split():
    _case = "SMALL" if _name.islower() else "CAPITAL"
    _letter = _name.upper().replace("LAMBDA", "LAMDA")
    _MATH[unicodedata.lookup(f"GREEK {_case} LETTER {_letter}")] = "\\" + _name
_SPELT = _TEXT | {c: f"${code}$" for c, code in _MATH.items()}
# LaTeX's default fonts have these, and European letters with these accents.
_DIRECT = "¡£§©®¼½¾¿ÆØßæøŁłŒœ—‘’“”†‡•…€™"
_ACCENTS = "\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327"
_UNSAFE_IN_LABEL = re.compile(r"[^A-Za-z0-9_.:-]")
_STUDY_IN_LABEL = re.compile(rb"(?<=^\\label\{(?:fig|tab):)[^:}]+", re.MULTILINE)


class Latex(str):
    """Marks a cell, header or caption as LaTeX, to be written without escaping."""


def latex_text(text: str) -> str:
    """Escape `text`, unless it is marked as `Latex`."""
    if isinstance(text, Latex):
        return text
    text = re.sub(r"\s", " ", unicodedata.normalize("NFC", text))
    if unknown := sorted(c for c in set(text) - _SPELT.keys() if not _is_direct(c)):
        advice = "use XeLaTeX or LuaLaTeX with a font that has them, or report.Latex"
        warn(f"pdflatex may not set {' '.join(unknown)} in {text!r}; {advice}", stacklevel=2)
    pieces = re.split(r"(?<=[-–])(?=[-–])|(?<=')(?=')", text)  # which TeX would join
    return "{}".join("".join(_SPELT.get(c, c) for c in piece) for piece in pieces)


def latex_label(kind: str, study: str, name: str) -> str:
    """Name a figure or table for `\\ref`, as in `tab:split_kv:summary`."""
    return ":".join([kind[:3], study, name])


def latex_caption(caption: str, label: str = "") -> str:
    """Write the `\\caption`, and the `\\label` if there is one."""
    lines = [rf"\caption{{{latex_text(caption)}}}"]
    if label:
        lines.append(rf"\label{{{_UNSAFE_IN_LABEL.sub(_as_code, label)}}}")
    return "\n".join(lines)


def relabelled(files: Mapping[str, bytes], run: str) -> dict[str, bytes]:
    """Put `run` in place of the study in each label, so that two runs can be in one paper."""
    name = _UNSAFE_IN_LABEL.sub(_as_code, run).encode()
    return {
        file: _STUDY_IN_LABEL.sub(name, content) if file.endswith(".tex") else content
        for file, content in files.items()
    }


def _as_code(found: re.Match[str]) -> str:
    return f"+{ord(found[0]):x}+"


def _is_direct(character: str) -> bool:
    letter, *accents = list(unicodedata.normalize("NFD", character))
    plain = " " <= letter <= "~" and character <= "ž" and set(accents) <= set(_ACCENTS)
    return plain or character in _DIRECT
