"""One call of a model's attention function, and the switch that sends it to a chosen backend."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from ...attention.interface import check_features
from ...attention.masks import make_mask
from ...attention.prefill import causal_mask
from ...bench import WrongResult

ROUTED, ROUTED_UNMASKED = "labkit_study", "labkit_study_unmasked"  # attention implementations
_LIMITS = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}
_CHECKED_QUERIES = 32


@dataclass(frozen=True)
class Call:
    q: Tensor  # (B, Hq, Sq, D)
    k: Tensor  # (B, Hkv, keys, D)
    v: Tensor
    mask: Tensor | None  # (B, 1, Sq, keys) bool; without one it is causal
    scale: float | None = None
    softcap: float | None = None

    @property
    def decoding(self) -> bool:
        return self.q.shape[2] == 1


Attend = Callable[[Call], Tensor]  # to (B, Sq, Hq, D)
_chosen: list[Attend] = []


@contextlib.contextmanager
def using(attend: Attend) -> Iterator[None]:
    """Inside, a model whose implementation is `ROUTED` attends with this."""
    _chosen.append(attend)
    try:
        yield
    finally:
        _chosen.pop()


def attend_as_chosen(call: Call) -> Tensor:
    return _chosen[-1](call)


def _routed(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    check_features(options)
    mask = attention_mask
    if options.get("position_bias") is not None or not (mask is None or mask.dtype == torch.bool):
        raise NotImplementedError("the layer adds a bias to its scores")
    scoring = options.get("scaling"), options.get("softcap")
    return attend_as_chosen(Call(q, k, v, mask, *scoring)), None


AttentionInterface.register(ROUTED, _routed)
AttentionInterface.register(ROUTED_UNMASKED, _routed)
AttentionMaskInterface.register(ROUTED, make_mask)


def is_plain(mask: Tensor) -> bool:
    """Whether a mask hides only the future, so that it can be left out."""
    plain = causal_mask(mask, mask.mT, None)
    return mask.dtype == torch.bool and all(torch.equal(row[0], plain) for row in mask)


def check(call: Call, out: Tensor) -> float:
    """The worst relative error of a token's result, against float32, over 32 spread queries."""
    (batch, heads, queries, dim), (_, kv_heads, keys, _) = call.q.shape, call.k.shape
    at = (
        torch.linspace(0, queries - 1, min(queries, _CHECKED_QUERIES)).round().long().to(out.device)
    )
    errors = []
    for b in range(batch):
        q = call.q[b, :, at].float().reshape(kv_heads, -1, dim)
        scores = (q @ call.k[b].float().mT).view(heads, len(at), keys)
        scores *= dim**-0.5 if call.scale is None else call.scale
        if call.softcap:
            scores = call.softcap * torch.tanh(scores / call.softcap)
        seen = torch.arange(keys, device=out.device) <= at[:, None] + keys - queries
        seen = seen if call.mask is None else call.mask[b, 0, at]
        weights = scores.masked_fill(~seen, -torch.inf).softmax(-1).view(kv_heads, -1, keys)
        right = (weights @ call.v[b].float()).view(heads, len(at), -1).transpose(0, 1).flatten(1)
        error = (out[b, at].float().flatten(1) - right).norm(dim=1) / right.norm(dim=1)
        errors.append(error[seen.any(1)])  # padding sees no key
    worst, limit = torch.cat(errors).max().item(), _LIMITS[call.q.dtype]
    if not out.isfinite().all():
        raise WrongResult("the result is not finite")
    if not worst <= limit:
        raise WrongResult(f"relative error {worst:.2g}, above {limit:g}")
    return worst
