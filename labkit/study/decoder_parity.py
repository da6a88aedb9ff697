"""Check a decoder's cached steps before it is timed."""

from __future__ import annotations

from dataclasses import replace

import torch

from ..bench import WrongResult, relative_error
from ..decoder import Decoder

_LIMITS = {16: 0.04, 8: 0.06, 4: 0.4}  # by the cache's bits; about three times what rounding gives


def check_decoder(model: Decoder) -> float:
    """The relative error of a prefill and two steps, against float32 torch without a cache.

    It runs on a two-layer twin with every token active, since a router chooses anew in each call.
    """
    a = replace(model.architecture, layers=2, vocab=256, sliding_window=None)
    rank, kv_bytes, like = model.settings.rank, model.settings.kv_bytes, model.gain
    twin = Decoder(a, rank=rank, kv_bytes=kv_bytes, device=like.device, dtype=like.dtype)
    tokens = torch.randint(a.vocab, (2, 40), device=like.device)
    twin(tokens[:, :-2], cache := twin.new_cache(*tokens.shape))
    twin.step(tokens[:, -2], cache)
    error = relative_error(twin.step(tokens[:, -1], cache), twin.float()(tokens))
    if not error < (limit := _LIMITS[model.settings.kv_bits]):
        raise WrongResult(f"cached logits are off by {error:.2g} against float32, above {limit}")
    return error
