"""FLOPs and least traffic of labkit's own Triton kernels.

Each formula takes a launch's arguments as attributes, under the kernel's names for them.
"""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace as Launch

import numpy as np

from .formulas import tensor_bytes

Work = tuple[float, float]  # FLOPs and bytes


def _each_tensor_once(a: Launch) -> Work:
    return 0, tensor_bytes(vars(a))


def _attend(a: Launch) -> Work:
    """It reads the live keys within its window. Slots that only a mask hides count in full."""
    ends = np.full(a.batch, a.extra) + (0 if a.lengths is None else np.array(a.lengths.tolist()))
    firsts = np.zeros_like(ends) if a.leftpad is None else np.array(a.leftpad.tolist())
    positions = ends[:, None] - a.queries + np.arange(a.queries)  # [B, Sq]
    seen_from = np.maximum(firsts[:, None], positions - a.left)
    seen_to = np.minimum(ends[:, None], positions + a.right + 1)
    pairs = int((seen_to - seen_from).clip(min=0).sum())
    keys = int((ends - seen_from[:, 0]).clip(min=0).sum())
    cache_bytes = keys * (a.HEADS // a.GROUP) * (a.DIM + a.V_DIM) * a.k.element_size()
    scored_channels = a.DIM if a.qv is None else a.DIM + a.V_DIM
    flops = 2 * pairs * a.HEADS * (scored_channels + a.V_DIM)
    return flops, cache_bytes + tensor_bytes((a.q, a.qv, a.out, a.lse))


def _combine_splits(a: Launch) -> Work:
    """It reads at least one partial result, in float32, for each one that it writes."""
    return 0, 4 * a.out.numel() + tensor_bytes((a.out, a.lse))


def _append(a: Launch) -> Work:
    rotated = 0 if a.cos is None else 2 * tensor_bytes(a.q)
    read = tensor_bytes(a.k_new) + tensor_bytes(a.v_new)
    written = read * a.k.element_size() // a.k_new.element_size()
    return 0, read + written + rotated


def _add_norm(a: Launch) -> Work:
    """With a `delta`, the sum is written back to x."""
    written_back = 0 if a.delta is None else tensor_bytes(a.x)
    return 0, tensor_bytes(vars(a)) + written_back


def _stored_bytes(a: Launch) -> int:
    """Of one token's keys and values in a decoder's cache."""
    scale_bytes = 0 if a.scales is None else a.scales.element_size()
    return 2 * a.KV_HEADS * (a.DIM * a.BITS // 8 + scale_bytes)


def _store_kv(a: Launch) -> Work:
    """It reads all the heads, writes q and k back rotated, and stores k and v."""
    rotated = (a.HEADS + a.KV_HEADS) * a.DIM * a.qkv.element_size()
    return 0, tensor_bytes(a.qkv) + a.batch * a.tokens * (rotated + _stored_bytes(a))


def _attend_step(a: Launch) -> Work:
    """It writes the new token's keys and values, and reads the others'."""
    keys = sum(min(length, a.capacity) for length in a.lengths.tolist())
    return 4 * keys * a.HEADS * a.DIM, tensor_bytes((a.qkv, a.out)) + keys * _stored_bytes(a)


def _project(a: Launch) -> Work:
    """A residual is read from `out`, before the sum is written there."""
    residual = tensor_bytes(a.out) if a.ADD else 0
    return 2 * len(a.x) * a.weight.numel(), tensor_bytes(vars(a)) + residual


def _hrm_linear(a: Launch) -> Work:
    outputs = a.N // 2 if a.EPILOGUE == "swiglu" else a.N
    residual = a.N if a.EPILOGUE == "residual" else 0
    elements = a.N * a.K + a.M * (a.K + outputs + residual)
    return 2 * a.M * a.N * a.K, elements * a.weights.element_size()


def _hrm_attention(a: Launch) -> Work:
    return 4 * len(a.out) * a.T * a.HEADS * a.HEAD_DIM, tensor_bytes((a.qkv, a.out))


def _hrm_head(a: Launch) -> Work:
    """The projection to q, k and v, and attention."""
    rows, width = len(a.out), a.HEADS * a.HEAD_DIM
    flops = 2 * rows * 3 * width * a.K + 4 * rows * a.T * width
    return flops, rows * a.K * a.weights.element_size() + tensor_bytes((a.weights, a.out))


def _hrm_mlp_t(a: Launch) -> Work:
    """Three matrices of T x INNER for each channel of each slot. Padding is not work."""
    return 6 * a.x.numel() * a.INNER, tensor_bytes((a.x, a.out, a.gate_up, a.down))


def _hrm_on_chip(a: Launch) -> Work:
    """Every level call of one slot. The weights, both states and x are read once."""
    weights, sizes = (a.w_qkv, a.w_out, a.w_gate_up, a.w_down), a.G
    attention = 4 * sizes.blocks * sizes.positions * sizes.width  # for each position
    flops = a.calls * sizes.positions * (2 * sum(w.numel() for w in weights) + attention)
    return flops, tensor_bytes(weights) + 5 * tensor_bytes(a.x)  # and both states are written


def _hrm_swiglu_backward(a: Launch) -> Work:
    """Three products: gate and up again, and the gradient of the hidden layer."""
    return 6 * a.M * a.D * a.INNER, tensor_bytes(vars(a))


def _hrm_head_backward(a: Launch) -> Work:
    """Four projections of width D, the scores again, and attention's four gradients."""
    return 2 * a.x.numel() * (4 * a.D + 5 * a.T), tensor_bytes(vars(a))


def _hrm_begin(a: Launch) -> Work:
    return 0, tensor_bytes((a.z_H, a.z_L, a.out_z_H, a.out_z_L, a.x))


def _hrm_read_out(a: Launch) -> Work:
    """Every row goes through the head for tokens, and one of each slot through that for halting."""
    flops = 2 * a.WIDTH * (a.logits.numel() + a.q.numel())
    return flops, tensor_bytes(vars(a))


def _stream(a: Launch) -> Work:
    return 0, a.passes * a.blocks * a.BLOCK * a.data.element_size()


def _shared_stream(a: Launch) -> Work:
    """Every program reads all the data."""
    return 0, len(a.sums) * _stream(a)[1]


def _chase(a: Launch) -> Work:
    return 0, a.hops * a.table.element_size()


KERNEL_FORMULAS: dict[str, Callable[[Launch], Work]] = {
    "labkit.kernels.split_kv.attend.attend_kernel": _attend,
    "labkit.kernels.split_kv.combine.combine_kernel": _combine_splits,
    "labkit.kernels.split_kv.append.append_kernel": _append,
    "labkit.kernels.decoder.pointwise.add_norm_kernel": _add_norm,
    "labkit.kernels.decoder.pointwise.swiglu_kernel": _each_tensor_once,
    "labkit.kernels.decoder.pointwise.pick_kernel": _each_tensor_once,
    "labkit.kernels.decoder.heads.store_kv_kernel": _store_kv,
    "labkit.kernels.decoder.attention.attend_step_kernel": _attend_step,
    "labkit.kernels.decoder.projection.matvec_kernel": _project,
    "labkit.kernels.decoder.projection.matmul_kernel": _project,
    "labkit.kernels.hrm.linear.linear_kernel": _hrm_linear,
    "labkit.kernels.hrm.attention.attention_kernel": _hrm_attention,
    "labkit.kernels.hrm.attention.head_kernel": _hrm_head,
    "labkit.kernels.hrm.mlp_t.mlp_t_kernel": _hrm_mlp_t,
    "labkit.kernels.hrm.mlp_t.mlp_t_sum_kernel": _each_tensor_once,
    "labkit.kernels.hrm.on_chip.on_chip_kernel": _hrm_on_chip,
    "labkit.kernels.hrm.backward.norm_backward_kernel": _each_tensor_once,
    "labkit.kernels.hrm.backward.swiglu_backward_kernel": _hrm_swiglu_backward,
    "labkit.kernels.hrm.backward.head_backward_kernel": _hrm_head_backward,
    "labkit.kernels.hrm.edges.begin_kernel": _hrm_begin,
    "labkit.kernels.hrm.edges.combine_kernel": _each_tensor_once,
    "labkit.kernels.hrm.edges.read_out_kernel": _hrm_read_out,
    "labkit.kernels.probes.stream_kernel": _stream,
    "labkit.kernels.probes.shared_stream_kernel": _shared_stream,
    "labkit.kernels.probes.chase_kernel": _chase,
    "labkit.kernels.probes.smallest_kernel": _each_tensor_once,
}
