"""The study's tables. Each function returns a table and its caption."""

from __future__ import annotations

import pandas as pd

from labkit.report import paragraph, series_label, span_of

from .results import PRECISIONS, Results, bytes_text


def levels(results: Results) -> tuple[pd.DataFrame, str]:
    rows = []
    for name, level in results.levels.items():
        rated_size = results.rated_size(name)
        bandwidths = results.bandwidths(level)
        row = {
            "Level": name,
            "Size found": bytes_text(level.size) if level.size else None,
            "Rated size": bytes_text(rated_size) if rated_size else None,
            "Latency (ns)": level.latency,
            "Bandwidth (GB/s)": span_of(bandwidths) if len(bandwidths) else None,
        }
        rows.append(row)
    caption = paragraph(
        f"The levels of memory that timing finds on {results.probed}, with warm caches.",
        "A level is a plateau of load latency, and its size is the working set at which latency is "
        "halfway to the next level's.",
        "Latency is the median over the plateau, and read bandwidth is the range over it.",
    )
    return pd.DataFrame(rows), caption


def matmul(results: Results) -> tuple[pd.DataFrame, str]:
    table = pd.DataFrame(
        {
            "Precision": series_label(name, PRECISIONS),
            "Burst": results.largest_matmul(name, "matmul_rate"),
            "Sustained": results.largest_matmul(name, "matmul_rate_sustained"),
            "On zeros": results.largest_matmul(name, "matmul_rate_zeros"),
            "Data sheet": results.rated(f"peak_{name}"),
        }
        for name in results.precisions()
    )
    caption = paragraph(
        f"Median TFLOP/s of a square matmul of size {results.matmul_size} on {results.device}.",
        "A burst is short, and a sustained load runs without a pause for at least "
        f"{results.parameters.sustained_seconds:g} s.",
        "Both multiply unit normal matrices. The burst is then repeated on matrices of zeros.",
    )
    return table.dropna(axis="columns", how="all"), caption
