"""The FLOPs that a backend does for a call, and the least bytes that it moves."""

from __future__ import annotations

from typing import Any

import torch

from labkit.attention.backends import BACKENDS, EXPANDED, FOLDED, Call, Form
from labkit.cost import count


def needed_flops(call: Call) -> int:
    """The FLOPs for those pairs of a query and a key that the mask lets through."""
    batch, _, queries, _ = call.q.shape
    if call.mask is None:
        future_pairs = queries * (queries - 1) // 2
        pairs = batch * (queries * call.k.shape[2] - future_pairs)
    else:
        pairs = sum(int(row.count_nonzero()) for row in call.mask)
    return pairs * _flops_per_pair(call)


def needed_bytes(call: Call) -> int:
    """The queries and the result, and once each key and value that some query sees."""
    batch, heads, queries, head_dim = call.q.shape
    _, kv_heads, keys, _ = call.k.shape
    seen_keys = batch * keys
    if call.mask is not None:
        seen_keys = sum(int(row[0].any(0).count_nonzero()) for row in call.mask)
    vectors = batch * heads * queries + kv_heads * seen_keys
    return vectors * (head_dim + call.v.shape[3]) * call.q.element_size()


def flops_and_bytes(form: Form, call: Call) -> tuple[float, float]:
    """math scores every pair. Given a mask, so do all others but flex and labkit's decode.

    What a contestant does is unknown, so it is credited with the least that the call needs.
    """
    q, k, v, mask = call.q, call.k, call.v, call.mask
    batch, heads, queries, head_dim = q.shape
    _, kv_heads, keys, _ = k.shape
    all_flops = batch * queries * keys * _flops_per_pair(call)
    if form.backend == "math":
        return all_flops, _math_bytes(call, folded=form.name == FOLDED)
    skips_masked_keys = form.backend == "flex" or (form.backend == "labkit" and call.decoding)
    is_contestant = form.backend not in BACKENDS
    flops = needed_flops(call) if skips_masked_keys or is_contestant or mask is None else all_flops

    cache_bytes = (k.numel() + v.numel()) * k.element_size()
    if form.name == EXPANDED:  # read, written for each query head, and read again
        cache_bytes *= 1 + 2 * heads // kv_heads
    elif call.decoding:  # a key that is not scored is not read
        cache_bytes = cache_bytes * flops // all_flops
    query_and_output_bytes = batch * heads * queries * (head_dim + v.shape[3]) * q.element_size()
    mask_bytes = mask.numel() if mask is not None and flops == all_flops else 0
    return flops, query_and_output_bytes + cache_bytes + mask_bytes


def _flops_per_pair(call: Call) -> int:
    """In each head, a multiply and an add for each channel of the key and of the value."""
    _, heads, _, head_dim = call.q.shape
    return 2 * heads * (head_dim + call.v.shape[3])


def _math_bytes(call: Call, folded: bool) -> float:
    """The sum over the operators that the math backend is made of."""
    q, k, v = (torch.empty_like(x, device="meta") for x in (call.q, call.k, call.v))
    if folded:
        q = q.reshape(len(q), k.shape[1], -1, q.shape[3])
    bias = None if call.mask is None else q.new_empty(call.mask.shape)
    options: Any = {"is_causal": bias is None and not call.decoding, "enable_gqa": True}
    math = torch.ops.aten._scaled_dot_product_attention_math
    with torch.inference_mode():
        return count(math, q, k, v, bias, **options).bytes
