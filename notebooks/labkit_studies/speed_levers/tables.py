"""The study's tables, each with its caption."""

from __future__ import annotations

import pandas as pd

from labkit.report import paragraph

from .results import Results, decimals
from .words import EP, label, phrase


def summary(results: Results) -> tuple[pd.DataFrame, str]:
    worst, best = results.cosines.min(), results.cosines.max()
    peaks = results.mebibytes("peak_memory")
    gradient_peaks = results.mebibytes("gradient_memory")
    table = pd.DataFrame(
        {
            "Configuration": label(name),
            "Step (ms)": results.milliseconds(name),
            "Speed (×)": 1.0 if name == "base" else results.of(name, "speedup"),
            "Worst cosine": decimals(worst.get(name)),
            "Best cosine": decimals(best.get(name)),
            "Norm ratio": decimals(results.of(name, "norm_ratio"), 3),
            "Peak (MiB)": peaks.get(name),
            "Gradient (MiB)": gradient_peaks.get(name),
        }
        for name in results.timed
    )
    batches = len(results.cosines)
    caption = paragraph(
        f"The median time of a training step, with cold caches, and its speed over "
        f"{phrase('base')}. The cosine and the norm ratio compare its gradient with the exact one.",
        f"The cosines are of {batches} batches, and the rest of the first." if batches > 1 else "",
        "The peak memory is that of the whole step, and then of the loss's gradient alone.",
        EP,
        results.setting,
    )
    return table, caption


def phases(results: Results) -> tuple[pd.DataFrame, str]:
    table = pd.DataFrame(
        {
            "Configuration": label(name),
            "Free (ms)": results.milliseconds(name, "free_time"),
            "Nudged (ms)": results.milliseconds(name, "nudged_time"),
            "Gradient (ms)": results.milliseconds(name, "gradient_time"),
            "Update (ms)": results.milliseconds(name, "update_time"),
            "Compiling (s)": results.of(name, "compile_time"),
        }
        for name in results.timed
    )
    was_cached = results.run.rows("compile_time")["note"].str.contains("cache").any()
    caption = paragraph(
        "The median time of each phase of a step, with cold caches. Compiling happens once, and "
        "is no part of a step's time.",
        "Some compiled code came from torch's cache." if was_cached else "",
        EP,
        results.setting,
    )
    return table, caption


def settling(results: Results) -> tuple[pd.DataFrame, str]:
    table = pd.DataFrame(
        {
            "Configuration": label(name),
            "Free steps": int(results.of(name, "free_steps_taken")),
            "Nudged steps": int(results.of(name, "nudged_steps_taken")),
            "Residual (ppm)": 1e6 * results.of(name, "residual"),
            "Float64 (ppm)": 1e6 * results.of(name, "true_residual"),
        }
        for name in results.timed
    )
    caption = paragraph(
        "The steps that each phase takes on the first batch, and the relative residual at which "
        "the free phase ends, in parts per million: as the step computes it, and in float64.",
        EP,
        results.setting,
    )
    return table, caption
