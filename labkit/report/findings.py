"""Words for the sentences that studies compute from their rows."""

from __future__ import annotations

import numpy as np
import pandas as pd

from .tables import significant

RESOLUTION = 1.01  # the order of the variants alone can move a ratio by nearly this much
_WIDEST_TIE = 1.1  # an interval that reaches beyond this factor could hide a real difference


def geomean(values: pd.Series) -> float:
    """Return the geometric mean, which is the fair average of ratios."""
    return float(np.exp(np.log(values).mean()))


def span_of(values: pd.Series, scale: float = 1, unit: str = "") -> str:
    """Write the range of `values` times `scale`, such as `1.20 to 1.45×`."""
    low, high = (significant(scale * x) for x in (values.min(), values.max()))
    return (low if low == high else f"{low} to {high}") + unit


def tally(ratios: pd.DataFrame, noun: str = "point") -> str:
    """Say how rows of ratios compare with 1, in a clause that can follow "it is".

    An example is `faster at 9 of 12 points, slower at 1 and no different at the other 2`. `noun`
    is what a row stands for. A ratio differs from 1 only if its whole interval is beyond
    `RESOLUTION`. Any other is `no different` if its interval is within 10% of 1, and else
    `inconclusive`.
    """
    low, high = ratios["low"], ratios["high"]
    is_unresolved = (low <= RESOLUTION) & (high >= 1 / RESOLUTION)
    is_narrow = (low >= 1 / _WIDEST_TIE) & (high <= _WIDEST_TIE)
    counts = {
        "faster": (low > RESOLUTION).sum(),
        "slower": (high < 1 / RESOLUTION).sum(),
        "no different": (is_unresolved & is_narrow).sum(),
        "inconclusive": (is_unresolved & ~is_narrow).sum(),
        "sampled too few times to tell": low.isna().sum(),
    }
    verdicts = [(word, count) for word, count in counts.items() if count]
    total = sum(counts.values())
    if not verdicts:
        return f"compared at no {noun}"
    if len(verdicts) == 1:
        every = {1: f"the one {noun}", 2: f"both {noun}s"}.get(total, f"all {total} {noun}s")
        return f"{verdicts[0][0]} at {every}"
    (first, first_count), *middle, (last, last_count) = verdicts
    clauses = [f"{first} at {first_count} of {total} {noun}s"]
    clauses += [f"{word} at {count}" for word, count in middle]
    rest = "the other" if last_count == 1 else f"the other {last_count}"
    return f"{', '.join(clauses)} and {last} at {rest}"
