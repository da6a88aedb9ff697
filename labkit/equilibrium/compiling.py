"""torch.compile, for a function that is called with many shapes and settings."""

from __future__ import annotations

import functools
import time
import types
from collections.abc import Callable, Hashable
from typing import Any

import torch


class Compiled:
    """Its own copy of the code, since torch compiles one copy only eight times."""

    def __init__(self, function: Callable[..., Any]) -> None:
        copy = types.FunctionType(function.__code__.replace(), function.__globals__)
        self._function = torch.compile(copy, fullgraph=True, dynamic=False)
        self.seconds = 0.0  # of the first call, which compiles
        self.from_cache = False  # whether torch had that code on disk

    def __call__(self, *arguments: Any) -> Any:
        if self.seconds:
            return self._function(*arguments)
        start, hits = time.perf_counter(), _cache_hits()
        result = self._function(*arguments)
        self.seconds, self.from_cache = time.perf_counter() - start, _cache_hits() > hits
        return result


@functools.lru_cache(maxsize=64)
def compiled(function: Callable[..., Any], *case: Hashable) -> Compiled:
    return Compiled(function)


def _cache_hits() -> int:
    return torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"]
