"""transformers' masks, and the span of keys that each row of one needs.

A mask is the one that `sdpa` gets, so a model may edit it or move it. The spans ride on it as an
attribute, which spares every layer from finding them again, and which an edited copy does not have.
"""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, sdpa_mask

MOST_QUERIES = 16  # up to here a step is a decode, as in checking a draft; more is a prefill


class Spans(NamedTuple):
    """Each is (B,) int32. With `ends` alone, the mask is causal up to one end for all rows."""

    leftpad: Tensor | None  # no query sees a key before this, or from the row's end on
    ends: Tensor
    unmasked: Tensor | None  # the keys that a lone query sees, which tells whether there are holes


def make_mask(*, config: Any = None, **given: Any) -> Tensor | None:
    """(B, 1, Sq, keys) bool, or None where the mask would be causal over all keys."""
    if reason := _why_not_routed(type(config).__module__):
        raise ValueError(reason)
    queries, offset = given["q_length"], given.get("q_offset", 0)
    plain = given.get("mask_function", causal_mask_function) is causal_mask_function
    plain = plain and given.get("attention_mask") is None
    if plain and queries == 1 and isinstance(offset, Tensor):  # a static cache, in fewer launches
        ends = _ends(given)
        keys = torch.arange(given["kv_length"], dtype=torch.int32, device=ends.device)
        return _with_spans(keys < ends[:, None, None, None], Spans(None, ends, None))
    mask = sdpa_mask(**given)
    if mask is None or queries > MOST_QUERIES:
        return mask
    mask = mask.contiguous()  # or `generate` makes a copy that is
    return _with_spans(mask, Spans(None, _ends(given), None) if plain else _found(mask))


def spans_of(mask: Tensor) -> Spans:
    attached = getattr(mask, "labkit_spans", None)
    return _found(mask) if attached is None else Spans(*attached)


def _with_spans(mask: Any, spans: Spans) -> Tensor:
    mask.labkit_spans = tuple(spans)
    return mask


def _ends(given: dict[str, Any]) -> Tensor:
    end = given.get("q_offset", 0) + (given["q_length"] - given.get("kv_offset", 0))
    return torch.empty(given["batch_size"], dtype=torch.int32, device=given["device"]).fill_(end)


def _found(mask: Tensor) -> Spans:
    queries, keys = mask.shape[2:]
    seen = (mask[:, 0, 0] if queries == 1 else mask[:, 0].any(1)).int()
    counted = torch.arange(1, keys + 1, dtype=torch.int32, device=mask.device)
    leftpad, ends = keys - (seen * counted.flip(0)).amax(1), (seen * counted).amax(1)
    return Spans(leftpad, ends, seen.sum(1, dtype=torch.int32) if queries == 1 else None)


@torch.compiler.assume_constant_result
def _why_not_routed(config_module: str) -> str:
    """Such a model would add this mask to its scores, or find none, and silently see the future."""
    module = sys.modules.get(config_module.replace(".configuration_", ".modeling_"))
    if module is None or ".modeling_" not in module.__name__:
        return ""
    own = [name for name, x in vars(module).items() if isinstance(x, type) and "Attention" in name]
    own = [name for name in own if issubclass(getattr(module, name), torch.nn.Module)]
    if not own or hasattr(module, "ALL_ATTENTION_FUNCTIONS"):
        return ""
    return (
        f"{own[0]} computes attention itself, and not through transformers' AttentionInterface; "
        'load this model without attn_implementation="labkit"'
    )
