"""torch.compile, for a function that is called with many shapes and settings."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Hashable
from typing import Any

import torch


@functools.lru_cache(maxsize=64)
def compiled(function: Callable[..., Any], *case: Hashable) -> Callable[..., Any]:
    """Each case gets its own copy of the code, since torch compiles one copy only eight times."""
    copy = types.FunctionType(function.__code__.replace(), function.__globals__)
    return torch.compile(copy, fullgraph=True, dynamic=False)
