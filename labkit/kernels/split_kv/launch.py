"""Launch the kernels for checked operands. Nothing here waits for the device or keeps memory."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..launcher import launch
from ..sizes import ceil_div, power_of_two
from .append import append_kernel
from .attend import attend_kernel
from .combine import combine_kernel
from .operands import UNLIMITED, Cache, Rotary, Scoring
from .plans import ENTRY_TAIL, Plan, slot_count

_APPEND_HEADS = 8
_MOST_MERGERS = 512
_MOST_RUNS = 4  # in a block of keys; with more, one page lookup for each slot is cheaper


def attend(
    q: Tensor, cache: Cache, scoring: Scoring, plan: Plan, with_lse: bool, dependent: bool
) -> tuple[Tensor, Tensor | None]:
    batch, queries, heads, dim = q.shape
    k, v, table, slopes, tile = cache.k, cache.v, cache.table, scoring.slopes, plan.tile
    block_d, block_b = plan.block_d, power_of_two(batch, 32) if plan.balanced else 0
    out = q.new_empty(q.shape)
    lse = q.new_empty((batch, heads, queries), dtype=torch.float32) if with_lse else None
    workspace = None
    if plan.workers > 1:
        entries = slot_count(batch, plan.workers, plan.balanced) * queries * heads
        workspace = q.new_empty(entries * (block_d + ENTRY_TAIL), dtype=torch.float32)

    (k_row, k_token, k_head, _), (v_row, v_token, v_head, _) = k.stride(), v.stride()
    strides = (*q.stride()[:3], k_row, k_head, v_row, v_head)
    align = 1 if math.gcd(*strides, k_token, v_token) % 8 else 8  # 16 bytes, for wide loads
    paging = (0, 0, 0, 1)
    if table is not None:
        aligned = scoring.left == UNLIMITED  # a window can start at any slot
        run = math.gcd(k.shape[1], tile.n) if aligned else 1
        paging = (k_row, v_row, k.shape[1], run if tile.n <= _MOST_RUNS * run else 1)
    indices, mask = (cache.lengths, cache.rows, cache.leftpad), scoring.mask
    sizes = (cache.extra, cache.capacity, k.shape[0], batch, queries, plan.workers, scoring.left)
    launch(
        attend_kernel, (plan.lanes, plan.workers, 1 if plan.balanced else batch),
        (q, k, v, out, lse, workspace, *indices, table, slopes, mask, scoring.unmasked),
        (*sizes, scoring.right, ceil_div(2**32, plan.workers), scoring.scale, scoring.softcap,
         _row_stride(table), _row_stride(slopes), *((0, 0) if mask is None else mask.stride()[:2]),
         *[stride // align for stride in strides]),
        (align, k_token, v_token, *paging, heads, heads // k.shape[2], plan.pack, dim,
         tile.m, tile.n, block_d, block_b, scoring.softcap > 0, plan.woven, tile.stream_q,
         dependent, mask is not None and queries > 1),
        per_sm=plan.per_sm, num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=False,
        launch_pdl=dependent,
    )  # fmt: skip
    if workspace is not None:
        merge = plan.merge
        across, down = ceil_div(queries * heads, merge.results), ceil_div(dim, merge.channels)
        if plan.balanced:  # many rows need no merging, and programs that only exit still cost time
            across = min(across, ceil_div(_MOST_MERGERS, down * batch))
        launch(
            combine_kernel, (across, down, batch),
            (out, lse, workspace, *(indices if plan.balanced else [None] * 3)), (*sizes, heads),
            (dim, tile.n * plan.balanced, block_d, block_b, *merge[:3], dependent),
            num_warps=merge.warps, num_stages=1, enable_fp_fusion=True, launch_pdl=dependent,
            maxnreg=128,  # left to aim at 64, ptxas issues the loads one after another
        )  # fmt: skip
    return out, lse


def append(
    q: Tensor, cache: Cache, k: Tensor, v: Tensor | None, rotary: Rotary | None, dependent: bool
) -> Tensor:
    """Store `k` and `v` in each row's last live slots, and return the queries to attend with."""
    batch, queries, heads, dim = q.shape
    new_tokens, kv_heads, table = k.shape[1], k.shape[2], cache.table
    turned = q if rotary is None else q.new_empty(q.shape)
    cos, sin, interleaved, advancing = rotary or (None, None, False, False)
    positions, half = (0, 0) if cos is None else cos.shape
    tokens, widest = (max(queries, new_tokens), heads) if rotary else (new_tokens, kv_heads)
    strides = [n for x in (q, cache.k, cache.v, k, k if v is None else v) for n in x.stride()[:3]]
    launch(
        append_kernel, (tokens, ceil_div(widest, _APPEND_HEADS), batch),
        (q, cache.k, cache.v, k, v, turned, cos, sin,
         cache.lengths, cache.rows, cache.leftpad, table),
        (cache.extra, cache.capacity, cache.k.shape[0], queries, new_tokens, positions,
         int(advancing), *strides, _row_stride(table)),
        (0 if table is None else cache.k.shape[1], heads, kv_heads, dim, half, interleaved,
         _APPEND_HEADS, power_of_two(dim), dependent),
        enable_fp_fusion=False, launch_pdl=dependent,
    )  # fmt: skip
    return turned


def _row_stride(x: Tensor | None) -> int:
    return x.stride(0) if x is not None and x.dim() == 2 else 0
