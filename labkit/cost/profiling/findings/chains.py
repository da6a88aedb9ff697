"""Find the runs of pointwise operators that one kernel could do, and what it would move."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections import Counter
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
    """Estimate the traffic of one kernel: what the chain reads from outside, and what it leaves."""
    if all(x.storage is not None for operation in operations for x in operation.inputs):
        return _by_identity(operations)
    return _by_size(operations)


def _by_identity(operations: Sequence[Operation]) -> int:
    """A result that the chain itself reads is taken to be needed nowhere else."""
    read: dict[object, int] = {}
    written: dict[int | None, int] = {}
    inputs, results = set(), set()  # the storages that came from outside, and those made here
    for operation in operations:
        for x in operation.inputs:
            if x.storage in results:
                written.pop(x.storage, None)
            else:
                inputs.add(x.storage)
                read[x.storage, x.offset] = max(x.bytes, read.get((x.storage, x.offset), 0))
        for x in operation.outputs:
            written[x.storage] = x.bytes
            if x.storage not in inputs or not operation.operator.endswith("_"):
                results.add(x.storage)
    return sum(read.values()) + sum(written.values())


def _by_size(operations: Sequence[Operation]) -> int:
    """A trace does not tell tensors apart. So each result feeds the next input of its size, once.

    An operator that repeats is taken for a loop over tensors, and one in place for an update.
    """
    total = 0
    unread: Counter[object] = Counter()
    for previous, operation in itertools.pairwise([None, *operations]):
        assert operation is not None
        is_fed = False
        for x in operation.inputs:
            if unread[_size(x)] and operation != previous:
                unread[_size(x)] -= 1
                total -= x.bytes  # it was never written
                is_fed = True
            else:
                total += x.bytes
        total += sum(x.bytes for x in operation.outputs)
        if is_fed or not operation.operator.endswith("_"):
            unread.update(map(_size, operation.outputs))
    return total


def _size(operand: Operand) -> tuple[int, torch.dtype]:
    return math.prod(operand.shape), operand.dtype


@functools.cache
def _is_pointwise(operator: str) -> bool:
    if _ALSO_FUSED.fullmatch(operator):
        return True
    packet = getattr(torch.ops.aten, operator, None)
    forms = [getattr(packet, form) for form in packet.overloads()] if packet else []
    return any(torch.Tag.pointwise in form.tags for form in forms)
