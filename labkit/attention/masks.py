"""transformers' masks, and the span of keys that each row of one needs.

A mask is the one that `sdpa` gets, so a model may edit it or move it. The spans ride on it as an
attribute, which spares every layer from finding them again. They count only while the mask cannot
have changed: it is not edited, and it was made in the graph that uses it, or both are in none.
"""

from __future__ import annotations

import contextlib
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
    unrouted, needs_mask = _habits_of(type(config).__module__)
    if unrouted:  # it would add this mask to its scores, or find none, and see the future
        raise ValueError(
            f"{unrouted} computes attention itself, and not through transformers' "
            'AttentionInterface; use attn_implementation="eager"'
        )
    if needs_mask:
        given["allow_is_causal_skip"] = False
    if given["q_length"] > MOST_QUERIES:
        return sdpa_mask(**given)
    counting_edits = not torch.compiler.is_compiling() and torch.is_inference_mode_enabled()
    with torch.inference_mode(False) if counting_edits else contextlib.nullcontext():
        return _decode_mask(given)


def spans_of(mask: Tensor) -> Spans:
    attached = getattr(mask, "labkit_spans", None)
    return Spans(*attached[1:]) if attached and attached[0] == _stamp(mask) else _found(mask)


def _decode_mask(given: dict[str, Any]) -> Tensor | None:
    plain = given.get("mask_function", causal_mask_function) is causal_mask_function
    plain = plain and given.get("attention_mask") is None
    mask: Any
    if plain and given["q_length"] == 1 and isinstance(given.get("q_offset"), Tensor):
        spans = Spans(None, _ends(given), None)  # a static cache, in fewer launches
        keys = torch.arange(given["kv_length"], dtype=torch.int32, device=given["device"])
        mask = keys < spans.ends[:, None, None, None]
    elif (mask := sdpa_mask(**given)) is None:
        return None
    else:
        mask = mask.contiguous()  # or `generate` makes a copy that is
        spans = Spans(None, _ends(given), None) if plain else _found(mask)
    mask.labkit_spans = (_stamp(mask), *spans)
    return mask


def _stamp(mask: Tensor) -> str:
    if torch.compiler.is_compiling():
        return "compiled"
    captured = mask.is_cuda and torch.cuda.is_current_stream_capturing()
    return "" if mask.is_inference() else f"edits {mask._version}, captured {captured}"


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
def _habits_of(config_module: str) -> tuple[str, bool]:
    """A model's attention class, if it avoids the interface; and whether it knows only `eager`."""
    module = sys.modules.get(config_module.replace(".configuration_", ".modeling_"))
    if module is None or ".modeling_" not in module.__name__:
        return "", False
    classes = [x for x in vars(module).values() if isinstance(x, type)]
    own = [x.__name__ for x in classes if "Attention" in x.__name__ and hasattr(x, "forward")]
    if own and not hasattr(module, "ALL_ATTENTION_FUNCTIONS"):
        return own[0], False
    flags = ("_supports_sdpa", "_supports_flash_attn")
    return "", not any(getattr(x, flag, False) is True for x in classes for flag in flags)
