"""Send checked arguments to the kernels or to the torch path.

`traced` has the same four functions for `torch.compile`: `reads_lengths`, `checked`, `append` and
`attend`.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from ..hardware.device import is_hopper, made_current, runs_triton
from ..kernels.shortcuts import note_reading
from ..kernels.split_kv import plans, reference, tiles
from ..kernels.split_kv.operands import UNLIMITED, Cache, Rotary, Scoring
from . import bounds, checks


@functools.cache
def machine_of(device: torch.device) -> tiles.Machine | None:
    """What the plans need to know of a device, or None where the kernels cannot run."""
    if not runs_triton(device):
        return None
    sms = torch.cuda.get_device_properties(device).multi_processor_count
    return tiles.Machine(sms, is_hopper(device))


def reads_lengths(device: torch.device) -> bool:
    """Whether a call brings the lengths to the host anyway, as the torch path does."""
    return machine_of(device) is None


def checked(cache: Cache, batch: int, reach: int) -> Cache:
    """Return the cache, or raise `IndexError` for a row that is out of range."""
    note_reading()
    bounds.check(cache, batch, reach)
    return cache


def shape_of(q: Tensor, cache: Cache, left: int, latent: int = 0) -> tiles.Shape:
    """What a plan is chosen by. `left` is the window's left side, and `latent` the width of qv."""
    batch, queries, heads, dim = q.shape
    keys = min(cache.capacity, left + queries)
    keys += -keys % 32  # no block is smaller, and growing lengths then share their plans
    ragged = batch > 1 and (cache.lengths is not None or cache.leftpad is not None)
    paged = cache.table is not None
    sizes = (batch, queries, heads, cache.k.shape[2], dim, keys)
    return tiles.Shape(*sizes, ragged, paged, cache.k.itemsize, latent)


def attend(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor | None, extra: int,
    rows: Tensor | None, leftpad: Tensor | None, table: Tensor | None,
    k_descale: Tensor | None, v_descale: Tensor | None,
    scale: float | None, softcap: float, slopes: Tensor | None, left: int, right: int,
    splits: int, packed: bool | None, with_lse: bool,
    sinks: Tensor | None = None, qv: Tensor | None = None,
    mask: Tensor | None = None, unmasked: Tensor | None = None, even: bool = False,
) -> list[Tensor]:  # fmt: skip
    """Return the result, and the log-sum-exp if it is asked for.

    The arguments are the fields of `Cache` and `Scoring`, one by one, because a custom operator
    takes no tuples. A window's side is -1 for no limit. `even` promises equal lengths.
    """
    checks.whole_words(k_cache, v_cache)
    cache = Cache(k_cache, v_cache, lengths, extra, rows, leftpad, table, k_descale, v_descale)
    cache = _dense_indices(cache)
    if q.shape[1] == 0:
        return results_like(q, v_cache, with_lse)
    left = UNLIMITED if left < 0 else left
    right = UNLIMITED if right < 0 else right
    latent = 0 if qv is None else qv.shape[3]
    scale = (q.shape[3] + latent) ** -0.5 if scale is None else scale
    if sinks is not None and sinks.itemsize == 1:  # Triton lacks some of the 8-bit floats
        sinks = sinks.float()
    slopes, mask, sinks, qv = map(_dense, (slopes, mask, sinks, qv))
    scoring = Scoring(scale, softcap, slopes, left, right, mask, unmasked, sinks, qv)
    if (machine := machine_of(q.device)) is None:
        with torch.autocast(q.device.type, enabled=False):
            out, lse = reference.attend(q, cache, scoring, splits)
    else:
        shape = shape_of(q, cache._replace(lengths=None) if even else cache, left, latent)
        plan = plans.plan_for(shape, machine, splits, packed)
        with made_current(q.device):
            out, lse = _launch().attend(_dense(q), cache, scoring, plan, with_lse, machine.hopper)
    return [out, lse] if with_lse else [out]


def append(q: Tensor, cache: Cache, k: Tensor, v: Tensor | None, rotary: Rotary | None) -> Tensor:
    """Store the new tokens, and return the queries to attend with, rotated if `rotary` says so."""
    if (machine := machine_of(q.device)) is None:
        return reference.append(q, cache, k, v, rotary)
    with made_current(q.device):
        return _launch().append(
            _dense(q), _dense_indices(cache), _dense(k), _dense(v), rotary, machine.hopper
        )


def _dense_indices(cache: Cache) -> Cache:
    k, v, lengths, extra, rows, leftpad, table, k_descale, v_descale = cache
    indices = (_dense(lengths), extra, _dense(rows), _dense(leftpad), _dense(table))
    return Cache(k, v, *indices, k_descale, v_descale)


def _dense(x: Any) -> Any:
    """The tensor with a last stride of 1, copied only if need be. None stays None."""
    return x if x is None or x.stride(-1) == 1 else x.contiguous()


@functools.cache
def _launch() -> Any:
    """The module that launches the kernels. It loads Triton, so it is imported on first use."""
    from ..kernels.split_kv import launch

    return launch


def results_like(q: Tensor, v_cache: Tensor, with_lse: bool) -> list[Tensor]:
    """Empty tensors with the shapes of what `attend` returns."""
    batch, queries, heads, _ = q.shape
    out = q.new_empty((batch, queries, heads, v_cache.shape[3]))
    return [out, q.new_empty((batch, heads, queries), dtype=torch.float32)] if with_lse else [out]
