"""Contestants as a user would write them. Neither waits for the GPU."""

import torch


def plain(q, k, v, causal, cache_seqlens=None, cache_batch_idx=None, page_table=None):
    """Attention in the inputs' dtype throughout."""
    if page_table is not None:
        k, v = k[page_table].flatten(1, 2), v[page_table].flatten(1, 2)
    if cache_batch_idx is not None:
        k, v = k[cache_batch_idx], v[cache_batch_idx]
    _, queries, heads, dim = q.shape
    k, v = (x.transpose(1, 2).repeat_interleave(heads // x.shape[2], 1) for x in (k, v))
    keys = k.shape[2]
    lengths = keys if cache_seqlens is None else cache_seqlens[:, None, None, None]
    position = lengths - queries + torch.arange(queries, device=q.device)[:, None]
    hidden = torch.arange(keys, device=q.device) > position
    scores = (q.transpose(1, 2) @ k.mT * dim**-0.5).masked_fill(hidden, -torch.inf)
    return (scores.softmax(-1) @ v).transpose(1, 2)


def lossy(q, k, v, **options):
    """Attention over a cache that is rounded to FP8."""
    k, v = (x.to(torch.float8_e4m3fn).to(q.dtype) for x in (k, v))
    return plain(q, k, v, **options)


lossy.tolerance = 0.1
