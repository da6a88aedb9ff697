"""Give the kernels of a CUDA graph's replay the calls that launched them in an eager pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .calls import Call, Timeline
from .events import Span

_MOST_DIFFERENCES = 3000  # the search takes their square in steps


def match_replay(replay: Timeline, eager: Timeline) -> Timeline:
    """Pair the kernels of both by their names and their order. One without a twin stays unknown."""
    launched = [(call, span) for call in eager.calls for span in call.work]
    replayed = sorted(replay.calls, key=lambda call: call.work[0].start)  # each has one kernel
    eager_names = [_identity(span) for _, span in launched]
    replayed_names = [_identity(call.work[0]) for call in replayed]
    pairs = common_subsequence(replayed_names, eager_names)
    twins = {at: launched[eager_at][0] for at, eager_at in pairs}

    calls: list[Call] = []
    copies: dict[Call, Call] = {}
    for at, call in enumerate(replayed):
        twin = twins.get(at)
        if twin is None:
            calls.append(call)
            continue
        if twin not in copies:
            copies[twin] = replace(twin, work=[])
            calls.append(copies[twin])
        copies[twin].work += call.work
    for twin, copy in copies.items():
        if _kernels(copy) < _kernels(twin):  # its FLOPs and bytes are those of all its kernels
            copy.operations = None
    return replace(replay, calls=calls, launches={}, waits=[])


def common_subsequence(a: Sequence[str], b: Sequence[str]) -> list[tuple[int, int]]:
    """Return the positions in both of a longest one, by the greedy search of Myers (1986).

    difflib pairs repeated layers at a wrong offset. Past `_MOST_DIFFERENCES`, nothing is paired.
    """
    # For each diagonal i - j, how far a path has come in `a`, and its pairs as a linked list.
    reached: dict[int, tuple[int, Any]] = {1: (0, None)}
    for differences in range(_MOST_DIFFERENCES + 1):
        for diagonal in range(-differences, differences + 1, 2):
            skipping_b = reached.get(diagonal + 1, (-1, None))
            before, its_pairs = reached.get(diagonal - 1, (-2, None))
            i, pairs = skipping_b if skipping_b[0] > before else (before + 1, its_pairs)
            while i < len(a) and i - diagonal < len(b) and a[i] == b[i - diagonal]:
                pairs = (i, i - diagonal), pairs
                i += 1
            if i >= len(a) and i - diagonal >= len(b):
                return _unlinked(pairs)
            reached[diagonal] = i, pairs
    return []


def _unlinked(pairs: Any) -> list[tuple[int, int]]:
    found = []
    while pairs:
        pair, pairs = pairs
        found.append(pair)
    return found[::-1]


def _identity(span: Span) -> str:
    """In a graph, the driver does a small copy or fill by a kernel, such as `memcpy32_post`."""
    name = span.name.lower()
    return name[:6] if name.startswith(("memcpy", "memset")) else span.name


def _kernels(call: Call) -> int:
    return sum(_identity(span) not in ("memcpy", "memset") for span in call.work)
