"""One finding, and the sums and words that findings are made of."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ....report import significant
from ...counting import Operation
from ..calls import Call

_MOST_NAMED = 3  # modules in a sentence


@dataclass(frozen=True)
class Finding:
    """One thing to do. It prints as its `text`.

    Attributes:
        kind: `fuse`, `graph`, `wait`, `stall`, `shape`, `precision`, `attention`, `optimizer`,
            `communication` or `kernel`.
        saving_us: The time that it could save, if it alone were done.
        text: What to do and why, in sentences.
        modules: The modules that it is about, with the one that would save most first.
    """

    kind: str
    saving_us: float
    text: str
    modules: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self.text


def duration(us: float) -> str:
    """Write a time in the unit that suits it."""
    scale, unit = (1e6, "s") if us >= 1e6 else (1e3, "ms") if us >= 1e3 else (1, "µs")
    return f"{significant(us / scale)} {unit}"


def operations_of(calls: Iterable[Call]) -> list[Operation]:
    return [operation for call in calls for operation in call.operations or ()]


def bytes_of(operations: Iterable[Operation]) -> float:
    return sum(operation.bytes or 0 for operation in operations)


def time_of(calls: Iterable[Call]) -> float:
    return sum(call.time_us for call in calls)


def ranked_modules(savings: Iterable[tuple[str | None, float]]) -> tuple[str, ...]:
    totals: dict[str, float] = defaultdict(float)
    for module, saving in savings:
        if module:
            totals[module] += saving
    return tuple(sorted(totals, key=lambda module: -totals[module]))


def where(modules: Sequence[str], kind: str | None = None) -> str:
    if not modules:
        return "outside any known module"
    named = ", ".join(modules[:_MOST_NAMED])
    if len(modules) > _MOST_NAMED:
        named += f" and {len(modules) - _MOST_NAMED} more"
    return f"in {kind} ({named})" if kind and kind != named else f"in {named}"


def some(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")
