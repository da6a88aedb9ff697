"""Time operations alone, each on operands that no recent call has read."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..bench.samplers import Span, Work, make_span_sampler
from ..decoder import ops
from ..decoder.cache import stored_as
from ..decoder.tensor_train import apply_outer
from ..kernels.decoder.stored import Stored
from .operations import Op

_OPS_A_GRAPH, _SPAN_US, _MOST_CALLS, _SAMPLES = 64, 60, 6, 3


class Pool:
    """Hands out views of one unit-normal tensor, going round it."""

    def __init__(self, size: int, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._at = dtype, 0
        self._bytes = torch.randn(size // dtype.itemsize, dtype=dtype, device=device).view(
            torch.uint8
        )

    def __call__(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self._dtype
        size = math.prod(shape) * dtype.itemsize
        start = self._at if self._at + size <= len(self._bytes) else 0
        self._at = start + size + -size % 512
        return self._bytes[start : start + size].view(dtype).view(shape)


class OpTimer:
    """An operation may touch at most `pool_bytes`."""

    def __init__(self, pool_bytes: int, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._read, self._scratch = (Pool(pool_bytes, dtype, device) for _ in range(2))
        self._kernels = ops.kernels_for(self._read(1))

    def time_us(self, timed: Sequence[Op], guess_us: Callable[[Op], float]) -> dict[Op, float]:
        """Long and short ones are kept apart, so that a short one runs at a decode step's clock."""
        ordered, times = sorted(timed, key=guess_us), {}
        tick = self._scratch(1).neg_
        for start in range(0, len(ordered), _OPS_A_GRAPH):
            group = ordered[start : start + _OPS_A_GRAPH]
            counts = [min(_MOST_CALLS, math.ceil(_SPAN_US / guess_us(op))) for op in group]
            calls = [self._calls(op, count) for op, count in zip(group, counts, strict=True)]
            spans = self._spans_us([[tick] * n for n in (1, 1, 9)] + calls)
            marks = max(0, spans[1] - (spans[2] - spans[1]) / 8)  # a span's cost beyond its calls
            for op, count, span in zip(group, counts, spans[3:], strict=True):
                times[op] = float(max(span - marks, span / 2) / count)
        return times

    def _spans_us(self, groups: list[list[Work]]) -> Any:
        def run(span: Span) -> None:
            for calls in groups:
                with span(""):
                    for call in calls:
                        call()

        sampler = make_span_sampler(run, self._device)
        return np.median([[time for _, time in sampler()] for _ in range(_SAMPLES)], axis=0)

    def _calls(self, op: Op, count: int) -> list[Work]:
        """Activations are shared by the calls, and so warm, as when a layer has just made them."""
        read, scratch, kernels = self._read, self._scratch, self._kernels
        call, each = functools.partial, range(count)
        match op.kind, op.sizes:
            case "matmul" | "tt_inner", (tokens, n, k, bias):
                x = read(tokens, k)
                return [call(F.linear, x, read(n, k), read(n) if bias else None) for _ in each]
            case "tt_outer", (tokens, m1, m2, k):
                half = read(tokens, k, m2)
                return [call(apply_outer, read(m1, k), half) for _ in each]
            case "norm", (tokens, width):
                x, delta = scratch(tokens, width).zero_(), read(tokens, width)
                return [call(kernels.add_norm, x, delta, read(width), 1e-5) for _ in each]
            case "swiglu", (tokens, width):
                return [call(kernels.swiglu, read(tokens, 2 * width))] * count
            case "bias", (tokens, width):
                return [call(scratch(tokens, width).zero_().add_, read(width))] * count
            case "embed", (tokens, width):
                chosen = torch.randint(1024, (tokens,), device=self._device)
                return [call(F.embedding, chosen, read(1024, width)) for _ in each]
            case "pick", (rows, vocab):
                return [call(read(rows, vocab).argmax, -1)] * count
            case "route", (tokens, active, width):
                return [
                    call(ops.routed, read(tokens, width), read(width), active, lambda x: x)
                ] * count
            case "store", (tokens, heads, kv_heads, dim, bits):
                qkv = scratch(1, tokens, heads + 2 * kv_heads, dim).normal_()
                angles = torch.full((tokens, 2, dim // 2), 0.5**0.5, device=self._device)
                caches = [self._cache(scratch, 1, kv_heads, tokens, dim, bits) for _ in each]
                return [call(kernels.rotate_and_store, qkv, angles, *cache) for cache in caches]
            case "prefill_attention", (rows, length, heads, kv_heads, dim):
                return [
                    call(ops.attend_prompt, read(rows, length, heads + 2 * kv_heads, dim), kv_heads)
                ] * count
            case _:
                rows, keys, heads, kv_heads, dim = op.sizes
                bits, q = int(op.kind.partition("_")[2]), read(rows, heads, dim)
                caches = [self._cache(read, rows, kv_heads, keys, dim, bits) for _ in each]
                return [call(ops.attend_cache, kernels, q, *cache) for cache in caches]

    def _cache(
        self, pool: Pool, rows: int, kv_heads: int, keys: int, dim: int, bits: int
    ) -> tuple[Stored, Tensor]:
        (width, dtype), shape = stored_as(dim, bits, self._dtype), (2, rows, kv_heads, keys)
        data = pool(*shape, width, dtype=dtype)
        if pool is self._read and bits == 16 and dtype != self._dtype:
            data = torch.randn_like(data)  # halves of float32 numbers would include NaN
        scales = pool(*shape, dtype=torch.float32) if bits < 16 else None
        return Stored(data, scales, bits), torch.full(
            (rows,), keys, dtype=torch.int32, device=self._device
        )
