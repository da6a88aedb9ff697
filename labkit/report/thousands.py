"""Write numbers for a sentence, with commas between their thousands."""

from __future__ import annotations

import re

import pandas as pd

from .findings import span_of
from .tables import significant

_LONG_WHOLE_PART = re.compile(r"(?<![\d.])\d{4,}")


def grouped(value: float, digits: int = 3) -> str:
    """As `significant`, such as `28,084`."""
    return _with_commas(significant(value, digits))


def grouped_span(values: pd.Series, scale: float = 1, unit: str = "") -> str:
    """As `span_of`, such as `7,143 to 7,714 GB/s`."""
    return _with_commas(span_of(values, scale)) + unit


def _with_commas(numbers: str) -> str:
    return _LONG_WHOLE_PART.sub(lambda match: f"{int(match[0]):,}", numbers)
