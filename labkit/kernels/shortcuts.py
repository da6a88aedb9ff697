"""Repeat a call's allocations and launches, and skip the checks and the planning that led to them.

Those depend only on the call's *signature*: the layouts of its tensors, and the values of its other
arguments. They take the host longer than the launches do. So the first call of each signature is
recorded, and later ones follow that record with their own tensors. A record holds no tensor.

A function is recorded through `empty` and `launcher.launch`. If it makes a tensor in another way,
such as a contiguous copy, the record is dropped, and the function runs in full every time.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
Result = TypeVar("Result")
Start = Callable[[Sequence[Tensor | None]], None]  # launches one kernel on the tensors given

_MOST_SHORTCUTS = 4096
_NONE = 0  # the place of None, which a launch gets for a tensor that is absent


class _Shortcut(NamedTuple):
    """A tensor is named by its place in a list: None, the arguments, and then what is allocated."""

    gpu: int | None  # its index, or None on a CPU
    allocations: list[Callable[[], Tensor]]
    launches: list[tuple[Start, Callable[[list[Any]], Any]]]  # with what picks their tensors
    result: int | list[int]  # one tensor, or a tuple of them

    def follow(self, arguments: Sequence[Any]) -> Any:
        gpu, allocations, launches, result = self
        if gpu is not None and gpu != torch.cuda.current_device():  # cheaper than any context
            with torch.cuda.device(gpu):
                return self.follow(arguments)
        found = [None, *arguments, *map(operator.call, allocations)]
        for start, pick in launches:
            start(pick(found))
        if isinstance(result, int):
            return found[result]
        return tuple(found[place] for place in result)


class _Recording:
    def __init__(self) -> None:
        self.allocated: list[Tensor] = []
        self.launches: list[tuple[Start, Sequence[Tensor | None]]] = []
        self.reads_values = False

    def shortcut(self, arguments: Sequence[Any], result: Any) -> _Shortcut | None:
        """Return the way to repeat the call, or None if the record lacks some of what it did."""
        if self.reads_values or not self.launches or not self.allocated:
            return None
        if any(type(x) is not Tensor for x in self.allocated):  # `follow` makes no subclass
            return None
        found = [None, *arguments, *self.allocated]
        places = {id(x): place for place, x in enumerate(found) if isinstance(x, Tensor)}
        results = result if isinstance(result, tuple) else (result,)
        used = {id(x) for _, tensors in self.launches for x in tensors if x is not None}
        # A tensor that no kernel got may have been read on the host, as a flag is.
        if used != places.keys() or not used.issuperset(map(id, results)):
            return None

        def places_of(tensors: Sequence[Tensor | None]) -> list[int]:
            return [_NONE if x is None else places[id(x)] for x in tensors]

        def picker_of(tensors: Sequence[Tensor | None]) -> Callable[[list[Any]], Any]:
            return operator.itemgetter(*places_of(tensors))

        return _Shortcut(
            gpu=self.allocated[0].device.index,
            allocations=[_allocation(x) for x in self.allocated],
            launches=[(start, picker_of(tensors)) for start, tensors in self.launches],
            result=places_of(result) if isinstance(result, tuple) else places[id(result)],
        )


_recording: ContextVar[_Recording | None] = ContextVar("recording", default=None)
known: dict[tuple[Any, ...], _Shortcut] = {}  # by function and signature


def with_shortcuts(function: Callable[P, Result]) -> Callable[P, Result]:
    """Decorate a function that has no backward pass, and returns a tensor or a tuple of them."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Result:
        # A dispatch mode, such as a counter of memory, would not see a shortcut's allocations.
        if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
            return function(*args, **kwargs)
        arguments = (*args, *kwargs.values())
        try:
            key = (function, *kwargs, *map(_signature, arguments))
        except RuntimeError:  # a tensor has no address, as under `torch.vmap`
            return function(*args, **kwargs)
        if shortcut := known.get(key):
            return shortcut.follow(arguments)  # type: ignore[no-any-return]

        # One tensor may be given twice. A new view for each argument keeps their places apart.
        views: list[Any] = [x.detach() if isinstance(x, Tensor) else x for x in arguments]
        named = dict(zip(kwargs, views[len(args) :], strict=True))
        recording = _Recording()
        before = _recording.set(recording)
        try:
            result = function(*views[: len(args)], **named)
        finally:
            _recording.reset(before)
        if shortcut := recording.shortcut(views, result):
            if len(known) >= _MOST_SHORTCUTS:
                known.clear()
            known[key] = shortcut
        return result

    return call


def _allocation(like: Tensor) -> Callable[[], Tensor]:
    """Allocate on the current device as Inductor's code does, in half of `torch.empty`'s time."""
    allocate = getattr(torch._C._dynamo.guards, f"_empty_strided_{like.device.type}")
    return functools.partial(allocate, tuple(like.shape), like.stride(), like.dtype)


def _signature(x: Any) -> tuple[Any, ...]:
    if isinstance(x, Tensor):  # Triton compiles apart for tensors that start on 16 bytes
        return type(x), x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16
    return (repr(x),)  # which tells 1 from 1.0 and True, and takes a list


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_empty`, in a way that can be repeated."""
    made = like.new_empty(shape, dtype=dtype)
    if recording := _recording.get():
        recording.allocated.append(made)
    return made


def note_launch(start: Start, tensors: Sequence[Tensor | None]) -> None:
    if recording := _recording.get():
        recording.launches.append((start, tensors))


def note_reading() -> None:
    """Say that the call reads a tensor's values on the host, so that it gets no shortcut."""
    if recording := _recording.get():
        recording.reads_values = True
