"""Plain torch: the kernels' reference, and the path without Triton. Nothing reads the device.

Each function names its subsystem to the profiler, since its operators' own names say little.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.profiler import record_function

from .stored import Stored, quantise, restore


@record_function("norm")
def add_norm(x: Tensor, delta: Tensor | None, gain: Tensor, eps: float) -> Tensor:
    """Adds `delta` to `x` (T, width) in place, and returns the sum's RMSNorm."""
    if delta is not None:
        x += delta
    return F.rms_norm(x, gain.shape, gain, eps)


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate).mul_(up)


@record_function("cache")
def rotate_and_store(qkv: Tensor, angles: Tensor, stored: Stored, lengths: Tensor) -> None:
    """Turns q and k of `qkv` (B, S, Hq + 2 Hkv, D) in place, and stores k and v.

    `lengths` (B,) counts the new tokens already, and `angles` is cosines and sines (C, 2, D / 2).
    """
    batch, tokens, _, _ = qkv.shape
    kv_heads = stored.data.shape[2]
    slots = lengths[:, None] + torch.arange(-tokens, 0, device=qkv.device)  # (B, S)
    cos, sin = angles[slots, :, None].unbind(2)
    u, w = qkv[:, :, :-kv_heads].chunk(2, -1)
    u[:], w[:] = u * cos - w * sin, w * cos + u * sin
    new = qkv[:, :, -2 * kv_heads :].unflatten(2, (2, kv_heads))  # (B, S, 2, Hkv, D)
    at = slice(None), torch.arange(batch, device=qkv.device)[:, None], slice(None), slots
    if stored.scales is None:
        stored.data[at] = new.to(stored.data.dtype)
    else:
        stored.data[at], stored.scales[at] = quantise(new, stored.bits)


@record_function("attention")
def attend_stored(q: Tensor, stored: Stored, lengths: Tensor) -> Tensor:
    """One query token (B, Hq, D) over each row's first `lengths` slots. The rest must be finite."""
    k, v = restore(stored, q.dtype)
    live = torch.arange(k.shape[2], device=q.device) < lengths[:, None, None, None]
    grouped = q.unflatten(1, (k.shape[1], -1))
    return F.scaled_dot_product_attention(grouped, k, v, live).flatten(1, 2)
