"""Kernels that read and write each element once: RMSNorm, SwiGLU, and rotary with the KV store."""

import triton
import triton.language as tl


@triton.jit
def add_norm_kernel(x, delta, gain, out, width, eps, BLOCK: tl.constexpr):
    d = tl.arange(0, BLOCK)
    at, real = tl.program_id(0).to(tl.int64) * width + d, d < width
    row, factors = tl.load(x + at, real, other=0.0), tl.load(gain + d, real)
    if delta is not None:
        row = (row.to(tl.float32) + tl.load(delta + at, real, other=0.0)).to(row.dtype)
        tl.store(x + at, row, real)
    row = row.to(tl.float32)
    tl.store(out + at, row * tl.rsqrt(tl.sum(row * row) / width + eps) * factors, real)


@triton.jit
def swiglu_kernel(gate_up, out, width, BLOCK: tl.constexpr):
    blocks = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    d = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up + 2 * row * width + d, d < width).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * width + d, d < width)
    tl.store(out + row * width + d, gate * tl.sigmoid(gate) * up, d < width)


@triton.jit(do_not_specialize=["batch", "tokens", "heads", "kv_heads", "capacity"])
def store_kv_kernel(
    qkv, angles, data, scales, lengths, batch, tokens, heads, kv_heads, capacity,
    HALF: tl.constexpr, BITS: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """A program has BLOCK_H of one token's heads. A slot outside the cache is dropped."""
    token, b = tl.program_id(0).to(tl.int64), tl.program_id(0) // tokens
    head, d = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H), tl.arange(0, BLOCK_D)
    slot = tl.load(lengths + b) - tokens + tl.program_id(0) % tokens
    real = (head < heads + 2 * kv_heads)[:, None] & (d < HALF)
    at = qkv + (token * (heads + 2 * kv_heads) + head)[:, None] * (2 * HALF) + d
    u, w = tl.load(at, real, other=0.0), tl.load(at + HALF, real, other=0.0)
    angle = angles + tl.minimum(tl.maximum(slot, 0), capacity - 1) * (2 * HALF) + d
    cos, sin = tl.load(angle, d < HALF, other=0.0), tl.load(angle + HALF, d < HALF, other=0.0)
    turning = (head < heads + kv_heads)[:, None]
    u, w = (
        tl.where(turning, (u * cos - w * sin).to(u.dtype), u),
        tl.where(turning, (w * cos + u * sin).to(w.dtype), w),
    )
    tl.store(at, u, real & turning)
    tl.store(at + HALF, w, real & turning)

    own = tl.maximum(head - heads, 0)
    entry = ((own // kv_heads * batch + b).to(tl.int64) * kv_heads + own % kv_heads) * capacity
    slots = slot + 0 * head
    entry += slots
    kept = (slots >= 0) & (slots < capacity) & (head >= heads) & (own < 2 * kv_heads)
    if BITS < 16:
        u, w = u.to(tl.float32), w.to(tl.float32)
        scale = tl.max(tl.maximum(tl.abs(u), tl.abs(w)), 1) / (2 ** (BITS - 1) - 1)
        tl.store(scales + entry, scale, kept)
        step = tl.maximum(scale, 1e-30)[:, None]
        u, w = tl.floor(u / step + 0.5).to(tl.int32), tl.floor(w / step + 0.5).to(tl.int32)
    if BITS == 4:
        tl.store(data + entry[:, None] * HALF + d, u & 15 | w << 4, kept[:, None] & real)
    else:
        tl.store(data + entry[:, None] * (2 * HALF) + d, u, kept[:, None] & real)
        tl.store(data + entry[:, None] * (2 * HALF) + HALF + d, w, kept[:, None] & real)
