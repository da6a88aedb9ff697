"""Rows for the share of trials that succeed."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from ..results import Row

_Z = 1.959964


def share_row(variant: str, metric: str, successes: NDArray[np.bool_], note: str = "") -> Row:
    """With Wilson's 95% interval, which holds near 0 and 1 too."""
    n, share = len(successes), float(successes.mean())
    weight = _Z**2 / n
    centre = (share + weight / 2) / (1 + weight)
    half = (weight * share * (1 - share) + weight**2 / 4) ** 0.5 / (1 + weight)
    low, high = min(share, max(0, centre - half)), max(share, min(1, centre + half))
    return Row(variant, metric, share, "fraction", low=low, high=high, n=n, note=note)


def mean_row(variant: str, metric: str, values: NDArray, unit: str, note: str = "") -> Row:
    """Of independent values, with a seeded bootstrap's 95% interval unless they are all alike."""
    n, mean = len(values), float(np.mean(values))
    kinds, counts = np.unique(values, return_counts=True)
    if len(kinds) == 1:
        return Row(variant, metric, mean, unit, n=n, note=note)
    means = np.random.default_rng(0).multinomial(n, counts / n, 2000) @ kinds / n
    low, high = np.percentile(means, [2.5, 97.5]).tolist()
    return Row(variant, metric, mean, unit, low=low, high=high, n=n, note=note)
