"""A user's function with the arguments of `flash_attn_with_kvcache`, as a model's attention."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from labkit.attention.backends import Call, Form
from labkit.bench import Unsupported, WrongResult, replays_correctly
from labkit.study import Contestant

from . import parity


class ContestantAttention:
    """Calls `function` on the attention calls of one point, and checks it.

    The function gets token-major views of the model's own tensors, so nothing is copied. It gets
    only the keywords that the call needs, so one without `softcap` serves every layer without one.
    With `masked`, it gets `cache_leftpad` even where no row is padded, as `generate` would give it.
    """

    def __init__(self, contestant: Contestant, masked: bool = False) -> None:
        self.form = Form(contestant.name, "", lambda call: functools.partial(self._attend, call))
        self.worst_error = 0.0  # of the calls that were checked
        self.tolerance = contestant.tolerance
        self._function = contestant.function
        self._masked = masked
        self._mask_keywords: dict[torch.Size, dict[str, Any]] = {}

    def attend_and_check(self, call: Call) -> Tensor:
        """Attend, and raise `WrongResult` if the result is off or an input has changed.

        A changed input is put back, since the other variants share it.
        """
        inputs = {"q": call.q, "k_cache": call.k, "v_cache": call.v} | self._keywords(call)
        before = {name: x.clone() for name, x in inputs.items() if isinstance(x, Tensor)}
        try:
            out = self._attend(call)
        finally:
            changed = [name for name, x in before.items() if not torch.equal(inputs[name], x)]
            for name in changed:
                inputs[name].copy_(before[name])
        if changed:
            raise WrongResult(f"it changes {', '.join(changed)}, which the next call must read too")
        try:
            self.worst_error = max(self.worst_error, self._check(call, out))
        except WrongResult as fault:
            advice = f"if it is lossy by design, set {self.form.backend}.tolerance"
            raise WrongResult(f"{fault}; {advice}") from None
        return out

    def replays(self, call: Call) -> bool:
        """Whether a CUDA graph of this call holds all of the function's work.

        The queries change sign between runs, so a result that is left from the capture is wrong.
        """
        call = replace(call, q=call.q.clone())
        work, check = functools.partial(self._attend, call), functools.partial(self._check, call)
        return replays_correctly(work, check, call.q.neg_, call.q.device)

    def _check(self, call: Call, out: Tensor) -> float:
        limit = parity.default_tolerance(call) if self.tolerance is None else self.tolerance
        return parity.check(call, out, limit)

    def _attend(self, call: Call) -> Tensor:
        q, k_cache, v_cache = (x.transpose(1, 2) for x in (call.q, call.k, call.v))
        out = self._function(q, k_cache, v_cache, **self._keywords(call))
        shape = (*q.shape[:3], v_cache.shape[3])
        if not isinstance(out, Tensor) or out.shape != shape:
            found = list(out.shape) if isinstance(out, Tensor) else type(out).__name__
            raise WrongResult(f"it returns {found}, not a tensor of {list(shape)}")
        return out.to(q.dtype).contiguous()

    def _keywords(self, call: Call) -> dict[str, Any]:
        keywords: dict[str, Any] = {"causal": True}
        if call.scale is not None and not math.isclose(call.scale, call.q.shape[3] ** -0.5):
            keywords["softmax_scale"] = call.scale
        if call.softcap:
            keywords["softcap"] = call.softcap
        if call.mask is not None:
            keywords |= self._in_place_of(call.mask)
        return keywords

    def _in_place_of(self, mask: Tensor) -> dict[str, Any]:
        """A point repeats one step, so each mask is read once, before the timing and its graph."""
        if mask.shape not in self._mask_keywords:
            self._mask_keywords[mask.shape] = mask_keywords(mask, self._masked)
        return self._mask_keywords[mask.shape]


def mask_keywords(mask: Tensor, always_leftpad: bool = False) -> dict[str, Any]:
    """Say a causal mask [batch, 1, queries, keys] by lengths, left padding and a window."""
    batch, _, queries, keys = mask.shape
    rows = mask[:, 0]
    leftpad = rows.any(1).int().argmax(1).int()
    window = max(int(row[-1].count_nonzero()) for row in rows)
    key_at = torch.arange(keys, device=mask.device)
    query_at = key_at[keys - queries :, None]
    in_window = (key_at <= query_at) & (key_at > query_at - window)
    for row, first_key in zip(rows, leftpad, strict=True):
        if not torch.equal(row, in_window & (key_at >= first_key)):
            raise Unsupported("flash_attn_with_kvcache has no arguments for this layer's mask")

    keywords: dict[str, Any] = {"cache_seqlens": leftpad.new_full((batch,), keys)}
    if always_leftpad or leftpad.any():
        keywords["cache_leftpad"] = leftpad
    if window < keys - int(leftpad.min()):
        keywords["window_size"] = (window - 1, 0)
    return keywords
