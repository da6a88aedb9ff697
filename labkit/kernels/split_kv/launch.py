"""Launch the kernels for checked operands. Nothing here waits for the device or keeps memory.

`dependent` launches a kernel as a programmatic dependent of the one before, which needs Hopper.
Arguments are passed by position, in the order of the kernels' signatures, to save host time.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..launcher import fix_cache_keys, launch
from ..shortcuts import empty
from ..sizes import ceil_div, power_of_two
from .append import append_kernel
from .attend import attend_kernel
from .combine import combine_kernel
from .operands import UNLIMITED, Cache, Rotary, Scoring
from .plans import ENTRY_TAIL, Plan, slot_count
from .tiles import block_width

_APPEND_HEADS = 8  # that one program stores
_MOST_MERGING_PROGRAMS = 512
_MOST_RUNS = 4  # in a block of keys; with more, one page lookup for each slot is cheaper

fix_cache_keys(append_kernel, attend_kernel, combine_kernel)


def attend(
    q: Tensor, cache: Cache, scoring: Scoring, plan: Plan, with_lse: bool, dependent: bool
) -> tuple[Tensor, Tensor | None]:
    """Return the result for q [B, Sq, Hq, D], and if asked its log-sum-exp [B, Hq, Sq]."""
    batch, queries, heads, dim = q.shape
    k, v = cache.k, cache.v
    qv, v_dim = scoring.qv, v.shape[3]
    tile = plan.tile
    block_b = power_of_two(batch, 32) if plan.balanced else 0
    out = empty(q, (batch, queries, heads, v_dim))
    lse = empty(q, (batch, heads, queries), torch.float32) if with_lse else None
    workspace = None
    if plan.workers > 1:
        entries = slot_count(batch, plan.workers, plan.balanced) * queries * heads
        workspace = empty(q, (entries * (plan.block_v + ENTRY_TAIL),), torch.float32)

    k_row, k_token, k_head = _strides_in_words(k)
    v_row, v_token, v_head = _strides_in_words(v)
    qv_strides = (0, 0, 0) if qv is None else qv.stride()[:3]
    strides = (*q.stride()[:3], k_row, k_head, v_row, v_head, *qv_strides)
    align = 1 if math.gcd(*strides, k_token, v_token) % 8 else 8  # 16 bytes, for wide loads
    paging = (0, 0, 0, 1)
    if cache.table is not None:
        page_size = k.shape[1]
        paging = (k_row, v_row, page_size, _run_length(page_size, tile.n, scoring))
    mask = scoring.mask
    mask_strides = (0, 0) if mask is None else mask.stride()[:2]
    mask_by_query = mask is not None and queries > 1
    indices = (cache.lengths, cache.rows, cache.leftpad)
    sizes = (cache.extra, cache.capacity, k.shape[0], batch, queries, plan.workers, scoring.left)
    share = ceil_div(2**32, plan.workers)

    grid = (plan.tiles_per_row, plan.workers, 1 if plan.balanced else batch)
    tensors = (
        q, k, v, out, lse, workspace,
        *indices, cache.table, scoring.slopes, mask, scoring.unmasked,
        cache.k_descale, cache.v_descale, scoring.sinks, qv,
    )  # fmt: skip
    numbers = (
        *sizes, scoring.right, share, scoring.scale, scoring.softcap,
        _row_stride(cache.table), _row_stride(scoring.slopes), *mask_strides,
        *[stride // align for stride in strides],
    )  # fmt: skip
    constants = (
        align, k_token, v_token, *paging, *_descale_strides(cache),
        heads, heads // k.shape[2], plan.pack, dim, v_dim,
        tile.m, tile.n, block_width(dim, k.itemsize), plan.block_v, block_b, tile.stages,
        scoring.softcap > 0, plan.interleaved, tile.stream_q, dependent, mask_by_query,
        tile.tma and _suits_tma(k, align) and _suits_tma(v, align), tile.wide,
    )  # fmt: skip
    launch(
        attend_kernel,
        grid,
        tensors,
        numbers,
        constants,
        per_sm=plan.per_sm,
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=False,
        launch_pdl=dependent,
    )
    if workspace is None:
        return out, lse

    merge = plan.merge
    output_tiles = ceil_div(queries * heads, merge.outputs)
    channel_tiles = ceil_div(v_dim, merge.channels)
    if plan.balanced:  # many rows need no merging, and programs that only exit still cost time
        output_tiles = min(output_tiles, ceil_div(_MOST_MERGING_PROGRAMS, channel_tiles * batch))
        block_n = tile.n
    else:  # the merge needs no lengths, so it has fewer variants to compile
        indices = (None, None, None)
        block_n = 0
    launch(
        combine_kernel,
        (output_tiles, channel_tiles, batch),
        (out, lse, workspace, *indices),
        (*sizes, heads),
        (v_dim, block_n, plan.block_v, block_b, *merge[:3], dependent),
        num_warps=merge.warps,
        num_stages=1,
        enable_fp_fusion=True,
        launch_pdl=dependent,
        maxnreg=128,  # left to aim at 64, ptxas issues the loads one after another
    )
    return out, lse


def append(
    q: Tensor, cache: Cache, k: Tensor, v: Tensor | None, rotary: Rotary | None, dependent: bool
) -> Tensor:
    """Store `k` and `v` in each row's last live slots, and return the queries to attend with."""
    batch, queries, heads, _ = q.shape
    _, new_tokens, kv_heads, dim = k.shape
    v_dim = cache.v.shape[3]
    page_size = 0 if cache.table is None else cache.k.shape[1]
    if rotary is None:
        rotated_q = q
        cos = sin = None
        positions = half = 0
        interleaved = advancing = False
        grid = (new_tokens, ceil_div(kv_heads, _APPEND_HEADS), batch)
    else:
        rotated_q = empty(q, q.shape)
        cos, sin, interleaved, advancing = rotary
        positions, half = cos.shape
        grid = (max(queries, new_tokens), ceil_div(heads, _APPEND_HEADS), batch)
    strided = (q, cache.k, cache.v, k, k if v is None else v)
    strides = [stride for tensor in strided for stride in tensor.stride()[:3]]

    tensors = (
        q, cache.k, cache.v, k, v, rotated_q, cos, sin,
        cache.lengths, cache.rows, cache.leftpad, cache.table, cache.k_descale, cache.v_descale,
    )  # fmt: skip
    numbers = (
        cache.extra, cache.capacity, cache.k.shape[0], queries, new_tokens, positions,
        int(advancing), *strides, _row_stride(cache.table),
    )  # fmt: skip
    constants = (
        *_descale_strides(cache), page_size, heads, kv_heads, dim, v_dim, half, interleaved,
        _APPEND_HEADS, power_of_two(dim), power_of_two(v_dim), dependent,
    )  # fmt: skip
    launch(
        append_kernel,
        grid,
        tensors,
        numbers,
        constants,
        enable_fp_fusion=False,
        launch_pdl=dependent,
    )
    return rotated_q


def _run_length(page_size: int, block_n: int, scoring: Scoring) -> int:
    """How many consecutive slots of a block share one page lookup."""
    if scoring.left != UNLIMITED:  # a window can start at any slot
        return 1
    run = math.gcd(page_size, block_n)
    return run if block_n <= _MOST_RUNS * run else 1


def _suits_tma(cache: Tensor, align: int) -> bool:
    """TMA needs strides and a start on 16 bytes, and slots that do not overlap."""
    return align > 1 and cache.data_ptr() % 16 == 0 and cache.stride(1) >= cache.shape[3]


def _strides_in_words(cache: Tensor) -> list[int]:
    """Those of a cache's rows, slots and heads, in 16-bit words."""
    return [stride * cache.itemsize // 2 for stride in cache.stride()[:3]]


def _descale_strides(cache: Cache) -> list[int]:
    """They are compiled in, since they do not vary with the batch or the lengths."""
    descales = (cache.k_descale, cache.v_descale)
    return [stride for x in descales for stride in ((0, 0) if x is None else x.stride())]


def _row_stride(x: Tensor | None) -> int:
    return x.stride(0) if x is not None and x.dim() == 2 else 0
