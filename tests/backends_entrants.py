"""Functions that a user might enter, with the arguments of `flash_attn_with_kvcache`."""

import torch


def plain(
    q, k_cache, v_cache, cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None,
    softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
):  # fmt: skip
    """Textbook attention, all of it in the inputs' dtype."""
    if cache_batch_idx is not None:
        k_cache, v_cache = k_cache[cache_batch_idx], v_cache[cache_batch_idx]
    batch, queries, heads, dim = q.shape
    _, keys, kv_heads, _ = k_cache.shape
    k, v = (x.repeat_interleave(heads // kv_heads, 2) for x in (k_cache, v_cache))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (softmax_scale or dim**-0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    key_at = torch.arange(keys, device=q.device)
    ends = keys if cache_seqlens is None else cache_seqlens.view(batch, 1, 1, 1)
    query_at = ends - queries + torch.arange(queries, device=q.device)[:, None]
    seen = key_at <= query_at if causal else key_at < ends
    if cache_leftpad is not None:
        seen = seen & (key_at >= cache_leftpad.view(batch, 1, 1, 1))
    if window_size[0] >= 0:
        seen = seen & (key_at >= query_at - window_size[0])
    weights = scores.masked_fill(~seen, -torch.inf).softmax(-1).nan_to_num()
    return torch.einsum("bhqk,bkhd->bqhd", weights, v)


def fp8_cache(q, k_cache, v_cache, **options):
    k_cache, v_cache = (x.to(torch.float8_e4m3fn).to(q.dtype) for x in (k_cache, v_cache))
    return plain(q, k_cache, v_cache, **options)


fp8_cache.tolerance = 0.15


def decode_only(q, k_cache, v_cache, causal, cache_seqlens=None):
    if q.shape[1] > 1:
        raise NotImplementedError("one query token only")
    return plain(q, k_cache, v_cache)
