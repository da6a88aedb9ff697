"""Check a backend's result against float32, for 32 queries spread over each row of the batch."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from labkit.attention.backends import Call
from labkit.bench import WrongResult

_LIMITS = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}
_CHECKED_QUERIES = 32
_MOST_DEFAULT_TOLERANCE = 0.25  # zeros give an error of 1


def check(call: Call, out: Tensor, limit: float | None = None) -> float:
    """Return the worst relative error of a token's result, or raise `WrongResult`.

    By default, the limit is that of a fused kernel, which keeps its scores in float32.
    """
    worst = _worst_error(call, out[:, _checked_queries(call)].flatten(2))
    if limit is None:
        limit = _LIMITS[call.q.dtype]
    if not out.isfinite().all():
        raise WrongResult("the result is not finite")
    if not worst <= limit:
        raise WrongResult(f"relative error {worst:.2g}, above {limit:.2g}")
    return worst


def default_tolerance(call: Call) -> float:
    """A fused kernel's limit, or twice the error of plain attention in the call's own dtype.

    Plain attention rounds its scores, so its error grows with their size.
    """
    plain = torch.stack([_attention(call, row, call.q.dtype) for row in range(len(call.q))])
    twice_plain = min(2 * _worst_error(call, plain), _MOST_DEFAULT_TOLERANCE)
    return max(_LIMITS[call.q.dtype], twice_plain)


def with_loud_edges(call: Call) -> Call:
    """Scale up the values just inside and just outside of what each checked query sees.

    Among thousands of keys, one too many or too few would hide in the rounding. At sqrt(keys) times
    its size, one value weighs as much as all the others together.
    """
    v = call.v.clone()
    keys = v.shape[2]
    for row in range(len(v)):
        seen = pad(_seen_keys(call, row), (1, 1))
        edges = (seen[:, 1:] != seen[:, :-1]).any(0)  # edge i lies just before key i
        beside_an_edge = edges[1:] | edges[:-1]
        v[row][:, beside_an_edge] *= keys**0.5
    return replace(call, v=v)


def _worst_error(call: Call, results: Tensor) -> float:
    """`results` are [batch, checked queries, heads * head_dim]."""
    errors = []
    for row, result in enumerate(results):
        reference = _attention(call, row, torch.float32)
        error = (result.float() - reference).norm(dim=1) / reference.norm(dim=1)
        errors.append(error[_seen_keys(call, row).any(1)])  # padding sees no key, so has no error
    return torch.cat(errors).max().item()


def _attention(call: Call, row: int, dtype: torch.dtype) -> Tensor:
    """Plain attention in `dtype` for a row's checked queries: [queries, heads * head_dim]."""
    queries = _checked_queries(call)
    _, heads, _, head_dim = call.q.shape
    _, kv_heads, keys, _ = call.k.shape
    q = call.q[row, :, queries].to(dtype).reshape(kv_heads, -1, head_dim)
    scores = (q @ call.k[row].to(dtype).mT).view(heads, len(queries), keys)
    scores *= head_dim**-0.5 if call.scale is None else call.scale
    if call.softcap:
        scores = call.softcap * torch.tanh(scores / call.softcap)
    weights = scores.masked_fill(~_seen_keys(call, row), -torch.inf).softmax(-1)
    out = weights.view(kv_heads, -1, keys) @ call.v[row].to(dtype)
    return out.view(heads, len(queries), -1).transpose(0, 1).flatten(1)


def _checked_queries(call: Call) -> Tensor:
    count = call.q.shape[2]
    spread = torch.linspace(0, count - 1, min(count, _CHECKED_QUERIES))
    return spread.round().long().to(call.q.device)


def _seen_keys(call: Call, row: int) -> Tensor:
    """[checked queries, keys], True where the query attends to the key."""
    queries = _checked_queries(call)
    if call.mask is not None:
        return call.mask[row, 0, queries]
    keys = call.k.shape[2]
    earlier_tokens = keys - call.q.shape[2]
    return torch.arange(keys, device=queries.device) <= queries[:, None] + earlier_tokens
