"""The arguments that several functions share, with a copy from which they can be put back."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import Refused
from .nested import leaves
from .samplers import Work


class Arguments:
    """A tuple or list is positional arguments, a mapping is keywords, and anything else is one.

    Attributes:
        tensors: The tensors among them, by name. An array counts as one, and so does a module's
            state.
    """

    def __init__(self, inputs: Any) -> None:
        if inputs is None:
            raise Refused("make_inputs returned None; it must return the functions' arguments")
        self._inputs = inputs
        self._leaves = leaves(inputs, "input")
        self.tensors = dict(_tensors(self._leaves))
        self._saved = {name: _Saved(tensor) for name, tensor in self.tensors.items()}
        self._changed: dict[str, _Saved] = {}  # by any call so far

    @property
    def device(self) -> torch.device:
        """The one accelerator that holds any of the tensors, or else the CPU."""
        devices = {tensor.device for tensor in self.tensors.values()} - {torch.device("cpu")}
        if len(devices) > 1:
            names = " and ".join(sorted(map(str, devices)))
            raise Refused(f"the inputs are on {names}, and a race runs on one device")
        return devices.pop() if devices else torch.device("cpu")

    @property
    def dtype(self) -> torch.dtype | None:
        """That of the largest tensor, where floating-point ones come before any other."""
        tensors = self.tensors.values()
        largest = max(tensors, key=lambda x: (x.is_floating_point(), x.numel()), default=None)
        return None if largest is None else largest.dtype

    def given_to(self, function: Callable[..., Any]) -> Work:
        """Return work that calls `function` with these arguments."""
        if isinstance(self._inputs, Mapping):
            return functools.partial(function, **self._inputs)
        if isinstance(self._inputs, tuple | list):
            return functools.partial(function, *self._inputs)
        return functools.partial(function, self._inputs)

    def find_changed(self) -> list[str]:
        """Name the tensors that differ from how they were made, and have `restore` undo that."""
        now = leaves(self._inputs, "input")
        is_same = now.keys() == self._leaves.keys() and all(now[k] is self._leaves[k] for k in now)
        if not is_same:
            raise Refused(
                "a function changed a list or dict among its arguments, and only tensors and "
                "arrays can be put back; have it work on a copy"
            )
        changed = {name: saved for name, saved in self._saved.items() if saved.has_changed()}
        self._changed |= changed
        return list(changed)

    def restore(self) -> None:
        """Put back every tensor that has ever been found changed, and drop any gradients."""
        for tensor in self.tensors.values():
            if tensor.requires_grad and tensor.is_leaf:
                tensor.grad = None
        for saved in self._changed.values():
            saved.restore()


class _Saved:
    """A tensor's memory is compared as bytes, since a kernel can write to it unseen by torch."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._view = tensor.detach()  # which keeps its shape if the tensor is reshaped in place
        memory = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        self._memory = memory.set_(tensor.untyped_storage())
        self._copy = self._memory.clone()

    def has_changed(self) -> bool:
        return self._is_reshaped() or not torch.equal(self._memory, self._copy)

    def restore(self) -> None:
        self._memory.copy_(self._copy)
        if self._is_reshaped():
            self._tensor.data = self._view

    def _is_reshaped(self) -> bool:
        now, then = ((x.shape, x.stride(), x.data_ptr()) for x in (self._tensor, self._view))
        return now != then


def _tensors(named: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """The dense tensors among the values. One that is made from an array shares its memory."""
    for name, value in named.items():
        if isinstance(value, torch.nn.Module):
            yield from _tensors(leaves(value.state_dict(keep_vars=True), name))
        elif isinstance(value, np.ndarray) and value.flags.writeable:
            with contextlib.suppress(TypeError, ValueError):  # as for an array of text
                yield name, torch.from_numpy(value)
        # A subclass, such as a quantised weight, may have no memory of its own.
        elif type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided:
            yield name, value
