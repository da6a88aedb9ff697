"""Count an operator that a trace recorded, by calling it again on the meta device."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..counting.formulas import attention, describe
from ..counting.operation import Operation

SDPA = "aten::scaled_dot_product_attention"
Shape = tuple[int, ...]
_DTYPES = {
    "float": torch.float32, "double": torch.float64, "bool": torch.bool,
    "c10::Half": torch.float16, "c10::BFloat16": torch.bfloat16,
    "c10::Float8_e4m3fn": torch.float8_e4m3fn, "c10::Float8_e5m2": torch.float8_e5m2,
    "c10::Float8_e4m3fnuz": torch.float8_e4m3fnuz, "c10::Float8_e5m2fnuz": torch.float8_e5m2fnuz,
    "c10::complex<float>": torch.complex64, "c10::complex<double>": torch.complex128,
    "long int": torch.int64, "long": torch.int64, "long long": torch.int64, "int": torch.int32,
    "short int": torch.int16, "signed char": torch.int8, "unsigned char": torch.uint8,
}  # fmt: skip


class Argument(NamedTuple):
    """One argument of an operator, as the profiler recorded it."""

    kind: str  # a dtype's name in C++, Scalar, ScalarList or TensorList. It is empty for the rest
    shapes: tuple[Shape, ...]  # of a tensor, or of each one in a list
    stride: Shape | None
    value: str

    @property
    def dtype(self) -> torch.dtype | None:
        return _DTYPES.get(self.kind)


@functools.lru_cache(maxsize=2**16)
def arguments(inputs: str | None) -> tuple[Argument, ...]:
    """Unpack a span's `inputs`. A record that makes no sense has no arguments."""
    try:
        kinds, dims, strides, values = json.loads(inputs or "")
        found = []
        for at, kind in enumerate(kinds):
            listed = dims[at] if kind == "TensorList" else [dims[at]] if kind in _DTYPES else []
            shapes = tuple(tuple(map(int, shape)) for shape in listed)
            stride = tuple(map(int, strides[at])) if strides and kind in _DTYPES else None
            found.append(Argument(str(kind), shapes, stride, str(values[at]) if values else ""))
        return tuple(found)
    except (ValueError, TypeError, LookupError, OverflowError):
        return ()


@functools.lru_cache(maxsize=2**16)
def overload(name: str, inputs: str | None) -> Any:
    """Return the form of an aten operator that takes these arguments, or None."""
    namespace, _, short = name.partition("::")
    packet = getattr(torch.ops.aten, short, None) if namespace == "aten" else None
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return None
    given = arguments(inputs)
    forms = [getattr(packet, form) for form in packet.overloads()]
    forms = [op for op in forms if torch._C._dispatch_has_kernel(op.name())]
    for op in forms:
        wanted = op._schema.arguments
        if len(wanted) == len(given) and all(map(_suits, given, wanted)):
            return op
    return forms[0] if len(forms) == 1 else None  # another version of torch may have recorded it


def replay(name: str, inputs: str | None, dtypes: Mapping[Shape, set[Any]]) -> Operation | None:
    """Count one call, or return None if the trace has too little of its arguments.

    The profiler records no dtype for a list's tensors. `dtypes` has those seen with each shape.
    """
    op = overload(name, inputs)
    if op is None or not arguments(inputs):
        return None
    try:
        pairs = zip(op._schema.arguments, arguments(inputs), strict=False)
        given = {wanted.name: _rebuilt(wanted, argument, dtypes) for wanted, argument in pairs}
        if name == SDPA:
            q, k, v = given["query"], given["key"], given["value"]
            out = q.new_empty(*q.shape[:-1], v.shape[-1])
            return _anonymous(attention(q, k, v, given["attn_mask"], out, given["is_causal"]))
        by_keyword = {a.name for a in op._schema.arguments if a.kwarg_only}
        args = [value for key, value in given.items() if key not in by_keyword]
        kwargs = {key: value for key, value in given.items() if key in by_keyword}
        # An attention's backward pass is counted from its inputs, and need not run.
        out = None if "attention" in name and "backward" in name else op(*args, **kwargs)
        return _anonymous(describe(op, args, kwargs, out))
    except Exception:  # each operator has its own way to refuse arguments, or the meta device
        return None


def _anonymous(operation: Operation) -> Operation:
    """A trace does not say which tensors are the same."""
    inputs = tuple(replace(x, storage=None) for x in operation.inputs)
    outputs = tuple(replace(x, storage=None) for x in operation.outputs)
    return replace(operation, inputs=inputs, outputs=outputs)


def _suits(argument: Argument, wanted: Any) -> bool:
    kind = str(wanted.type)
    if argument.dtype:
        return kind in ("Tensor", "Optional[Tensor]")
    if argument.kind == "TensorList":
        return kind == "List[Tensor]"
    if argument.kind == "ScalarList":
        return "List[" in kind and "Tensor" not in kind
    if argument.kind == "Scalar":
        return "List[" not in kind and "Tensor" not in kind and kind != "str"
    return kind not in ("number", "int", "float", "bool", "List[Tensor]")


def _rebuilt(wanted: Any, argument: Argument, dtypes: Mapping[Shape, set[Any]]) -> Any:
    if argument.dtype and wanted.is_out:  # an operator resizes an empty one without a warning
        return _meta((0,), None, argument.dtype)
    if argument.dtype:
        return _meta(argument.shapes[0], argument.stride, argument.dtype)
    if argument.kind == "TensorList":
        (dtype,) = set.intersection(*(dtypes[x] for x in argument.shapes if x in dtypes))
        return [_meta(shape, None, dtype) for shape in argument.shapes]
    if wanted.name == "device":
        return torch.device("meta")
    if wanted.name == "pin_memory":
        return None
    if argument.value:
        return _literal(argument.value)
    sets_a_size = wanted.name in ("start", "end", "step")
    if argument.kind == "Scalar" and str(wanted.type) in ("number", "float") and not sets_a_size:
        return 1  # older traces have no values, and a factor changes no count
    if argument.kind:
        raise ValueError(f"{wanted.name} was not recorded")
    return wanted.default_value


def _meta(shape: Shape, stride: Shape | None, dtype: torch.dtype) -> Tensor:
    if stride is None or len(stride) != len(shape):
        return torch.empty(shape, dtype=dtype, device="meta")
    return torch.empty_strided(shape, stride, dtype=dtype, device="meta")


def _literal(text: str) -> Any:
    """Read a number, a boolean or a list of them, as C++ printed it."""
    if text.startswith("["):
        return [_literal(item.strip()) for item in text[1:-1].split(",") if item.strip()]
    if text in ("True", "False"):
        return text == "True"
    return int(text) if text.removeprefix("-").isdecimal() else float(text)
