"""The findings and the headline numbers of the `roofline` study, and what its captions share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from labkit.cost import Analysis, Roofline
from labkit.report import grouped, listed, paragraph, series_label

from .results import NEAR_ROOF, Results
from .words import LIMITS, family_of, workload_label

_COUNT_HOLDS = 0.1  # traffic within this fraction of the counted bytes confirms them
_KERNELS = {
    "matmul": "torch's for matmuls",
    "decode": "{ours}'s for decode attention",
    "prefill": "SDPA's for prefill attention",
    "model": "{ours}'s for the whole model",
    "hrm": "{ours}'s for HRM",
}


def paragraphs(results: Results) -> Iterator[str]:
    found = [
        paragraph(_limits(results), _whole_model(results)),
        nearness(results),
        _roofs(results),
        _above_roofs(results),
        traffic(results),
        regimes(results, results.targets, results.floors_us.index),
    ]
    if len(results.points):
        method = results.method, _kernels(results), sizes(results, results.points.index)
        found.append(paragraph(*method))
    return filter(None, found)


def _limits(results: Results) -> str:
    """Say which ceiling is the lowest for how many of the workloads."""
    total = len(results.points)
    if not total:
        return ""
    if not results.analyses:
        return f"This run has no roof for {results.machine}, so it bounds no workload there."
    (limit, count), *others = Counter(x.limit for x in results.analyses.values()).most_common()
    clauses = [f"{LIMITS[limit]} sets the roof for {_some(count, total)}"]
    clauses += [f"{LIMITS[limit]} for {count}" for limit, count in others]
    return f"On {results.machine}, {listed(clauses)}."


def _whole_model(results: Results) -> str:
    rated = results.under(results.rated_roof) if results.probed_roof else {}
    sentences = []
    for name, analysis in results.analyses.items():
        if family_of(name) != "model":
            continue
        kind, batch, context = name.split("/")
        work = "A decode step" if kind == "model_step" else "A prefill"
        share = f"{_percent(analysis)} of the {results.roof_name}"
        if rated:
            share += f" ({_percent(rated[name])} of the data sheet's)"
        sentences.append(
            f"{work} of {results.model} at batch {int(batch):,} and {int(context):,} tokens is "
            f"bounded by {LIMITS[analysis.limit]}, and reaches {share}."
        )
    return paragraph(*sentences)


def nearness(results: Results, workloads: Collection[str] | None = None) -> str:
    """Say how many of `workloads` are near their roof. By default, of all, naming the far ones."""
    analyses = [x for x in results.analyses.values() if workloads is None or x.name in workloads]
    analyses.sort(key=lambda x: x.share_of_roof or 0)
    if not analyses:
        return ""
    far = [x for x in analyses if (x.share_of_roof or 0) < NEAR_ROOF]
    near = len(analyses) - len(far)
    best = analyses[-1]
    text = (
        f"A share of {NEAR_ROOF:.0%} or more of the {results.roof_name} is reached by "
        f"{_some(near, len(analyses))}. The highest is {_percent(best)}, by "
        f"{workload_label(best.name)}."
    )
    if far and workloads is None:
        text += f" The roof explains little of the time of {_shares(far)}."
    return text


def _roofs(results: Results) -> str:
    probed, rated = results.probed_roof, results.rated_roof
    device = results.machine
    sentences = []
    if probed:
        sentences.append(
            f"Probes of {device} reach {_peaks(probed)}. The compute probe is a short burst."
        )
    if rated:
        source = "The data sheet" if probed else f"The data sheet of {device}"
        sentences.append(f"{source} gives {_peaks(rated)}.")
    return paragraph(*sentences)


def _peaks(roof: Roofline) -> str:
    return (
        f"{grouped(roof.peak_tflops)} TFLOP/s and {grouped(roof.bandwidth_gb_s)} GB/s, "
        f"which puts the ridge at {grouped(roof.ridge)} FLOPs per byte"
    )


def _above_roofs(results: Results) -> str:
    sentences = []
    if above := [x for x in results.under(results.probed_roof).values() if x.warning]:
        sentences.append(
            f"The measured roof is exceeded by {_shares(above)}. A probe is itself a kernel that "
            "can be beaten, and a cache can serve some of the counted bytes."
        )
    sentences += [
        f"Against the data sheet, {workload_label(x.name)} is {x.warning}."
        for x in results.under(results.rated_roof).values()
        if x.warning
    ]
    return paragraph(*sentences)


def traffic(results: Results) -> str:
    """Say whether the counters confirm the counted bytes."""
    ratios = results.traffic["ratio"]
    if ratios.empty:
        return ""
    apart = ratios[(ratios - 1).abs() > _COUNT_HOLDS]
    text = (
        f"The DRAM traffic that Nsight Compute reads is within {_COUNT_HOLDS:.0%} of the counted "
        f"bytes for {_some(len(ratios) - len(apart), len(ratios))} that it profiled."
    )
    if len(apart):
        each = (f"{x:.2f} times the count for {workload_label(name)}" for name, x in apart.items())
        text += f" It is {listed(each)}."
    return text


def regimes(results: Results, targets: Iterable[str], workloads: Iterable[str]) -> str:
    """Say for how many of `workloads` each of `targets` is bounded by memory."""
    projected = results.floors_us.index.intersection(list(workloads))
    total = len(projected)
    each: list[str] = []
    for key in targets:
        bounds = results.by_workload(key, "floor", column="note").reindex(projected)
        count = (bounds == "memory-bound").sum()
        each.append(f"{count if each else _some(count, total)} on {results.target_label(key)}")
    if not (total and each):
        return ""
    return f"By data sheets, which ignore launch costs, memory bandwidth bounds {listed(each)}."


def _kernels(results: Results) -> str:
    """Say whose code was timed, since a share of the roof is that code's and not the device's."""
    each = [
        _KERNELS[x].format(ours=series_label("labkit")) for x in results.points["family"].unique()
    ]
    return f"The code that is timed is {listed(each)}."


def sizes(results: Results, workloads: Iterable[str]) -> str:
    """Say what the sizes in the labels of `workloads` mean."""
    families = set(map(family_of, workloads))
    sentences = []
    if "matmul" in families:
        sentences.append("Matmul sizes are rows×outputs×inputs.")
    if families - {"matmul"}:
        sentences.append(f"{'Other sizes' if sentences else 'Sizes'} are batch×tokens.")
    if families & {"decode", "prefill", "model"}:
        sentences.append(f"Model and attention shapes are {results.model}'s.")
    if "decode" in families and results.run.record["parameters"]["dtype"] == "float32":
        sentences.append("Decode attention reads a cache in bfloat16.")
    return paragraph(*sentences)


def _some(count: int, total: int) -> str:
    if total == 1:
        return "the one workload" if count else "no workload"
    if count == total:
        return f"all {total} workloads"
    return f"{count or 'none'} of the {total} workloads"


def _shares(analyses: Iterable[Analysis]) -> str:
    return listed(f"{workload_label(x.name)} ({_percent(x)})" for x in analyses)


def _percent(analysis: Analysis) -> str:
    return f"{grouped(100 * (analysis.share_of_roof or 0), 2)}%"


def numbers(results: Results) -> dict[str, float]:
    """Return the numbers that a paper can quote as macros."""
    found = {}
    for name, roof in (("rated", results.rated_roof), ("probed", results.probed_roof)):
        if roof:
            found[f"{name}_tflops"] = roof.peak_tflops
            found[f"{name}_ridge"] = roof.ridge
            found[f"{name}_gb_per_second"] = roof.bandwidth_gb_s
    return found
