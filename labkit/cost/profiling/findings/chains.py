"""Find the runs of pointwise operators that one kernel could do, and what it would move."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence

import torch

from ...counting import Operand, Operation
from ..calls import Call

# A compiler fuses these too, though torch does not tag them as pointwise.
_ALSO_FUSED = re.compile(
    r"_to_copy|copy_|clone|cat|fill_|zero_|(zeros|ones|full)(_like)?|masked_fill_?|constant_pad_nd"
    r"|mean|sum|amax|amin|var(_mean)?|linalg_vector_norm|_(safe_|log_)?softmax(_backward_data)?"
    r"|(gelu|silu|threshold|slice|select|nll_loss)_backward|gelu|nll_loss_forward"
    r"|native_(dropout|layer_norm)(_backward)?|bernoulli_|repeat|_foreach_.*"
)


def pointwise_chains(calls: Iterable[Call]) -> Iterator[list[Call]]:
    """Yield each run of two or more such calls that follow one another in one module."""
    working = (call for call in calls if call.operations != [])  # a view breaks no chain

    def stretch(call: Call) -> tuple[object, ...]:
        return is_fusable(call), call.place.module, call.place.phase

    for (fusable, *_), run in itertools.groupby(working, stretch):
        chain = list(run)
        if fusable and len(chain) > 1:
            yield chain


def is_fusable(call: Call) -> bool:
    if not call.operations or any(span.name.startswith("Memcpy HtoD") for span in call.work):
        return False
    return all(_is_pointwise(operation.operator) for operation in call.operations)


def fused_bytes(operations: Sequence[Operation]) -> int:
    """Estimate the traffic of one kernel: what the chain reads from outside, and what it leaves.

    A trace does not tell one tensor from another, so those of one size and dtype count as one.
    """
    read: dict[object, int] = {}
    unread: dict[object, int] = {}
    made = set()
    for operation in operations:
        for operand in operation.inputs:
            if _size(operand) in made:
                unread.pop(_size(operand), None)
            else:
                read[_size(operand)] = operand.bytes
        for operand in operation.outputs:
            made.add(_size(operand))
            unread[_size(operand)] = operand.bytes
    return sum(read.values()) + sum(unread.values())


def _size(operand: Operand) -> tuple[int, torch.dtype]:
    return math.prod(operand.shape), operand.dtype


@functools.cache
def _is_pointwise(operator: str) -> bool:
    if _ALSO_FUSED.fullmatch(operator):
        return True
    packet = getattr(torch.ops.aten, operator, None)
    forms = [getattr(packet, form) for form in packet.overloads()] if packet else []
    return any(torch.Tag.pointwise in form.tags for form in forms)
