"""The figure, tables and findings of the suites that run the papers' three models."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from labkit.report import (
    COLUMN_IN,
    PAGE_IN,
    draw_points,
    geomean,
    grouped,
    grouped_span,
    legend,
    listed,
    new_figure,
    paragraph,
)
from labkit.results import Run

from .findings import differs, effect
from .models import MODELS
from .results import POINT, POINT_LABEL
from .words import LABELS, are_shown, label, phrase

_POINT = ["model", "seq_len", "batch_size"]
_PANELS = {"paper_shapes": "The papers' shapes", "unseen_shapes": "Shapes drawn by a seed"}
# Measured apart from this study, on an H100 80GB HBM3.
_BARRIER_US = 1.51  # across 128 SMs, each of which then reads 16 KiB that the others wrote
_FLOP_PER_US = 791e6  # of a large matmul in bfloat16
_WORTH_BUILDING = 1.3  # the least bound at which a kernel that stays on the chip is worth a try
_EVICTED_FROM = 3  # times L2: fewer bytes of copies may not all leave it
_RESIDENT_UP_TO = 0.5  # of L2, since each of its two halves keeps a copy of what all SMs read


def has_speedups(run: Run) -> bool:
    return any(len(_speedups(run, suite)) for suite in _PANELS)


def speedup_figure(run: Run) -> tuple[Figure, str]:
    """The speed-up of each model at each shape, with a panel for each suite."""
    suites = [suite for suite in _PANELS if len(_speedups(run, suite))]
    width = PAGE_IN if len(suites) > 1 else COLUMN_IN
    with new_figure(width, 2.4, 1, len(suites), sharey=True, squeeze=False) as (figure, axes):
        for letter, ax, suite in zip("ab", axes.flat, suites, strict=False):
            rows = _speedups(run, suite).sort_values(["seq_len", "batch_size"])
            series = rows.assign(variant=rows["model"])
            draw_points(ax, series, POINT, MODELS, words=LABELS)
            ax.axhline(1, color="black", linewidth=0.6)
            ax.margins(y=0.12)
            title = f"({letter}) {_PANELS[suite]}" if len(suites) > 1 else _PANELS[suite]
            ax.set(title=title, xlabel=POINT_LABEL)
        axes.flat[0].set_ylabel("speed-up (×)")
        axes.flat[0].locator_params(axis="y", nbins=6)
        legend(figure)
    caption = paragraph(
        *(_speedup(run, suite) for suite in suites if are_shown(*MODELS)),
        f"Markers are ratios of median times over {phrase(_peer(_speedups(run, suites[0])))}, "
        "with 95% intervals.",
        _setting(run),
    )
    return figure, caption


def tables(run: Run) -> Iterator[tuple[str, pd.DataFrame, str]]:
    """Yield the name, the contents and the caption of each table for which the run has rows."""
    for suite, title in _PANELS.items():
        if len(run.rows("latency", suite=suite)):
            what = f"{title}: the median time of one ACT step."
            yield suite, _table(run, suite, "speedup", "Speed-up"), paragraph(what, _setting(run))
    if len(run.rows("residency_gain")):
        what = (
            "The median time of one ACT step on the same kernels, where each level call reads its "
            "own copy of the weights (evicted), and where all read one copy (resident)."
        )
        if len(run.rows("on_chip_gain")):
            what += " On chip, one kernel keeps the weights in the SMs for the whole step."
        table = _table(run, "residency", "residency_gain", "Gain of resident")
        yield "residency", table, paragraph(what, _setting(run))


def sentences(run: Run) -> list[str]:
    """Paragraphs on the speed-ups, on L2 and on shared memory, where the run has the rows."""
    speedups = _speedup(run, "paper_shapes"), _by_model(run), _speedup(run, "unseen_shapes")
    found = [paragraph(*speedups), _residency(run), paragraph(_bound(run), _on_chip(run))]
    found = [text for text in found if text]
    return [*found[:-1], paragraph(found[-1], _setting(run))] if found else []


def numbers(run: Run) -> dict[str, float]:
    """The numbers that a paper can cite as macros."""
    found = {}
    for suite in _PANELS:
        if len(speedups := _speedups(run, suite)):
            prefix = suite.removesuffix("_shapes")
            found[f"{prefix}_speedup"] = geomean(speedups["value"])
            found[f"{prefix}_least_speedup"] = speedups["value"].min()
            found[f"{prefix}_best_speedup"] = speedups["value"].max()
            found[f"{prefix}_shapes"] = len(speedups)
    for name, mean in _means_by_model(run).items():
        found[f"paper_speedup_{name}"] = mean
    unseen = _speedups(run, "unseen_shapes")
    if len(unseen) and len(attending := unseen[unseen["model"] != "trm_mlp"]):
        found["unseen_speedup_with_attention"] = geomean(attending["value"])
    if len(gains := _residency_gains(run)):
        found["residency_gain"] = geomean(gains["value"])
    if "trm" in (bounds := on_chip_bounds(run)):
        found["on_chip_bound"] = bounds["trm"]
    if len(gains := run.rows("on_chip_gain")):
        found["on_chip_gain"] = geomean(gains["value"])
    return found


def on_chip_bounds(run: Run) -> pd.Series:
    """For each TRM at batch 1 on an H100: its time over that of barriers and arithmetic alone.

    A kernel that keeps the weights in shared memory spreads each matrix over the SMs, so it needs
    a barrier across the grid wherever a kernel ends now. One slot has no other work to hide it.
    """
    where: dict[str, Any] = {"suite": "residency", "variant": "resident", "batch_size": 1}
    if "H100" not in run.record["device"] or not len(run.rows("residency_gain")):
        return pd.Series(dtype=float)
    latency, barriers, flops = (
        run.values(metric, "model", **where) for metric in ("latency", "barriers", "flops")
    )
    return (latency / (barriers * _BARRIER_US + flops / _FLOP_PER_US)).dropna()


def _speedups(run: Run, suite: str) -> pd.DataFrame:
    return run.rows("speedup", suite=suite, variant="tiered")


def _peer(speedups: pd.DataFrame) -> str:
    return speedups["note"].iloc[0].removeprefix("over ")


def _speedup(run: Run, suite: str) -> str:
    speedups = _speedups(run, suite)
    if speedups.empty:
        return ""
    parameters = run.record["parameters"]
    shapes = "one shape" if len(speedups) == 1 else f"{len(speedups)} shapes"
    if suite == "unseen_shapes":
        shapes += f" drawn by seed {parameters['shape_seed']}"
    else:
        shapes += " of the papers" if parameters["preset"] == "full" else " of the papers' models"
    text = (
        f"On {shapes}, {phrase('tiered')} is {grouped(geomean(speedups['value']))}× as fast as "
        f"{phrase(_peer(speedups))}"
    )
    if len(speedups) > 1:
        text += f" (geometric mean; {grouped_span(speedups['value'], unit='×')} by shape)"
    if not differs(speedups).any():
        text += ", and no shape shows a clear difference"
    if suite == "paper_shapes" and parameters["preset"] == "full":
        text += ". Its tiles were tuned on most of these shapes"
    return f"{text}."


def _means_by_model(run: Run) -> dict[str, float]:
    speedups = _speedups(run, "paper_shapes")
    if speedups.empty:
        return {}
    return {name: geomean(values) for name, values in speedups.groupby("model")["value"]}


def _by_model(run: Run) -> str:
    each = [f"{mean:.2f}× for {label(name)}" for name, mean in _means_by_model(run).items()]
    return f"By model, the mean is {listed(each)}." if each else ""


def _residency_gains(run: Run) -> pd.DataFrame:
    """The gains where L2 holds one copy of the weights and the activations, but not all copies."""
    gains = run.rows("residency_gain")
    if gains.empty or not run.record["parameters"]["device"].startswith("cuda"):
        return gains.iloc[:0]
    gains = gains.set_index(_POINT)
    fits = run.values("footprint_over_l2", _POINT, variant="resident") <= _RESIDENT_UP_TO
    leaves = run.values("weights_over_l2", _POINT, variant="evicted") >= _EVICTED_FROM
    return gains[(fits & leaves).reindex(gains.index, fill_value=False)]


def _residency(run: Run) -> str:
    if not len(run.rows("residency_gain")):
        return ""
    gains = _residency_gains(run)
    if gains.empty:
        return (
            "This run cannot tell what L2 residency buys a TRM. That takes a GPU whose L2 holds "
            "one copy of the weights beside the activations, and is far too small for a copy for "
            "each level call."
        )
    text = (
        f"Keeping a TRM's weights in L2 {effect(gains)}. Against the same kernels with the weights "
        f"evicted, it is worth {geomean(gains['value']):.3f}×"
    )
    if len(gains) > 1:
        text += f" (geometric mean; {grouped_span(gains['value'], unit='×')} by shape)"
    if left_out := len(run.rows("residency_gain")) - len(gains):
        text += (
            f". That leaves out {left_out} of {len(gains) + left_out} shapes, where the sizes do "
            "not ensure that one variant's weights stay in L2 and the other's leave it"
        )
    return f"{text}."


def _bound(run: Run) -> str:
    bounds = on_chip_bounds(run)
    if bounds.empty:
        return ""
    each = [f"{bound:.2f}× for {label(name)}" for name, bound in bounds.items()]
    above = [label(name) for name in bounds.index[bounds > _WORTH_BUILDING]]
    verdict = f"No bound is above {_WORTH_BUILDING}×, so such a kernel is not worth building."
    if above:
        verdict = f"The bound is above {_WORTH_BUILDING}× for {listed(above)}."
    return (
        "Take one kernel that keeps the weights in shared memory, and has a barrier across the "
        f"grid wherever a kernel ends now. At batch 1 it could add at most {listed(each)}. The "
        f"bound allows it {_BARRIER_US} µs for each barrier, with the reading of other SMs' "
        f"results, its arithmetic at {_FLOP_PER_US / 1e6:.0f} TFLOP/s, and nothing else. Both "
        f"figures were measured on an H100, apart from this run. {verdict}"
    )


def _on_chip(run: Run) -> str:
    gains = run.rows("on_chip_gain")
    if gains.empty:
        return ""
    where: dict[str, Any] = {"suite": "residency", "model": "trm", "batch_size": 1}
    built, fused = (run.value("latency", variant=v, **where) for v in ("on_chip", "resident"))
    return (
        f"The study has such a kernel for {label('trm')}. A step on it takes {grouped(built)} µs, "
        f"against {grouped(fused)} µs on the fused kernels, so it is "
        f"{gains['value'].iloc[0]:.2f}× as fast."
    )


def _table(run: Run, suite: str, ratio: str, header: str) -> pd.DataFrame:
    """A row for each point, with each variant's latency and then the metric `ratio`."""
    names = run.rows("latency", suite=suite)["variant"].unique()
    columns = {
        f"{label(name)} (µs)": run.values("latency", _POINT, suite=suite, variant=name)
        for name in names
    }
    table = pd.DataFrame(columns | {header: run.values(ratio, _POINT, suite=suite)}).sort_index()
    index = [(label(model), f"{size}×{length}") for model, length, size in table.index]
    return table.set_axis(pd.MultiIndex.from_tuples(index, names=["Model", "Shape"]))


def _setting(run: Run) -> str:
    sizes = "the papers'" if run.record["parameters"]["preset"] == "full" else "reduced"
    return (
        f"The models have {sizes} sizes and random weights. "
        "A length leaves out the prefix, which is 1 for HRM and 16 for TRM. "
        f"Measured on {run.record['device']} in bfloat16."
    )
