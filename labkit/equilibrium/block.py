"""A byte-level language model whose hidden state is the fixed point of one transformer block.

    F(z) = -(z - x) + Attn(LN z) + FFN(LN z) - c z

B is the batch, T the length and D the width. `z` and `x` are (B, T, D). The maths is in functions
of a mapping of weights, so that it can be differentiated, compiled and run in another precision.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY = 256
SIZE = 7.0  # the norm of a fresh token's embedding
NORM_EPS, QK_EPS = 1e-5, 1e-4
Weights = Mapping[str, Tensor]


class Block(nn.Module):
    """The weights: embeddings, the block, and a linear read-out. `damping` is c."""

    token: nn.Parameter

    def __init__(
        self, width: int = 512, heads: int = 16, length: int = 256, damping: float = 1.0
    ) -> None:
        super().__init__()
        if min(width, heads, length) < 1 or not 0 <= damping < torch.inf:
            raise ValueError("width, heads and length must be at least 1, and damping at least 0")
        if width % heads:
            raise ValueError(f"heads={heads} does not divide width={width}")
        self.width, self.heads, self.length, self.damping = width, heads, length, damping
        self.recipe: dict[str, object] = {}  # how it was trained
        scale = SIZE * width**-0.5
        normal = {  # rows, columns, standard deviation
            "token": (VOCABULARY, width, scale),
            "qkv": (3 * width, width, width**-0.5),
            "mix": (width, width, scale / 4 * width**-0.5),
            "up": (4 * width, width, width**-0.5),
            "down": (width, 4 * width, scale / 4 * (4 * width) ** -0.5),
            "readout": (VOCABULARY, width, width**-0.5),
        }
        values = {name: std * torch.randn(*shape) for name, (*shape, std) in normal.items()}
        values["position"] = scale * _waves(length, width)
        values |= {"norm_gain": torch.ones(width), "qk_gain": torch.ones(heads, 1, width // heads)}
        sizes = {"norm_bias": width, "up_bias": 4 * width, "readout_bias": VOCABULARY}
        values |= {name: torch.zeros(size) for name, size in sizes.items()}
        for name, value in values.items():
            self.register_parameter(name, nn.Parameter(value))

    def weights(self) -> dict[str, Tensor]:
        """Detached, in the parameters' own memory."""
        return {name: value.detach() for name, value in self.named_parameters()}

    @torch.no_grad()
    def _rescale(self, factor: float) -> None:
        """Multiplies the state and keeps the predictions. A nudge's share falls as the square."""
        w = self.weights()
        for name in ("token", "position", "mix", "down"):
            w[name] *= factor
        w["readout"] /= factor


MATRICES = ("qkv", "mix", "up", "down")
OUTSIDE = ("token", "position", "readout", "readout_bias")  # the weights that are not the block's


@dataclass(frozen=True)
class Force:
    """What F depends on besides its tensors. With `fused`, attention is SDPA."""

    heads: int
    damping: float
    fused: bool = False

    def __call__(self, w: Weights, z: Tensor, x: Tensor) -> Tensor:
        return x - (1 + self.damping) * z + self.drive(w, z)

    def start(self, x: Tensor) -> Tensor:
        """Where a relaxation begins: the fixed point of a block that adds nothing."""
        return x / (1 + self.damping)

    def by_hand(self) -> Force:
        return Force(self.heads, self.damping)

    def drive(self, w: Weights, z: Tensor) -> Tensor:
        """Attn(LN z) + FFN(LN z), in the dtype of the matrices, for any leading dimensions."""
        h = functional.layer_norm(z, z.shape[-1:], w["norm_gain"], w["norm_bias"], NORM_EPS)
        h = h.to(w["qkv"].dtype)
        q, k, v = self.heads_of(functional.linear(h, w["qkv"]))
        q, k = (_unit_rms(q) * w["qk_gain"]).to(v.dtype), _unit_rms(k)
        seen = self._attend(q, k, v).transpose(1, 2).reshape(z.shape)
        hidden = functional.gelu(functional.linear(h, w["up"], w["up_bias"].to(h.dtype)))
        attention, ffn = functional.linear(seen, w["mix"]), functional.linear(hidden, w["down"])
        return attention.to(z.dtype) + ffn.to(z.dtype)

    def heads_of(self, qkv: Tensor) -> list[Tensor]:
        """Queries, keys and values, each (sequences, heads, T, D / heads)."""
        parts = qkv.view(-1, qkv.shape[-2], 3, self.heads, qkv.shape[-1] // (3 * self.heads))
        return [part.transpose(1, 2) for part in parts.unbind(2)]

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.fused:
            return functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return causal_shares((q * q.shape[3] ** -0.5) @ k.mT) @ v


def causal_shares(scores: Tensor) -> Tensor:
    at = torch.arange(scores.shape[-1], device=scores.device)
    return scores.masked_fill(at > at[:, None], -torch.inf).softmax(-1)


def check_batch(block: Block, batch: Tensor) -> Tensor:
    """The batch as integers on the block's device."""
    if batch.ndim != 2 or not len(batch) or not 2 <= batch.shape[1] <= block.length + 1:
        raise ValueError(
            f"a batch is (sequences, 2 to {block.length + 1} bytes), not {tuple(batch.shape)}"
        )
    if batch.is_floating_point() or not 0 <= int(batch.min()) <= int(batch.max()) < VOCABULARY:
        raise ValueError(f"a batch holds whole numbers from 0 to {VOCABULARY - 1}")
    return batch.to(block.token.device, torch.long)


def embed(w: Weights, inputs: Tensor) -> Tensor:
    return functional.embedding(inputs, w["token"]) + w["position"][: inputs.shape[1]]


def mean_loss(w: Weights, z: Tensor, targets: Tensor) -> Tensor:
    """Cross entropy, in nats a byte."""
    logits = functional.linear(z, w["readout"], w["readout_bias"])
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def loss_slope(w: Weights, z: Tensor, targets: Tensor) -> Tensor:
    """The gradient in z of the summed loss, so that a token's nudge is the same in any batch."""
    chances = functional.linear(z, w["readout"], w["readout_bias"]).softmax(-1)
    wanted = targets[..., None] == torch.arange(VOCABULARY, device=z.device)
    return (chances - wanted.to(z.dtype)) @ w["readout"]


def _waves(length: int, width: int) -> Tensor:
    """Sinusoids, from which attention learns to look a fixed way back sooner than from noise."""
    rates = 2 * (2 * length) ** -torch.linspace(0, 1, (width + 1) // 2)
    angles = torch.arange(length)[:, None] * rates
    return torch.cat([angles.sin(), angles.cos()], 1)[:, :width]


def _unit_rms(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + QK_EPS)
