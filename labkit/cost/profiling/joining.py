"""Give each call its operations: from `count` where it saw the same, else from the shapes."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ..counting import Operation
from ..counting.formulas import is_composite, moves_nothing
from .calls import Call, Timeline
from .events import Span
from .replay import SDPA, Shape, arguments, overload, replay


def join_operations(timeline: Timeline, counted: Iterable[Operation] = ()) -> None:
    """Set `operations` of each call of which every part has a formula.

    `counted` is from another run of the same work. It knows what a trace leaves out, such as the
    arguments of a Triton kernel. Calls of one operator on one shape are paired in order, and only
    if both runs have as many.
    """
    parts = {call: list(_parts(call)) for call in timeline.calls}
    in_trace = defaultdict(list)
    for call, own in parts.items():
        for part in own:
            in_trace[_key_of_part(call, part)].append(part)
    in_count = defaultdict(list)
    for operation in counted:
        in_count[_key_of_operation(operation)].append(operation)
    paired: dict[Span, Operation] = {}
    for key, operations in in_count.items():
        if len(operations) == len(in_trace[key]):
            paired.update(zip(in_trace[key], operations, strict=True))

    dtypes = _dtypes_by_shape({part.inputs for own in parts.values() for part in own})
    replayed = functools.cache(functools.partial(replay, dtypes=dtypes))
    for call, own in parts.items():
        found = [paired.get(part) or replayed(part.name, part.inputs) for part in own]
        known = [x for x in found if x is not None and x.flops is not None]
        if len(known) == len(found) and _has_shapes_or_parts(call, own):
            call.operations = known
    _absorb_inner_calls(timeline)


def input_shapes(span: Span | None) -> Iterator[Shape]:
    for argument in arguments(span.inputs if span else None):
        yield from argument.shapes


def _absorb_inner_calls(timeline: Timeline) -> None:
    """The formula of a custom operator covers the operators that it calls."""
    kept = []
    for call in timeline.calls:
        outer = call.place.call
        if outer and outer.operations and not outer.is_aten:
            outer.work += call.work
        else:
            kept.append(call)
    timeline.calls = kept


def _has_shapes_or_parts(call: Call, parts: Sequence[Span]) -> bool:
    """A view has no parts, and moves nothing. Without shapes, that cannot be told."""
    return bool(parts) or (call.span is not None and call.span.inputs is not None)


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
    children = span.children or []
    calls_itself = any(child.name == span.name for child in children)  # as under autocast
    if calls_itself or (op is not None and is_composite(op) and span.name != SDPA):
        for child in children:
            yield from _primitives(child)
    elif op is None or not moves_nothing(op):
        yield span


def _key_of_part(call: Call, part: Span) -> tuple[Any, ...]:
    name = "attention" if part.name == SDPA else part.name.removeprefix("aten::")
    shape = next(input_shapes(part), None) if call.is_aten else None
    return name, shape


def _key_of_operation(operation: Operation) -> tuple[Any, ...]:
    is_opaque = not operation.outputs or "::" in operation.operator
    shape = operation.inputs[0].shape if operation.inputs and not is_opaque else None
    return operation.operator, shape


def _dtypes_by_shape(signatures: Iterable[str | None]) -> dict[Shape, set[Any]]:
    found = defaultdict(set)
    for inputs in signatures:
        for argument in arguments(inputs):
            if argument.dtype:
                found[argument.shapes[0]].add(argument.dtype)
    return dict(found)
