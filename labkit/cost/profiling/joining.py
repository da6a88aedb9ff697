"""Give each call its operations: from `count` where it saw the same, else from the shapes."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ..counting import Count, Operation
from ..counting.formulas import attention_backward, is_composite, moves_nothing
from .calls import Call, Timeline
from .events import Span
from .replay import SDPA, Shape, arguments, overload, replay

_PRODUCTS = {f"aten::{x}" for x in ("dot", "mv", "addmv", "mm", "addmm", "bmm", "baddbmm")}


def join_operations(timeline: Timeline, counts: tuple[Count, Count] | None = None) -> None:
    """Set `operations` of each call of which every part has a formula.

    `counts` are of two other runs of the same work, before and after the traced one. They know
    what a trace leaves out, such as the arguments of a Triton kernel.
    """
    parts = {call: list(_parts(call)) for call in timeline.calls}
    every_part = [(call, part) for call, own in parts.items() for part in own]
    paired = _pair(every_part, *counts) if counts else {}
    dtypes = _dtypes_by_shape(call.span for call in timeline.calls if call.span)
    replayed = functools.cache(functools.partial(replay, dtypes=dtypes))
    for call, own in parts.items():
        found = [paired.get(part) or replayed(part.name, part.inputs) for part in own]
        known = [x for x in found if x is not None and x.flops is not None]
        is_view = not own and not timeline.on_gpu and call.span and call.span.inputs
        if is_view or (own and len(known) == len(own)):
            call.operations = known
    timeline.calls = _merged(timeline.calls)


def input_shapes(span: Span | None) -> Iterator[Shape]:
    for argument in arguments(span.inputs if span else None):
        yield from argument.shapes


def _pair(parts: Iterable[tuple[Call, Span]], before: Count, after: Count) -> dict[Span, Operation]:
    """Pair the calls of each operator in order, if all three runs have as many.

    Work can differ from run to run. So a pair needs the same shapes in both counts and the trace.
    """
    traced = defaultdict(list)
    for call, part in parts:
        name = part.name.removeprefix("aten::") if call.span else call.operator
        traced[name].append(part)
    first, second = _by_operator(before), _by_operator(after)
    paired = {}
    for name, own in traced.items():
        if len(own) == len(first[name]) == len(second[name]):
            for part, earlier, later in zip(own, first[name], second[name], strict=True):
                if earlier.inputs == later.inputs and _has_shapes_of(later, part):
                    paired[part] = later
    return paired


def _by_operator(count: Count) -> dict[str, list[Operation]]:
    found = defaultdict(list)
    for operation in count.operations:
        found[operation.operator].append(operation)
    return found


def _has_shapes_of(operation: Operation, part: Span) -> bool:
    """A number that Python passed is a tensor without a shape in the trace, and none in a count."""
    recorded = Counter(shape for shape in input_shapes(part) if shape)
    return recorded <= Counter(x.shape for x in operation.inputs)


def _merged(calls: Sequence[Call]) -> list[Call]:
    """Make one call of those that one formula covers.

    Those are the operators inside a custom one, and the backward pass of SDPA's math kernel.
    """
    kept = []
    backward_of: dict[Call, Call] = {}
    for call in calls:
        outer, forward = call.place.call, call.place.forward
        if outer and outer.operations and not outer.is_aten:
            outer.work += call.work
        elif forward and forward.operations and forward.used_math_attention:
            if forward not in backward_of:
                whole = [attention_backward(x) for x in forward.operations if x.flops]
                name = f"{forward.operator}_backward"
                backward_of[forward] = Call(name, call.place, forward.span, operations=whole)
                kept.append(backward_of[forward])
            backward_of[forward].work += call.work
        else:
            kept.append(call)
    return kept


def _parts(call: Call) -> Iterator[Span]:
    """Yield the events that `count` would list for this call."""
    if call.span is None:
        yield call.work[0]
    elif call.is_aten:
        yield from _primitives(call.span)
    else:
        yield call.span


def _primitives(span: Span) -> Iterator[Span]:
    op = overload(span.name, span.inputs)
    is_wrapper = op is not None and is_composite(op) and span.name != SDPA
    if is_wrapper or _is_redone_inside(span):
        for child in span.children or ():
            yield from _primitives(child)
    elif op is None or not moves_nothing(op):
        yield span


def _is_redone_inside(span: Span) -> bool:
    """Under autocast and `vmap`, an operator's own record has not the tensors that it ran on."""
    if _calls_itself(span):
        return True
    if span.name == SDPA:
        cores = (x for x in span.descendants() if "_scaled_dot" in x.name or x.name == "aten::bmm")
        return any(map(_calls_itself, cores))
    if span.name in _PRODUCTS:
        return any(x.name in ("aten::mm", "aten::bmm") for x in span.descendants())
    return False


def _calls_itself(span: Span) -> bool:
    return any(child.name == span.name for child in span.children or ())


def _dtypes_by_shape(spans: Iterable[Span]) -> dict[Shape, set[Any]]:
    signatures = {x.inputs for span in spans for x in (span, *span.descendants())}
    found = defaultdict(set)
    for inputs in signatures:
        for argument in arguments(inputs):
            if argument.dtype:
                found[argument.shapes[0]].add(argument.dtype)
    return dict(found)
