"""Give the kernels of a CUDA graph's replay the calls that launched them in an eager pass."""

from __future__ import annotations

import difflib
from dataclasses import replace

from .calls import Call, Timeline
from .events import Span


def match_replay(replay: Timeline, eager: Timeline) -> Timeline:
    """Pair the kernels of both by their names and their order. One without a twin stays unknown."""
    launched = [(call, span) for call in eager.calls for span in call.work]
    replayed = sorted(replay.calls, key=lambda call: call.work[0].start)  # each has one kernel
    theirs = [_identity(span) for _, span in launched]
    ours = [_identity(call.work[0]) for call in replayed]
    twins = {}
    for first, first_twin, size in _matching_blocks(ours, theirs):
        for offset in range(size):
            twins[first + offset] = launched[first_twin + offset][0]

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


def _matching_blocks(ours: list[str], theirs: list[str]) -> list[tuple[int, int, int]]:
    if ours == theirs:  # the usual case, in which the search below is at its slowest
        return [(0, 0, len(ours))]
    return list(difflib.SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks())


def _identity(span: Span) -> str:
    """In a graph, the driver does a small copy or fill by a kernel, such as `memcpy32_post`."""
    name = span.name.lower()
    return name[:6] if name.startswith(("memcpy", "memset")) else span.name


def _kernels(call: Call) -> int:
    return sum(_identity(span) not in ("memcpy", "memset") for span in call.work)
