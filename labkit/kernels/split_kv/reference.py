"""The same operations in plain torch, in float32, one row at a time.

It reads the lengths on the host, so it touches live slots alone. On a GPU that synchronises.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from .operands import Cache, Rotary, Scoring

_MOST_KEYS, _MOST_SCORES = 4096, 2**24  # at once, so that memory does not grow with the context


def live_rows(cache: Cache, batch: int) -> Iterator[tuple[int, int, int, int]]:
    """(b, cache row, first live slot, end) for each row whose indices are in range."""
    lengths, firsts = (
        [0] * batch if x is None else x.tolist() for x in (cache.lengths, cache.leftpad)
    )
    rows = range(batch) if cache.rows is None else cache.rows.tolist()
    for b, (length, first, row) in enumerate(zip(lengths, firsts, rows, strict=True)):
        in_cache = cache.rows is None or 0 <= row < len(cache.k)
        if in_cache and first >= 0 and 0 <= length <= cache.capacity - cache.extra:
            yield b, row, first, length + cache.extra


def attend(q: Tensor, cache: Cache, scoring: Scoring, splits: int) -> tuple[Tensor, Tensor]:
    batch, queries, heads, dim = q.shape
    out = q.new_zeros(q.shape)
    lse = q.new_full((batch, heads, queries), math.inf, dtype=torch.float32)
    most = min(_MOST_KEYS, max(64, _MOST_SCORES // (heads * queries)))
    for b, row, first, end in live_rows(cache, batch):
        first = max(first, end - queries - scoring.left)
        x = torch.arange(end - queries, end, device=q.device)[:, None]
        query = q[b].transpose(0, 1).float().reshape(cache.k.shape[2], -1, dim)  # [Hkv, G * Sq, D]
        top = query.new_full((heads, queries, 1), -math.inf)
        weight, total = torch.zeros_like(top), query.new_zeros(heads, queries, dim)
        step = max(1, min(most, math.ceil((end - first) / max(splits, 1))))
        for start in range(first, end, step):
            stop = min(start + step, end)
            keys, values = (_read(x, cache.table, b, row, start, stop) for x in cache[:2])
            distance = torch.arange(start, stop, device=q.device) - x
            s = _scores((query @ keys.mT).view(heads, queries, -1), distance, scoring, b)
            new_top = torch.maximum(top, s.amax(-1, keepdim=True))
            shift = new_top.masked_fill(new_top == -math.inf, 0)
            p, decay = (s - shift).exp(), (top - shift).exp()
            top, weight = new_top, weight * decay + p.sum(-1, keepdim=True)
            total = total * decay + (p.view(*query.shape[:2], -1) @ values).view_as(total)
        out[b] = (total / weight.masked_fill(weight == 0, 1)).transpose(0, 1)
        lse[b] = (top + weight.log()).masked_fill(weight == 0, math.inf)[..., 0]
    return out, lse


def _scores(products: Tensor, distance: Tensor, scoring: Scoring, b: int) -> Tensor:
    """[Hq, Sq, keys], from q . k and from key slot minus query slot."""
    s = products * scoring.scale
    if scoring.softcap:
        s = scoring.softcap * torch.tanh(s / scoring.softcap)
    if (slopes := scoring.slopes) is not None:
        s = s - (slopes[b] if slopes.dim() == 2 else slopes)[:, None, None] * distance.abs()
    return s.masked_fill((distance < -scoring.left) | (distance > scoring.right), -math.inf)


def _read(store: Tensor, table: Tensor | None, b: int, row: int, start: int, stop: int) -> Tensor:
    """[Hkv, keys, D] in float32."""
    if table is None:
        return store[row, start:stop].transpose(0, 1).float()
    page, within, there = _pages(store, table[b], start, stop)
    found = store.new_zeros(stop - start, *store.shape[2:])
    found[there] = store[page, within]
    return found.transpose(0, 1).float()


def _pages(store: Tensor, table: Tensor, start: int, stop: int) -> tuple[Tensor, Tensor, Tensor]:
    """The page and entry of those slots whose page exists, and which slots they are."""
    slots = torch.arange(start, stop, device=store.device)
    page = table[slots // store.shape[1]]
    there = (page >= 0) & (page < len(store))
    return page[there], slots[there] % store.shape[1], there


def append(q: Tensor, cache: Cache, k: Tensor, v: Tensor, rotary: Rotary | None) -> Tensor:
    """Store `k` and `v` in each row's last live slots, and return the queries to attend with."""
    turned = q if rotary is None else q.clone(memory_format=torch.contiguous_format)
    for b, row, _, end in live_rows(cache, len(q)):
        length, key = end - k.shape[1], k[b]
        if rotary is not None:
            key = _turned(key, rotary, length, 1)
            turned[b] = _turned(q[b], rotary, length, rotary.advancing)
        for store, new in ((cache.k, key), (cache.v, v[b])):
            if cache.table is None:
                store[row, length:end] = new
            else:
                page, within, there = _pages(store, cache.table[b], length, end)
                store[page, within] = new[there]
    return turned


def _turned(x: Tensor, rotary: Rotary, length: int, advance: int) -> Tensor:
    """x [tokens, heads, D], with token t at position `length + t * advance`."""
    positions, half = rotary.cos.shape
    at = (length + torch.arange(len(x), device=x.device) * advance).clamp(max=positions - 1)
    cos, sin = rotary.cos[at, None].float(), rotary.sin[at, None].float()
    if rotary.interleaved:
        first, second = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    else:
        first, second = slice(0, half), slice(half, 2 * half)
    a, b, turned = x[..., first].float(), x[..., second].float(), x.clone()
    turned[..., first], turned[..., second] = a * cos - b * sin, b * cos + a * sin
    return turned
