"""How wide TeX sets a text, from the metrics of fonts that ship with matplotlib.

A style whose figures are in a font like Times is taken to be of a paper in Times. Any other is
taken to be in LaTeX's own Computer Modern, which is wider than most.
"""

from __future__ import annotations

import functools
import math
import re
import string
from pathlib import Path

import matplotlib as mpl
from matplotlib.ft2font import FT2Font

from .latex import Latex
from .paper_style import PaperStyle

POINTS_AN_INCH = 72.27
_AS_IN_THE_FONT = string.ascii_letters + string.digits + " .,:;!?'()[]/%+-="
_OTHER_EMS = {"–": 0.5, "_": 0.5, "µ": 0.6, "·": 0.3, "—": 1.0, "…": 1.4}
_SYMBOL_EMS = 0.8  # a sign of mathematics has 0.778
_SENTENCE_SPACE_EMS = 0.12  # TeX adds this to the space after a full stop or a colon
_TIMES_TO_SPARE = 1.04  # for Libertine, in which ACM's papers are set
# Computer Modern's small sizes are drawn wider than its 10 pt.
_COMPUTER_MODERN_WIDENING = {6: 1.23, 7: 1.14, 8: 1.065, 9: 1.03}


def is_in_times(style: PaperStyle) -> bool:
    return bool(re.match("STIX|Times|Nimbus Roman|Liberation Serif", style.font))


def text_width(text: str, style: PaperStyle, size: float) -> float:
    """Return the width in points, at a font size in points. For `Latex` it is an estimate."""
    if is_in_times(style):
        font, points_an_em = "STIXGeneral", size * _TIMES_TO_SPARE
    else:
        size = math.ceil(size)  # LaTeX has it in whole sizes only
        font, points_an_em = "cmr10", size * _COMPUTER_MODERN_WIDENING.get(size, 1)
    lines = map(_printed, text.split(r"\\")) if isinstance(text, Latex) else [text]
    return points_an_em * max(_line_ems(line, font) for line in lines)


def _printed(source: str) -> str:
    """Roughly what LaTeX prints: nothing for a command with an argument, and else one symbol."""
    source = re.sub(r"\\[A-Za-z]+(?={)", "", source)
    return re.sub(r"[{}$^_\\]", "", re.sub(r"\\[A-Za-z]+|-", "×", source))


@functools.lru_cache(maxsize=2**16)
def _line_ems(line: str, font: str) -> float:
    wide_spaces = len(re.findall(r"[.:?!] ", line))
    return sum(_ems(character, font) for character in line) + wide_spaces * _SENTENCE_SPACE_EMS


@functools.cache
def _ems(character: str, font: str) -> float:
    if character not in _AS_IN_THE_FONT:
        return _OTHER_EMS.get(character, _SYMBOL_EMS)
    face = FT2Font(str(Path(mpl.get_data_path(), "fonts", "ttf", f"{font}.ttf")))
    face.set_size(100, 72)  # an em is then 100 pixels
    return face.load_char(ord(character)).linearHoriAdvance / 2**16 / 100
