"""FLOPs and least traffic of one torch operator. A multiply-add is two FLOPs."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from .operation import Operation, all_dense, dense_tensors, operands

Arguments = Mapping[str, Any]  # by their names in the operator's schema

# These match the names of aten's operators. The first finds those that may multiply matrices, such
# as `_int_mm` and `linalg_inv_ex`, but not `cummax` or `upsample_bilinear2d`.
_PRODUCTS = re.compile(
    r"mm(_|$)|matmul|conv(?!ert)|attention|transformer|rnn|(lstm|gru)(?!_cell)|linalg_(?!vector)"
    r"|fft|[cp]dist|euclidean|linear(?![123]d)|solve|cholesky|inverse|ormqr|geqrf"
)
_NO_TRAFFIC = re.compile(
    r"(new_)?empty.*|_unsafe_view|_reshape_alias|lift_fresh|resize_|set_|_local_scalar_dense"
    r"|record_stream|_assert_.*|is_(pinned|same_size)"
)
_WRITES_ONLY = re.compile(
    r"new_(zeros|ones|full)|.*_like|(copy|fill|zero|normal|uniform|bernoulli|random|exponential)_"
    r"|_foreach_(zero|copy)_"
)
_GATHERS = {"embedding", "index", "index_select", "gather", "take"}
_SCATTERS = re.compile(r"_?(index_(put|put_impl|copy|add|fill|reduce)|scatter(_add|_reduce)?)_")
_FUSED_ATTENTION = re.compile(r"_scaled_dot_product_(?!attention_math).*")


def operator_name(op: Any) -> str:
    """Return `mm` for aten's operator of that name, and `library::name` for any other's."""
    return op._opname if op.namespace == "aten" else f"{op.namespace}::{op._opname}"


@functools.cache
def is_composite(op: Any) -> bool:
    """Whether the operator only calls others, as `linear` does."""
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    # Only a CUDA build of torch knows of that one's own kernel.
    if op.name() == "aten::_fused_rms_norm" or not torch._C._dispatch_has_kernel(op.name()):
        return False
    return has_kernel("CompositeImplicitAutograd") and not (has_kernel("CPU") or has_kernel("CUDA"))


def moves_nothing(op: Any) -> bool:
    """Whether the operator only makes a view, allocates, or answers a question."""
    is_view = op.is_view or torch.Tag.inplace_view in op.tags
    return is_view or bool(_NO_TRAFFIC.fullmatch(operator_name(op)))


def describe(op: Any, args: Sequence[Any], kwargs: Arguments, out: Any) -> Operation:
    """Count one call of an operator. Without a formula, its FLOPs and bytes are None."""
    name = operator_name(op)
    given = dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | dict(kwargs)
    if _FUSED_ATTENTION.fullmatch(name) and all_dense(given):
        q, k, v = given["query"], given["key"], given["value"]
        mask = given.get("attn_mask", given.get("attn_bias"))
        causal = given.get("is_causal", False)
        if "backward" in name:
            return attention_backward(attention(q, k, v, mask, given["out"], causal))
        return attention(q, k, v, mask, out[0], causal)

    read = [value for key, value in given.items() if key != "out"]
    written = out if out is not None else _changed_in_place(op, given)
    flops = _flops(op, given, args, kwargs, out) if all_dense(given) else None
    traffic = None if flops is None else _traffic(name, given, read, written)
    return Operation(name, operands(read), operands(written), flops, traffic)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    out: Tensor,
    causal: bool,
    lower_right: bool = False,
) -> Operation:
    """Count the pairs of a query and a key that are seen, and those that are masked."""
    queries, keys = q.shape[-2], k.shape[-2]
    heads = torch.func.debug_unwrap(out).numel() // max(1, queries * out.shape[-1])  # of all rows
    per_pair = 2 * heads * (q.shape[-1] + out.shape[-1])
    masked = 0
    if causal:
        side = min(queries, keys)
        masked = side * (queries if lower_right else keys) - side * (side + 1) // 2
    flops = per_pair * (queries * keys - masked)
    traffic = tensor_bytes((q, k, v, mask, out))
    inputs = operands((q, k, v, mask))
    return Operation("attention", inputs, operands(out), flops, traffic, per_pair * masked)


def attention_backward(forward: Operation) -> Operation:
    """It has four products to the forward pass's two. Scores that are recomputed do not count.

    It reads what the forward pass read and wrote, and the gradient of that result.
    """
    assert forward.flops is not None and forward.bytes is not None
    gradients = forward.inputs[:3]
    traffic = forward.bytes + sum(x.bytes for x in (*gradients, *forward.outputs))
    flops, masked = 2 * forward.flops, 2 * forward.masked_flops
    return Operation("attention_backward", forward.inputs, gradients, flops, traffic, masked)


def tensor_bytes(tree: Any) -> int:
    """Sum the tensors' bytes. One that is given twice counts once, as does a broadcast element."""
    distinct = {id(x): x for x in dense_tensors(tree)}
    return sum(operand.bytes for operand in operands(list(distinct.values())))


def _changed_in_place(op: Any, given: Arguments) -> list[Any]:
    """What an operator without a result writes. A fused optimizer only reads its gradients."""
    changed = (a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write)
    return [given.get(name) for name in changed if name != "grads"]


