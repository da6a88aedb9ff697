"""Unit-normal inputs for one decode step, in enough copies that no timed call finds them in L2."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..attention import flash_attn_with_kvcache
from ..attention.checks import MOST_CHANNELS, MOST_ROWS
from ..attention.eager import machine_of, shape_of
from ..errors import Unsupported
from ..hardware.device import l2_bytes
from ..kernels.graphs import capture
from ..kernels.sizes import ceil_div
from ..kernels.split_kv import reference
from ..kernels.split_kv.operands import UNLIMITED, Cache, Scoring
from ..kernels.split_kv.plans import Shape, plan_for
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
        dtype: Of the queries and the cache.
        device: Where they are made.
    """

    def __init__(
        self,
        layout: tuple[int, int, int],
        lengths: Sequence[int],
        queries: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        heads, kv_heads, dim = layout
        batch, context = len(lengths), max(lengths)
        self.shape = Shape(batch, queries, heads, kv_heads, dim, context, batch > 1, False)
        self.device = device
        self.machine = machine_of(device)
        self.bytes = 2 * dim * dtype.itemsize * (sum(lengths) * kv_heads + batch * queries * heads)
        self.cache_state = "warm"
        self.calls_a_sample = copies = 1
        if device.type == "cuda":
            self.cache_state = "cold"
            self.calls_a_sample = min(ceil_div(_SAMPLE_BYTES, self.bytes), _MOST_CALLS)
            calls_between_uses = ceil_div(_REUSE_L2S * (l2_bytes(device) or 0), self.bytes)
            copies = min(self.calls_a_sample, max(calls_between_uses, 1))
        like: dict[str, Any] = {"dtype": dtype, "device": device}
        self.q = torch.randn(copies, batch, queries, heads, dim, **like).unbind()
        self.k, self.v = torch.randn(2, copies * batch + 1, context, kv_heads, dim, **like)
        order = torch.randperm(len(self.k), dtype=torch.int32, device=device)
        self.rows = [rows.clone() for rows in order[1:].view(copies, batch)]
        self.lengths = [order.new_tensor(lengths) for _ in range(copies)]
        self._cache = Cache(self.k, self.v, self.lengths[0], 0, self.rows[0], None, None)
        self._references: dict[int, Tensor] = {}

    def sample(self, calls: Sequence[Work], share: float = 1) -> list[Work]:
        """Cycle through the copies' `calls` to fill one timing sample, or a `share` of one."""
        return [calls[i % len(calls)] for i in range(max(1, round(share * self.calls_a_sample)))]

    def picked(self, **options: Any) -> list[Call]:
        """labkit with the rows' indices and lengths on the device, as a server would call it."""
        return self._picked_from(self.k, self.v, **options)

    def roomy(self, capacity: int) -> list[Call]:
        """`picked`, in rows with room for `capacity` tokens. Dead slots lie over the next rows."""
        spare = (capacity - self.shape.keys) * self.k.stride(1)
        if spare <= 0:
            return self.picked()
        shape = (len(self.k), capacity, *self.k.shape[2:])
        k, v = (
            torch.cat([x.flatten(), x.new_zeros(spare)]).as_strided(shape, x.stride())
            for x in (self.k, self.v)
        )
        return self._picked_from(k, v)

    def _picked_from(self, k: Tensor, v: Tensor, **options: Any) -> list[Call]:
        return [
            self._call(q, k, v, cache_batch_idx=rows, cache_seqlens=lengths, **options)
            for q, rows, lengths in zip(self.q, self.rows, self.lengths, strict=True)
        ]

    @functools.cached_property
    def gathered(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """q, k and v of each copy, with its rows in order."""
        return [(q, self.k[rows], self.v[rows]) for q, rows in zip(self.q, self.rows, strict=True)]

    def plain(self) -> list[Call]:
        """labkit on what the peers get: gathered rows that are full."""
        return [self._call(*inputs) for inputs in self.gathered]

    def paged(self, size: int) -> list[Call]:
        """labkit on the same tokens, in pages of `size` that are shuffled across all rows."""
        row_pages = ceil_div(self.shape.keys, size)
        order = torch.randperm(len(self.k) * row_pages, device=self.device).view(-1, row_pages)
        # Zeros, since a function that masks a last page's unused slots would still spread a NaN.
        k, v = pools = self.k.new_zeros(2, order.numel(), size, *self.k.shape[2:])
        slots = torch.arange(self.shape.keys, device=self.device)
        for pool, cache in zip(pools, (self.k, self.v), strict=True):
            pool[order[:, slots // size], slots % size] = cache
        return [
            self._call(q, k, v, page_table=order[rows].int(), cache_seqlens=lengths)
            for q, rows, lengths in zip(self.q, self.rows, self.lengths, strict=True)
        ]

    def heuristic(self) -> tuple[float, str]:
        """The splits of a row, on average, that `picked` gets by default; and the plan in words."""
        if self.machine is None:
            return 1, "torch path"
        plan = plan_for(shape_of(self.q[0], self._cache, UNLIMITED), self.machine, 0, None)
        schedule = "balanced" if plan.balanced else "fixed"
        words = f"{schedule}; tiles of {plan.tile.m} queries by {plan.tile.n} keys"
        return plan.workers / (self.shape.batch if plan.balanced else 1), words

    def check(self, result: Tensor, causal: bool = True, tolerance: float | None = None) -> float:
        """The first copy's relative error against float32, in its worst row. Zeros give 1.

        By row, because a long row's results are small, and would hide among a short row's. An error
        above `tolerance` raises `WrongResult`. The default suits a kernel that sums in float32.
        """
        limit = _ERROR_EPS * torch.finfo(self.k.dtype).eps if tolerance is None else tolerance
        if not 0 <= limit < 1:
            raise ValueError(f"a tolerance is from 0 to below 1, the error of zeros; not {limit}")
        if not isinstance(result, Tensor):
            raise WrongResult(f"it returns {type(result).__name__}, not a tensor")
        if result.shape != self.q[0].shape:
            raise WrongResult(f"shape {list(result.shape)}, not {list(self.q[0].shape)}")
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
        right = 0 if causal or self.shape.queries == 1 else UNLIMITED
        if right not in self._references:
            scoring = Scoring(self.shape.dim**-0.5, 0, None, UNLIMITED, right)
            result = reference.attend(self.q[0].float(), self._cache, scoring, 1)[0]
            self._references[right] = result.cpu()
        return self._references[right]

    def _call(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Call:
        reason = self._refusal()

        def refuse(*_: Any, **__: Any) -> Tensor:
            raise Unsupported(reason)

        attend = refuse if reason else flash_attn_with_kvcache
        return functools.partial(attend, q, k, v, causal=True, **options)

    def _refusal(self) -> str:
        """Why labkit cannot run this workload, or "" if it can."""
        if self.device.type == "cuda" and self.machine is None:
            return "labkit's kernels need Triton and an NVIDIA GPU from Ampere on"
        if self.shape.dim > MOST_CHANNELS:
            return f"labkit takes a head dimension of at most {MOST_CHANNELS}"
        if self.shape.batch > MOST_ROWS:
            return f"labkit takes a batch of at most {MOST_ROWS}"
        return ""
