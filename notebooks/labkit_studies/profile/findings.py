"""The findings and the headline numbers of the `profile` study."""

from __future__ import annotations

from collections.abc import Iterator

import pandas as pd

from labkit.report import span_of

from .results import ACTIONS, WORDS, Results

_UNDER_THE_FLOOR = 0.95
_NOTHING = "Nothing in what is known would save a hundredth of the time."


def paragraphs(results: Results) -> Iterator[str]:
    if results.totals.empty:
        yield "No workload has been profiled."
        return
    yield _answer(results)
    if len(results.fixes):
        rows = results.fixes
        yield (
            f"The first finding was applied to {len(rows)} of the workloads. That made them "
            f"{span_of(rows['speedup'])} times as fast, and saved "
            f"{span_of(rows['measured'] / rows['predicted'])} times what it had predicted. "
            "Each prediction is from a profile of its own, taken just before the fix was timed."
        )
    yield " ".join(_checks(results))
    for name, stored in results.profiles.items():
        first = [finding["text"] for finding in stored.findings]
        first = first if len(results.profiles) == 1 else first[:1]
        advice = " ".join(first) or _NOTHING
        yield f"The workload “{WORDS[name]}” is {stored.description}. {advice}"


def numbers(results: Results) -> dict[str, float]:
    """Return the numbers that a paper can quote as macros."""
    found = {"least_attributed_percent": 100 * results.totals["attributed_share"].min()}
    for name, total in results.totals.iterrows():
        found[f"{name}_ms"] = total["latency"] / 1e3
        found[f"{name}_busy_ms"] = total["busy"] / 1e3
    ratios = results.fixes["measured"] / results.fixes["predicted"]
    found |= {"least_saving_ratio": ratios.min(), "most_saving_ratio": ratios.max()}
    found["fixed_workloads"] = len(ratios)
    for name, fix in results.fixes.iterrows():
        found[f"{name}_predicted_saving_ms"] = fix["predicted"] / 1e3
        found[f"{name}_measured_saving_ms"] = fix["measured"] / 1e3
        found[f"{name}_speedup"] = fix["speedup"]
    return found


def _answer(results: Results) -> str:
    """Name each kind of first finding, the commonest first, with what it could save."""
    shares: dict[str, dict[str, float]] = {}
    for name, stored in results.profiles.items():
        if stored.findings:
            first, total = stored.findings[0], results.totals.loc[name]
            whole = total.fillna({"unprofiled": total["busy"] + total["idle"]})["unprofiled"]
            shares.setdefault(first["kind"], {})[name] = min(1, first["saving_us"] / whole)
    sentences = []
    for kind, own in sorted(shares.items(), key=lambda item: -len(item[1])):
        where = f"In {len(own)} of the {len(results.profiles)} workloads"
        if len(own) == 1:
            where = f"For the workload “{WORDS[next(iter(own))]}”"
        least, most = (f"{100 * pick(own.values()):.0f}" for pick in (min, max))
        saving = least if least == most else f"{least} to {most}"
        sentences.append(
            f"{where}, the first thing to do is to {ACTIONS[kind]}, "
            f"which could save {saving}% of the time."
        )
    return " ".join(sentences) or _NOTHING


def _checks(results: Results) -> Iterator[str]:
    """Say how far the profiles can be trusted."""
    totals = results.totals
    attributed = span_of(totals["attributed_share"], 100, "%")
    yield f"Of the operators' time, {attributed} lands on a module."
    graphed = totals[totals.index.str.endswith("_graph")]
    if len(graphed):
        ratios = (graphed["busy"] + graphed["idle"]) / graphed["latency"]
        as_traced = ratios + graphed["profiler"] / graphed["latency"]
        yield (
            f"In a graph, busy and idle time add up to {span_of(ratios, 100, '%')} of the time "
            f"without the profiler, or to {span_of(as_traced, 100, '%')} before the profiler's own "
            "cost is taken off."
        )
    rows = pd.concat([stored.operators for stored in results.profiles.values()])
    rows = rows[rows["floor_us"].notna()]
    under = rows[rows["time_us"] < _UNDER_THE_FLOOR * rows["floor_us"]]
    if len(under):
        in_l2 = under["note"].str.contains("fits L2").sum()
        yield (
            f"A time more than 5% under its floor occurs in {len(under)} of {len(rows)} rows, "
            f"and in {in_l2} of those the data fits L2."
        )
    elif len(rows):
        yield f"None of the {len(rows)} rows with a floor is more than 5% under it."