def _flops(
    op: Any, given: Arguments, args: Sequence[Any], kwargs: Arguments, out: Any
) -> int | None:
    flops = _own_flops(operator_name(op), given)
    if flops is None and op.overloadpacket in flop_registry:
        flops = flop_registry[op.overloadpacket](*args, **kwargs, out_val=out)
    if flops is None:
        return None if op.namespace != "aten" or _PRODUCTS.search(op._opname) else 0
    is_complex = any(x.is_complex() for x in dense_tensors(args))
    return 4 * flops if is_complex else flops  # a complex multiply-add is four real ones


def _own_flops(name: str, given: Arguments) -> int | None:
    """The formulas that torch's own counter lacks, or has wrong."""
    match name:
        case "mv" | "dot" | "vdot":
            return 2 * given["self"].numel()
        case "addmv":
            return 2 * given["mat"].numel()
        case "addr":
            return 2 * given["vec1"].numel() * given["vec2"].numel()
        case "addmm_" | "_addmm_activation":
            return 2 * given["mat1"].numel() * given["mat2"].shape[-1]
        case "addbmm" | "baddbmm_":
            return 2 * given["batch1"].numel() * given["batch2"].shape[-1]
        case "_int_mm":
            return 2 * given["self"].numel() * given["mat2"].shape[-1]
        case "_grouped_mm" | "_scaled_grouped_mm":  # the groups divide a dimension among them
            a, b = given["self"], given["mat2"]
            groups = len(a) if a.dim() == b.dim() == 3 else 1
            return 2 * groups * a.shape[-2] * a.shape[-1] * b.shape[-1]
        case "convolution_backward":  # each gradient takes as much as the forward pass
            positions = given["input"] if given["transposed"] else given["grad_output"]
            forward = 2 * positions.numel() * math.prod(given["weight"].shape[1:])
            return forward * sum(given["output_mask"][:2])
        case "mkldnn_rnn_layer":
            return _recurrent_flops(given["input"], [given["weight0"], given["weight1"]])
        case "mkldnn_rnn_layer_backward":
            return 2 * _recurrent_flops(given["input"], [given["weight1"], given["weight2"]])
        case "_cudnn_rnn":
            return _recurrent_flops(given["input"], given["weight"])
        case "_cudnn_rnn_backward":
            return 2 * _recurrent_flops(given["input"], given["weight"])
    return None


def _recurrent_flops(sequence: Tensor, weights: Sequence[Tensor]) -> int:
    """Each token goes once through each weight matrix."""
    tokens = math.prod(sequence.shape[:-1])
    return 2 * tokens * sum(weight.numel() for weight in weights if weight.dim() == 2)


def _traffic(name: str, given: Arguments, read: Sequence[Any], written: Any) -> int:
    """Count each input as read once, and each result as written once, but only what is touched."""
    first, others = read[:1], read[1:]
    if name in _GATHERS:
        found = tensor_bytes(written)
        return min(found, tensor_bytes(first)) + tensor_bytes(others) + found
    if _SCATTERS.fullmatch(name):
        accumulates = "add" in name or "reduce" in name or given.get("accumulate")
        passes = 2 if accumulates else 1
        return tensor_bytes(others) + passes * _scattered(given) * given["self"].element_size()
    if name in ("_embedding_bag", "_embedding_bag_forward_only"):
        rows = given["indices"].numel() * tensor_bytes(given["weight"][0])
        return rows + tensor_bytes((others, written[0]))
    if name == "convolution" and not given["transposed"]:  # a stride can step over some input
        steps = zip(given["weight"].shape[2:], itertools.cycle(given["stride"]))
        share = math.prod(min(1, size / stride) for size, stride in steps)
        return round(share * tensor_bytes(first)) + tensor_bytes((others, written))
    if name == "nll_loss_forward":  # it reads one class of each row
        return given["target"].numel() * given["self"].element_size() + tensor_bytes(others)
    if name == "nll_loss_backward":
        return tensor_bytes((first, given["target"], written))
    if name in ("_grouped_mm", "_scaled_grouped_mm") and given["mat2"].dim() > given["self"].dim():
        unread = (1 - _share_of_experts(given)) * tensor_bytes(given["mat2"])
        return tensor_bytes(read) - round(unread) + tensor_bytes(written)
    return tensor_bytes(others if _WRITES_ONLY.fullmatch(name) else read) + tensor_bytes(written)


def _scattered(given: Arguments) -> int:
    """How many elements a scatter writes."""
    target = given["self"]
    if "indices" in given:
        try:
            return torch.ops.aten.index(target, given["indices"]).numel()
        except (RuntimeError, NotImplementedError):  # a mask on the meta device has no values
            return target.numel()
    index = given["index"]
    if index.dim() == target.dim():
        return index.numel()
    return index.numel() * target.numel() // max(1, target.shape[given["dim"]])


def _share_of_experts(given: Arguments) -> float:
    """The share of the experts that get a row. On the meta device, that of even routing."""
    ends = given["offs"]
    if ends.is_meta:
        return 1 - (1 - 1 / len(ends)) ** len(given["self"])
    return len(set(ends.tolist()) - {0}) / len(ends)
