"""Pair the rows of two sets of runs, A and B, and find what changed between them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from ..results.identity import differences
from ..results.points import describe
from ..results.races import is_race
from ..results.reader import read_record, read_rows
from ..results.rows import COLUMNS, FAULTS
from .gate import Comparison
from .verdicts import FEWEST_RUNS, Cells, Side, are_alike, direction, judge, new_fault, with_values


class _Key(NamedTuple):
    suite: str
    point: str
    variant: str
    metric: str


class _Run(NamedTuple):
    folder: Path
    record: dict[str, Any]
    rows: dict[_Key, Cells]


class _Pair(NamedTuple):
    study: str
    key: _Key
    before: Side
    after: Side
    sign: int  # which way is better

    @property
    def can_be_worse(self) -> bool:
        old, new = with_values(self.before), with_values(self.after)
        return bool(self.sign and old and new and old[0]["label"] == "MEASURED")


def compare_folders(
    before: Sequence[Path],
    after: Sequence[Path],
    tolerance_pct: float,
    metrics: Sequence[str] = (),
    variants: Sequence[str] = (),
) -> Comparison:
    """Judge the run folders `after` against those `before`.

    Several runs of one study on a side are repeats. `metrics` and `variants` narrow the rows.
    """
    if not 0 <= tolerance_pct < math.inf:
        raise ValueError(f"the tolerance must be a percentage from 0, not {tolerance_pct}")
    a, b = _by_study(before), _by_study(after)
    if _is_one_race(a) and _is_one_race(b):  # whose names are only those of their folders
        b = dict(zip(a, b.values(), strict=True))
    if not a.keys() & b.keys():
        raise ValueError(f"A has {', '.join(a)} and B has {', '.join(b)}: no study is in both")
    pairs = [pair for name in a | b for pair in _pairs(name, a.get(name, []), b.get(name, []))]
    if not any((any(pair.before) and any(pair.after)) or _broke(pair) for pair in pairs):
        raise ValueError("A and B have no point in common; run both with the same parameters")
    pairs = _narrowed(pairs, metrics, variants)
    gated = [pair for pair in pairs if pair.can_be_worse]
    rows = pd.DataFrame(
        {"study": pair.study, **pair.key._asdict()}
        | vars(judge(pair.before, pair.after, pair.sign, tolerance_pct / 100, len(gated)))
        for pair in pairs
    )
    rows = rows[[*rows.columns.drop("verdict"), "verdict"]]

    shared = [name for name in rows["study"].unique() if name in a and name in b]
    settings = [f"{name} is only in {'A' if name in a else 'B'}" for name in sorted(a.keys() ^ b)]
    settings += [line for name in shared for line in _settings(name, a[name], b[name])]
    mismatches = [cause for name in shared for cause in _mismatches(a[name], b[name])]
    doubts = [f"{run.folder} is unfinished" for name in shared for run in _unfinished(b[name])]
    doubts += [
        f"{pair.key.metric} of {pair.key.variant} has changed its unit or its label"
        for pair in gated
        if not are_alike(pair.before, pair.after)
    ]
    if not gated and (rows["verdict"] == "changed").any():
        doubts.append("rows have changed, and none says which way is better")
    is_gated = [pair.can_be_worse for pair in pairs]
    basis = [_basis(name, a[name], b[name], rows[is_gated], tolerance_pct) for name in shared]
    mismatch = mismatches[0] if mismatches else None
    doubt = doubts[0] if doubts else None
    return Comparison(settings, rows, tolerance_pct, mismatch, doubt, basis)


def _by_study(folders: Sequence[Path]) -> dict[str, list[_Run]]:
    """A copy of a run is no repeat, and counts once."""
    found: dict[str, list[_Run]] = {}
    for run in map(_read, folders):
        runs = found.setdefault(run.record["study"], [])
        if not any((other.record, other.rows) == (run.record, run.rows) for other in runs):
            runs.append(run)
    return found


def _is_one_race(studies: dict[str, list[_Run]]) -> bool:
    return len(studies) == 1 and all(is_race(runs[0].record) for runs in studies.values())


def _read(folder: Path) -> _Run:
    record = read_record(folder)
    header, rows = read_rows(folder, record)
    columns = sorted(header[1 : -len(COLUMNS)])

    def key(row: Cells) -> _Key:
        point = describe({name: row[name] for name in columns if row[name]})
        return _Key(row["suite"], point, row["variant"], row["metric"])

    return _Run(folder, record, {key(row): row for row in rows})


def _pairs(study: str, before: list[_Run], after: list[_Run]) -> Iterator[_Pair]:
    runs = [*before, *after]
    for key, row in {key: row for run in runs for key, row in run.rows.items()}.items():
        old = [run.rows.get(key) for run in before]
        new = [run.rows.get(key) for run in after]
        said = (run.record.get("better", {}).get(key.suite, {}).get(key.metric) for run in runs)
        stated = next(filter(None, said), None)
        example = next(iter(with_values([*old, *new])), row)
        yield _Pair(study, key, old, new, direction(example, stated))


def _narrowed(pairs: list[_Pair], metrics: Sequence[str], variants: Sequence[str]) -> list[_Pair]:
    for column, wanted in (("metric", metrics), ("variant", variants)):
        if absent := set(wanted) - {getattr(pair.key, column) for pair in pairs}:
            raise ValueError(f"no row has the {column} {', '.join(sorted(absent))}")

    def is_wanted(pair: _Pair) -> bool:
        # A variant that is wrong or fails has one row for all its metrics, and a point has one for
        # all its variants.
        fault = new_fault(pair.before, pair.after)
        broke = fault is not None and fault["status"] in FAULTS
        whole_point = broke and pair.key.variant == "all"
        has_variant = not variants or pair.key.variant in variants or whole_point
        return has_variant and (not metrics or pair.key.metric in metrics or broke)

    if not (narrowed := list(filter(is_wanted, pairs))):
        raise ValueError("no row has one of those metrics and one of those variants")
    return narrowed


def _broke(pair: _Pair) -> bool:
    return new_fault(pair.before, pair.after) is not None


def _settings(study: str, before: list[_Run], after: list[_Run]) -> Iterator[str]:
    def named(runs: list[_Run]) -> str:
        return f"{runs[0].folder}" + (f" and {len(runs) - 1} more" if runs[1:] else "")

    yield f"{study}: A is {named(before)}, and B is {named(after)}"
    yield from (f"  {line}" for line in _differences(before[0].record, after[0].record))
    yield from (f"  {run.folder} is unfinished" for run in _unfinished([*before, *after]))


def _differences(first: dict[str, Any], second: dict[str, Any]) -> Iterator[str]:
    """Name how two records differ, in their settings and in the code of the suites of both."""
    yield from differences(first, second)
    for suite, entry in first["suites"].items():
        hashes = {entry["code_hash"], second["suites"].get(suite, {}).get("code_hash")}
        if len(hashes - {None}) > 1:
            yield f"the code of suite {suite} differs"


def _unfinished(runs: list[_Run]) -> list[_Run]:
    return [run for run in runs if not run.record["finished"]]


def _mismatches(before: list[_Run], after: list[_Run]) -> Iterator[str]:
    """All runs must be from one kind of device, and a side's repeats must measure one thing."""
    first = before[0]
    for run in (*before, *after):
        for field in ("device", "threads"):
            if (theirs := run.record.get(field)) != (ours := first.record.get(field)):
                yield f"{first.folder} has {field} {ours}, and {run.folder} has {theirs}"
    for first, *others in (before, after):
        for run in others:
            for difference in _differences(_measured(first), _measured(run)):
                yield f"{run.folder} is no repeat of {first.folder}: {difference}"


def _measured(run: _Run) -> dict[str, Any]:
    """Its record, less what may differ between repeats."""
    return run.record | {"parameters": run.record["parameters"] | {"seed": None, "device": None}}


def _basis(
    study: str, before: list[_Run], after: list[_Run], gated: pd.DataFrame, tolerance_pct: float
) -> str:
    runs = f"{study}: {len(before)} against {len(after)} runs"
    if len(before) < FEWEST_RUNS:
        return (
            f"{study}: with so few runs, the spread between runs is not known, and drift can pass "
            "for a change. For a gate, give each side a folder of five repeats."
        )
    own = gated[gated["study"] == study]
    reach = (own["high"] / own["ratio"]).dropna() * (1 + tolerance_pct / 100)
    if reach.empty:
        return f"{runs}, and the verdicts allow for the spread between them."
    return (
        f"{runs}, and the verdicts allow for the spread between them. "
        f"A typical row must be {reach.median() - 1:.0%} worse to count, "
        f"and the noisiest {reach.max() - 1:.0%}."
    )
