"""The columns of the study's points, and the checks of the parameters that give them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from types import SimpleNamespace

from labkit.attention import MOST_SPLITS

LAYOUT = ("heads", "kv_heads", "head_dim")
SHAPE = (*LAYOUT, "context", "batch_size")
GRID = ("context", "batch_size", "query_len")


def parse_shape(text: str) -> dict[str, int]:
    """Read a shape such as `64/8/128/4096/1`."""
    parts = [part.strip() for part in text.split("/")]
    if len(parts) != len(SHAPE) or not all(re.fullmatch(r"[1-9][0-9]{0,8}", x) for x in parts):
        raise ValueError(f"shapes: {text!r} is not {'/'.join(SHAPE)}, as in 64/8/128/4096/1")
    return dict(zip(SHAPE, map(int, parts), strict=True))


def check_layout(shape: Mapping[str, int]) -> None:
    if shape["heads"] % shape["kv_heads"]:
        raise ValueError(f"{shape}: kv_heads must divide heads")


def check_grids(p: SimpleNamespace) -> None:
    """Refuse parameters that would give a point which cannot be measured."""
    if max(p.split_counts) > MOST_SPLITS:
        raise ValueError(f"split_counts has {max(p.split_counts)}; the most is {MOST_SPLITS}")
    if max(p.query_lens) > min(p.contexts):
        raise ValueError("contexts include the query tokens, so none can be shorter")
    if max(p.held_out_query_lens) > min(p.held_out_contexts):
        raise ValueError("held_out_contexts include the query tokens, so none can be shorter")
    if "ragged" in p.suites and p.short_context > min(p.contexts):
        raise ValueError(f"short_context is {p.short_context}, which is longer than a context")
