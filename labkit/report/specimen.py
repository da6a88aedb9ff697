"""A LaTeX document that uses every figure, table and macro: a check, and a place to copy from."""

from __future__ import annotations

from collections.abc import Mapping

from .latex import latex_text
from .numbers import macro_name

_OPENING = r"""\documentclass{article}
\usepackage[textwidth=6.9in,textheight=9.8in]{geometry}
\usepackage{booktabs,graphicx}
\input{numbers}
\setlength{\parindent}{0pt}
\begin{document}
"""


def render_specimen(
    files: Mapping[str, Mapping[str, bytes]], numbers: Mapping[str, Mapping[str, str]]
) -> str:
    """Return the document. `files` and `numbers` have an entry for each study's folder."""
    lines = []
    for folder, own in files.items():
        lines.append(rf"\section*{{{latex_text(folder)}}}")
        macros = (macro_name(folder, name) for name in numbers[folder])
        lines += [rf"\verb|\{macro}| is \{macro}.\par" for macro in macros]
        for name in own:
            if name.endswith(".pdf"):
                lines.append(rf"\bigskip\includegraphics{{{folder}/{name}}}\par")
            elif name.endswith(".tex") and name != "numbers.tex" and ".caption." not in name:
                lines.append(rf"\input{{{folder}/{name}}}")
        lines.append(r"\clearpage")
    return _OPENING + "\n".join([*lines, r"\end{document}", ""])
