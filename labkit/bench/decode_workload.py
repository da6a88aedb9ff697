"""Unit-normal inputs for one decode step, in enough copies that no timed call finds them in L2."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..attention import flash_attn_with_kvcache
from ..attention.checks import MOST_CHANNELS, MOST_CHANNELS_BESIDE_LATENT, MOST_ROWS, takes_fp8
from ..attention.eager import machine_of, shape_of
from ..errors import Unsupported
from ..hardware.device import l2_bytes
from ..kernels.graphs import capture
from ..kernels.sizes import ceil_div
from ..kernels.split_kv.operands import FP8, LARGEST_FP8, UNLIMITED, Cache
from ..kernels.split_kv.plans import plan_for
from ..kernels.split_kv.tiles import Shape
from .outcomes import WrongResult, relative_error
from .samplers import Work

# `labkit.bench` does not import this, or the attention kernels would be in every run's fingerprint.
__all__ = ["DecodeWorkload"]

Call = functools.partial[Tensor]
_SAMPLE_BYTES = 2**32  # a sample's own few microseconds then stay under 1%
_MOST_CALLS = 128  # in a sample
_REUSE_L2S = 16  # how much is read between two uses of a copy
_ERROR_EPS = 0.6  # rounding the weights and the result gives about half of this
# The largest and the mean difference that splitting may make, in a row of this many tokens.
_SPLIT_MAX = 2e-3
_SPLIT_MEAN = 1e-4
_SPLIT_CONTEXT = 4096
# Of an fp8 K and V. Its largest number, 448, then stands for 14 and 7 standard deviations.
_DESCALES = (2**-5, 2**-6)


class DecodeWorkload:
    """The inputs of one step of attention over a KV cache, and labkit's calls on them.

    On a GPU there are enough copies that no timed call finds its own in L2, and each method gives
    one call for each copy. A copy's rows are drawn from a larger cache. `bytes` is the least that a
    call must move, and `cache_state` is the `cache` to time it with.

    A call is a `functools.partial` of `flash_attn_with_kvcache`, so another function can be given
    its arguments. Where labkit cannot run, the inputs are still made, but calls
    raise `Unsupported`.

    Args:
        layout: The query heads, the KV heads, and the size of a head.
        lengths: The tokens in each row of the batch.
        queries: The new tokens in each row.
        dtype: Of the queries, and of a cache that is not `fp8`.
        device: Where they are made.
        fp8: Quantise the cache to `float8_e4m3fn`. Calls then have `k_descale` and `v_descale`.
        latent: The width of a latent cache, which is then V. Calls have `qv` of that width.
    """

    def __init__(
        self,
        layout: tuple[int, int, int],
        lengths: Sequence[int],
        queries: int,
        dtype: torch.dtype,
        device: torch.device,
        *,
        fp8: bool = False,
        latent: int = 0,
    ) -> None:
        heads, kv_heads, dim = layout
        batch, context = len(lengths), max(lengths)
        itemsize = 1 if fp8 else dtype.itemsize  # of the cache
        sizes = (batch, queries, heads, kv_heads, dim, context)
        self.shape = Shape(*sizes, ragged=batch > 1, paged=False, itemsize=itemsize, latent=latent)
        self.device = device
        self.dtype = dtype
        self.descales = _DESCALES if fp8 else None
        self.machine = machine_of(device)
        value_dim = self.shape.v_dim
        cache_bytes = sum(lengths) * kv_heads * (dim + value_dim) * itemsize
        query_bytes = batch * queries * heads * (dim + latent) * dtype.itemsize
        result_bytes = batch * queries * heads * value_dim * dtype.itemsize
        self.bytes = cache_bytes + query_bytes + result_bytes
        self.cache_state = "warm"
        self.calls_a_sample = copies = 1
        if device.type == "cuda":
            self.cache_state = "cold"
            self.calls_a_sample = min(ceil_div(_SAMPLE_BYTES, self.bytes), _MOST_CALLS)
            calls_between_uses = ceil_div(_REUSE_L2S * (l2_bytes(device) or 0), self.bytes)
            copies = min(self.calls_a_sample, max(calls_between_uses, 1))
        like: dict[str, Any] = {"dtype": dtype, "device": device}
        self.q = torch.randn(copies, batch, queries, heads, dim, **like).unbind()
        slots = (copies * batch + 1, context, kv_heads)
        self.qv: Sequence[Tensor | None] = [None] * copies
        if latent:
            self.qv = torch.randn(copies, batch, queries, heads, latent, **like).unbind()
            self.k, self.v = torch.randn(*slots, dim, **like), torch.randn(*slots, latent, **like)
        else:
            self.k, self.v = torch.randn(2, *slots, dim, **like)
        self._descale_arguments = {}
        if fp8:
            self.k, self.v = map(_quantised, (self.k, self.v), _DESCALES)
            for name, descale in zip(("k_descale", "v_descale"), _DESCALES, strict=True):
                each_head = torch.full((batch, kv_heads), descale, device=device)
                self._descale_arguments[name] = each_head
        order = torch.randperm(len(self.k), dtype=torch.int32, device=device)
        self.rows = [rows.clone() for rows in order[1:].view(copies, batch)]
        self.lengths = [order.new_tensor(lengths) for _ in range(copies)]
        self._references: dict[bool, Tensor] = {}

    def sample(self, calls: Sequence[Work], share: float = 1) -> list[Work]:
        """Cycle through the copies' `calls` to fill one timing sample, or a `share` of one."""
        return [calls[i % len(calls)] for i in range(max(1, round(share * self.calls_a_sample)))]

    def picked(self, **options: Any) -> list[Call]:
        """labkit with the rows' indices and lengths on the device, as a server would call it."""
        return self._picked_from(self.k, self.v, **options)

    def roomy(self, capacity: int) -> list[Call]:
        """`picked`, in rows with room for `capacity` tokens. Dead slots lie over the next rows."""
        spare = capacity - self.shape.keys
        if spare <= 0:
            return self.picked()

        def with_room(cache: Tensor) -> Tensor:
            flat = torch.cat([cache.flatten(), cache.new_zeros(spare * cache.stride(1))])
            return flat.as_strided((len(cache), capacity, *cache.shape[2:]), cache.stride())

        return self._picked_from(with_room(self.k), with_room(self.v))

    def _picked_from(self, k: Tensor, v: Tensor, **options: Any) -> list[Call]:
        return [
            self._call(i, k, v, cache_batch_idx=rows, cache_seqlens=self.lengths[i], **options)
            for i, rows in enumerate(self.rows)
        ]

    @functools.cached_property
    def gathered(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """q, k and v of each copy, with its rows in order."""
        copies = zip(self.q, self.rows, strict=True)
        return [(q, _rows_of(self.k, rows), _rows_of(self.v, rows)) for q, rows in copies]

    @functools.cached_property
    def head_major(self) -> list[tuple[Tensor, Tensor]]:
        """The `gathered` k and v of each copy, laid out as (B, Hkv, keys, D)."""
        return [
            (k.transpose(1, 2).contiguous(), v.transpose(1, 2).contiguous())
            for _, k, v in self.gathered
        ]

    def plain(self) -> list[Call]:
        """labkit on what the peers get: gathered rows that are full."""
        return [self._call(i, k, v) for i, (_, k, v) in enumerate(self.gathered)]

    def paged(self, size: int) -> list[Call]:
        """labkit on the same tokens, in pages of `size` that are shuffled across all rows."""
        row_pages = ceil_div(self.shape.keys, size)
        order = torch.randperm(len(self.k) * row_pages, device=self.device).view(-1, row_pages)
        # Zeros, since a function that masks a last page's unused slots would still spread a NaN.
        k, v = (x.new_zeros(order.numel(), size, *x.shape[2:]) for x in (self.k, self.v))
        slots = torch.arange(self.shape.keys, device=self.device)
        for pool, cache in ((k, self.k), (v, self.v)):
            pool[order[:, slots // size], slots % size] = cache
        return [
            self._call(i, k, v, page_table=order[rows].int(), cache_seqlens=self.lengths[i])
            for i, rows in enumerate(self.rows)
        ]

    def heuristic(self) -> tuple[float, str]:
        """The splits of a row, on average, that `picked` gets by default; and the plan in words."""
        if self.machine is None:
            return 1, "torch path"
        cache = Cache(self.k, self.v, self.lengths[0], 0, self.rows[0], None, None)
        shape = shape_of(self.q[0], cache, UNLIMITED, self.shape.latent)
        plan = plan_for(shape, self.machine, 0, None)
        schedule = "balanced" if plan.balanced else "fixed"
        words = f"{schedule}; tiles of {plan.tile.m} queries by {plan.tile.n} keys"
        return plan.workers / (self.shape.batch if plan.balanced else 1), words

    def check(self, result: Tensor, causal: bool = True, tolerance: float | None = None) -> float:
        """The first copy's relative error against float32, in its worst row. Zeros give 1.

        The reference has the same quantised cache, so an fp8 cache's own rounding is no error.
        By row, because a long row's results are small, and would hide among a short row's. An error
        above `tolerance` raises `WrongResult`. The default suits a kernel that sums in float32.
        """
        limit = _ERROR_EPS * torch.finfo(self.dtype).eps if tolerance is None else tolerance
        if not 0 <= limit < 1:
            raise ValueError(f"a tolerance is from 0 to below 1, the error of zeros; not {limit}")
        if not isinstance(result, Tensor):
            raise WrongResult(f"it returns {type(result).__name__}, not a tensor")
        shape = [*self.q[0].shape[:3], self.v.shape[3]]
        if list(result.shape) != shape:
            raise WrongResult(f"shape {list(result.shape)}, not {shape}")
        rows = zip(result.cpu(), self._expected(causal), strict=True)
        error = max(relative_error(found, expected) for found, expected in rows)
        if not error <= limit:
            raise WrongResult(f"relative error {error:.2g} against float32, above {limit:.2g}")
        return error

    def replayed(self, call: Work) -> Tensor:
        """What a replay of `call` in a CUDA graph gives. A kernel that it missed leaves zeros."""
        with torch.cuda.stream(torch.cuda.current_stream()):  # a failed capture leaves its own set
            graph, result = capture(call, self.device)
        with torch.inference_mode():  # in which `call` may have made its result
            result.zero_()
        graph.replay()
        return result.cpu()

    def check_split(self, result: Tensor, unsplit: Tensor) -> tuple[float, float]:
        """The largest and mean difference. Results grow as a row shortens, and so do the limits."""
        difference = (result.float() - unsplit.float()).abs()
        most, mean = difference.max().item(), difference.mean().item()
        shortest = max(1, int(self.lengths[0].min()) - self.shape.queries)
        scale = max(1, _SPLIT_CONTEXT / shortest) ** 0.5
        if not (most <= scale * _SPLIT_MAX and mean <= scale * _SPLIT_MEAN):
            raise WrongResult(
                f"differs from one split by {most:.2g} at most, {mean:.2g} on average"
            )
        return most, mean

    def _expected(self, causal: bool) -> Tensor:
        if causal not in self._references:
            rows = [self._expected_row(b, causal) for b in range(self.shape.batch)]
            self._references[causal] = torch.stack(rows).cpu()
        return self._references[causal]

    def _expected_row(self, b: int, causal: bool) -> Tensor:
        """Attention in float32, a KV head at a time to bound its memory. Returns (Sq, Hq, Dv)."""
        row, length = int(self.rows[0][b]), int(self.lengths[0][b])
        k_descale, v_descale = self.descales or (1, 1)
        q, qv = self.q[0][b], self.qv[0]
        if qv is not None:
            q = torch.cat([q, qv[b]], -1)
        slots = torch.arange(length, device=self.device)
        later = slots > slots[-self.shape.queries :, None, None]  # (Sq, 1, keys)
        results = []
        for head, group in enumerate(q.float().chunk(self.shape.kv_heads, 1)):
            k = k_descale * self.k[row, :length, head].float()
            v = v_descale * self.v[row, :length, head].float()
            if qv is not None:
                k = torch.cat([k, v], -1)
            scores = group @ k.T * q.shape[-1] ** -0.5  # (Sq, group, keys)
            if causal:
                scores.masked_fill_(later, -torch.inf)
            results.append(scores.softmax(-1) @ v)
        return torch.cat(results, 1)

    def _call(self, copy: int, k: Tensor, v: Tensor, **options: Any) -> Call:
        options |= self._descale_arguments
        if self.qv[copy] is not None:
            options["qv"] = self.qv[copy]
        reason = self._refusal()

        def refuse(*_: Any, **__: Any) -> Tensor:
            raise Unsupported(reason)

        attend = refuse if reason else flash_attn_with_kvcache
        return functools.partial(attend, self.q[copy], k, v, causal=True, **options)

    def _refusal(self) -> str:
        """Why labkit cannot run this workload, or "" if it can."""
        if self.device.type == "cuda" and self.machine is None:
            return "labkit's kernels need Triton and an NVIDIA GPU from Ampere on"
        if self.descales and not takes_fp8(self.device):
            return "labkit needs a GPU from Ada on for an fp8 cache"
        most_channels = MOST_CHANNELS_BESIDE_LATENT if self.shape.latent else MOST_CHANNELS
        if self.shape.dim > most_channels:
            return f"labkit takes a head dimension of at most {most_channels}"
        if self.shape.batch > MOST_ROWS:
            return f"labkit takes a batch of at most {MOST_ROWS}"
        return ""


def _quantised(cache: Tensor, descale: float) -> Tensor:
    """It works in place, since an append's float32 copy of a whole cache may not fit."""
    return cache.div_(descale).clamp_(-LARGEST_FP8, LARGEST_FP8).to(FP8)


def _rows_of(cache: Tensor, rows: Tensor) -> Tensor:
    """`cache[rows]`. Not every device can index fp8, so that is moved as bytes."""
    return cache.view(torch.uint8)[rows].view(cache.dtype) if cache.itemsize == 1 else cache[rows]
