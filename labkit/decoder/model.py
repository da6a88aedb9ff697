"""A Llama-style decoder (Touvron et al. 2023, arXiv:2302.13971) with random weights, for inference.

Shapes: B rows of S new tokens, T = B x S, hidden size H, vocabulary V. A block returns its last
residual unadded, since the next norm adds it in the same pass.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..hardware.device import made_current
from . import ops
from .architectures import Architecture, find_architecture
from .cache import KVCache
from .settings import Settings, whole
from .tensor_train import TensorTrainLinear, normal


class Dense(nn.Module):
    def __init__(self, outputs: int, inputs: int, bias: bool, **like: Any) -> None:
        super().__init__()
        self.weight = normal(outputs, inputs, fan_in=inputs, **like)
        self.bias = normal(outputs, fan_in=inputs, **like) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight, self.bias)


class Block(nn.Module):
    def __init__(self, a: Architecture, settings: Settings, **like: Any) -> None:
        super().__init__()
        self.architecture, self.settings = a, settings

        def linear(name: str, bias: bool = False) -> nn.Module:
            if settings.rank is None:
                return Dense(*a.linears[name], bias, **like)
            return TensorTrainLinear(*a.linears[name], settings.rank, bias, **like)

        self.qkv, self.out = linear("qkv", a.qkv_bias), linear("out")
        self.gate_up, self.down = linear("gate_up"), linear("down")
        self.attention_gain, self.mlp_gain = _gain(a, like), _gain(a, like)
        routing = settings.active_share < 1
        self.router = normal(a.hidden, fan_in=a.hidden, **like) if routing else None

    def attend(self, kernels: Any, h: Tensor, cache: KVCache, layer: int, prompt: bool) -> Tensor:
        """(T, H) to (T, H)."""
        a, stored, lengths = self.architecture, cache.layers[layer], cache.lengths
        qkv = self.qkv(h).view(len(lengths), -1, a.heads + 2 * a.kv_heads, a.head_dim)
        kernels.rotate_and_store(qkv, cache.angles, stored, lengths)
        if prompt:
            mixed = ops.attend_prompt(qkv, a.kv_heads)
        else:
            mixed = ops.attend_cache(kernels, qkv[:, 0, : a.heads], stored, lengths)
        del qkv
        return self.out(mixed.reshape(len(h), -1))

    def feed_forward(self, kernels: Any, h: Tensor) -> Tensor:
        """(T, H) to (T, H). Tokens are chosen as in Mixture-of-Depths (arXiv:2404.02258)."""

        def layer(active: Tensor) -> Tensor:
            return self.down(kernels.swiglu(self.gate_up(active)))

        count = self.settings.active(len(h))
        if self.router is None or count == len(h):
            return layer(h)
        return ops.routed(h, self.router, count, layer)


class Decoder(nn.Module):
    """`architecture` is anything that `find_architecture` takes.

    With a `rank`, the blocks' linear layers are tensor trains. Each feed-forward layer runs on
    `active_share` of a call's tokens. The cache holds `kv_bytes` (2, 1 or 0.5) for each element.
    """

    def __init__(
        self,
        architecture: Any,
        *,
        rank: int | None = None,
        active_share: float = 1.0,
        kv_bytes: float = 2,
        device: str | torch.device | None = None,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        super().__init__()
        self.architecture = a = find_architecture(architecture)
        self.settings = Settings(rank, active_share, kv_bytes)
        if dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise ValueError(f"dtype is {dtype}; it must be bfloat16, float16 or float32")
        like: dict[str, Any] = {"device": device, "dtype": dtype}
        self.embedding = normal(a.vocab, a.hidden, fan_in=a.hidden, **like)
        self.blocks = nn.ModuleList(Block(a, self.settings, **like) for _ in range(a.layers))
        self.gain = _gain(a, like)
        untied = not a.tied_embeddings
        self.head = normal(a.vocab, a.hidden, fan_in=a.hidden, **like) if untied else None

    def new_cache(self, batch_size: int, capacity: int) -> KVCache:
        sizes = whole("batch_size", batch_size), whole("capacity", capacity)
        if capacity > (window := self.architecture.sliding_window or capacity):
            raise ValueError(f"capacity is {capacity}, and the window of {window} is not modelled")
        return KVCache(self.architecture, *sizes, self.settings.kv_bits, self.embedding)

    def forward(self, tokens: Tensor, cache: KVCache | None = None) -> Tensor:
        """Prefill: fill `cache` afresh from `tokens` (B, S); return the last position's logits."""
        if tokens.dim() != 2 or not tokens.numel():
            raise ValueError(f"tokens has shape {tuple(tokens.shape)}; it must be (batch, length)")
        cache = cache or self.new_cache(*tokens.shape)
        self._check(tokens, cache)
        cache.rewind(tokens.shape[1])
        return self._logits(tokens, cache, prompt=True)

    def step(self, tokens: Tensor, cache: KVCache) -> Tensor:
        """Decode: append `tokens` (B,) to `cache`, and return their logits (B, V)."""
        if tokens.dim() != 1:
            raise ValueError(f"tokens has shape {tuple(tokens.shape)}; a step takes (batch,)")
        self._check(tokens, cache)
        cache._advance()
        return self._logits(tokens[:, None], cache, prompt=False)

    def _check(self, tokens: Tensor, cache: KVCache) -> None:
        a, (layers, _, rows, kv_heads, _, _) = self.architecture, cache.data.shape
        if len(tokens) != rows:
            raise ValueError(f"tokens has {len(tokens)} rows, and the cache has {rows}")
        width, bits = 2 * cache.angles.shape[2], cache.layers[0].bits
        found = (layers, kv_heads, width, bits, cache.data.device)
        if found != (a.layers, a.kv_heads, a.head_dim, self.settings.kv_bits, self.gain.device):
            raise ValueError("the cache was made for another decoder or device; use new_cache")

    @torch.no_grad()
    def _logits(self, tokens: Tensor, cache: KVCache, prompt: bool) -> Tensor:
        eps, kernels = self.architecture.norm_eps, ops.kernels_for(self.gain)
        with made_current(tokens.device):
            x, h = nn.functional.embedding(tokens.flatten(), self.embedding), None
            block: Any
            for layer, block in enumerate(self.blocks):
                h = kernels.add_norm(x, h, block.attention_gain, eps)
                h = block.attend(kernels, h, cache, layer, prompt)
                h = kernels.add_norm(x, h, block.mlp_gain, eps)
                h = block.feed_forward(kernels, h)
            assert h is not None
            x, h = (t.unflatten(0, tokens.shape)[:, -1].contiguous() for t in (x, h))
            head = self.embedding if self.head is None else self.head
            return nn.functional.linear(kernels.add_norm(x, h, self.gain, eps), head)


def _gain(a: Architecture, like: dict[str, Any]) -> nn.Parameter:
    return nn.Parameter(torch.ones(a.hidden, **like), requires_grad=False)
