"""Count the FLOPs and bytes of any torch code, by running it once."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nested._internal.nested_tensor import NestedTensor
from torch.nn.attention.bias import CausalBias, CausalVariant
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import _StopRecomputationError

from ...bench.memory import running_eagerly
from ...errors import warn
from .formulas import (
    attention,
    attention_backward,
    describe,
    is_composite,
    moves_nothing,
    operator_name,
)
from .kernel_formulas import KERNEL_FORMULAS
from .location import Location, ModuleNames
from .operation import Count, Operation, all_dense, operands
from .watching import replaced, watching_triton, watching_unseen

Formulas = Mapping[str, Callable[..., tuple[float, float]]]
_ATTENTION = "labkit.attention"  # in the metadata of autograd's nodes
_MAY_CALL_SDPA = (
    F.multi_head_attention_forward,
    Tensor.backward,  # for a checkpoint, like the next two
    torch.autograd.backward,
    torch.autograd.grad,
)


def count(
    work: Callable[..., Any], /, *args: Any, formulas: Formulas | None = None, **kwargs: Any
) -> Count:
    """Run `work(*args, **kwargs)` once, and list its operations with their FLOPs and bytes.

    It works on the meta device, so a model need not fit in memory.

    Args:
        work: A module or a function.
        formulas: Maps the name of a Triton kernel or custom operator to a function that takes its
            arguments and returns its FLOPs and bytes. One that has no formula is listed in the
            result's `missing`, with a warning.
    """
    owner = getattr(work, "__self__", work)  # of a method, such as `model.generate`
    names = ModuleNames(owner if isinstance(owner, torch.nn.Module) else None)
    found = list_operations(lambda: work(*args, **kwargs), names, formulas or {})
    if found.missing:
        missing = ", ".join(sorted(found.missing))
        warn(f"the count is incomplete: there is no formula for {missing}", stacklevel=2)
    return found


def list_operations(work: Callable[[], Any], names: ModuleNames, formulas: Formulas) -> Count:
    """As `count`, without its warning. `names` learns of every module that runs."""
    location = Location(names)
    counter = _Operators(location, formulas)
    with (
        running_eagerly(),
        location.following(),
        watching_triton(counter.add_kernel),
        watching_unseen(counter.found.unseen),
        _Attention(counter),
        counter,
    ):
        work()
    return counter.found


class _Operators(TorchDispatchMode):
    """Counts each operator that passes torch's dispatcher."""

    supports_higher_order_operators = True

    def __init__(self, location: Location, formulas: Formulas) -> None:
        super().__init__()
        self.found = Count()
        self.location = location
        self.formulas = formulas
        self.inside = False  # of something that is counted as a whole
        self._differentiated: set[tuple[int, int]] = set()  # the backward pass, and the attention

    def as_one(self) -> contextlib.AbstractContextManager[None]:
        """What runs inside is counted as a whole, and so not again in its parts."""
        return replaced(self, "inside", True)

    def add(self, operation: Operation) -> None:
        module, phase = self.location.now()
        self.found.operations.append(replace(operation, module=module, phase=phase))

    def add_opaque(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Count something that only the caller's `formulas` can know."""
        formula = self.formulas.get(name)
        flops, traffic = formula(*args, **kwargs) if formula else (None, None)
        self.add(Operation(name, operands((args, kwargs)), (), flops, traffic))

    def add_kernel(self, kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if self.inside:
            return
        name = kernel.fn.__name__
        formula = KERNEL_FORMULAS.get(f"{kernel.fn.__module__}.{name}")
        if formula is None or name in self.formulas:
            self.add_opaque(name, args, kwargs)
        else:
            given = dict(zip(kernel.arg_names, args, strict=False)) | dict(kwargs)
            self.add(Operation(name, operands(given), (), *formula(SimpleNamespace(**given))))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if NestedTensor in types:  # it turns the call into calls on dense tensors, which come back
            return NotImplemented
        if self.inside or func.namespace in ("profiler", "prim") or self._in_attention_backward():
            return func(*args, **kwargs)
        is_higher_order = isinstance(func, torch._ops.HigherOrderOperator)
        name = func.name() if is_higher_order else operator_name(func)
        is_opaque = is_higher_order or name in self.formulas
        if not is_opaque and is_composite(func) and all_dense((args, kwargs)):
            # In inference mode, `linear` and the like arrive whole.
            with self:
                return func.decompose(*args, **kwargs)
        with self.as_one():
            out = func(*args, **kwargs)
        if is_opaque:
            self.add_opaque(name, args, kwargs)
        elif not moves_nothing(func):
            self.add(describe(func, args, kwargs, out))
        return out

    def _in_attention_backward(self) -> bool:
        """Whether autograd is in a node that SDPA made. The first such node counts for them all."""
        node: Any = torch._C._current_autograd_node()
        if node is None or torch.is_grad_enabled():  # a checkpoint recomputes with gradients on
            return False
        forward = node.metadata.get(_ATTENTION)
        if forward is None:
            return False
        key = torch._C._current_graph_task_id(), id(forward)
        if key not in self._differentiated:
            self._differentiated.add(key)
            self.add(attention_backward(forward))
        return True


class _Attention(TorchFunctionMode):
    """Counts SDPA where it is called, so that every backend gives the same figures."""

    def __init__(self, counter: _Operators) -> None:
        super().__init__()
        self.counter = counter

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is scaled_dot_product_attention:
            return self._attend(*args, **kwargs)
        if func in _MAY_CALL_SDPA:  # this mode is off inside them
            with replaced(F, "scaled_dot_product_attention", self._attend):
                return func(*args, **kwargs)
        return func(*args, **kwargs)

    def _attend(self, *args: Any, **kwargs: Any) -> Any:
        names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
        given = dict(zip(names, args, strict=False)) | kwargs
        q, k, v = (_autocast(given.pop(name)) for name in names[:3])
        first_node = torch.autograd._get_sequence_nr()
        try:
            with self.counter.as_one():
                out = _sdpa(q, k, v, given)
        except _StopRecomputationError:  # a checkpoint has what it needs, and wants no result
            self.counter.add(_described(q, k, v, given, out=q))
            raise
        operation = _described(q, k, v, given, out)
        self.counter.add(operation)
        if operation.flops is not None:
            _mark_nodes(out, first_node, operation)
        return out


def _autocast(x: Tensor) -> Tensor:
    """Do the cast that SDPA would do under autocast, so that it is counted."""
    kind = x.device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return x.to(torch.get_autocast_dtype(kind)) if is_on and x.dtype != torch.float64 else x


def _sdpa(q: Tensor, k: Tensor, v: Tensor, options: Mapping[str, Any]) -> Tensor:
    with replaced(F, "scaled_dot_product_attention", scaled_dot_product_attention):
        out = scaled_dot_product_attention(q, k, v, **options)
    if q.is_meta and out.shape == q.shape:  # a fused kernel's result is laid out like q
        return torch.empty_like(q).copy_(out)
    return out


def _described(
    q: Tensor, k: Tensor, v: Tensor, options: Mapping[str, Any], out: Tensor
) -> Operation:
    if not all_dense(q):
        return Operation("attention of nested tensors", (), (), None, None)
    mask = options.get("attn_mask")
    if isinstance(mask, CausalBias):  # it is a rule, and has no bytes
        lower_right = mask.variant == CausalVariant.LOWER_RIGHT
        return attention(q, k, v, None, out, causal=True, lower_right=lower_right)
    return attention(q, k, v, mask, out, causal=options.get("is_causal", False))


def _mark_nodes(out: Tensor, first_node: int, operation: Operation) -> None:
    """Mark the nodes of autograd that made `out`, back to the one with the number `first_node`."""
    made_here = range(first_node, torch.autograd._get_sequence_nr())
    waiting: list[Any] = [torch.func.debug_unwrap(out).grad_fn]
    while waiting:
        node = waiting.pop()
        if (
            node is not None
            and node._sequence_nr() in made_here
            and _ATTENTION not in node.metadata
        ):
            node.metadata[_ATTENTION] = operation
            waiting += [earlier for earlier, _ in node.next_functions]
