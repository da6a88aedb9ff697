"""The fused operations in plain torch: the kernels' reference, and the path without a GPU."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from .layout import EdgeWeights, Geometry, LayerWeights, Slots, Stream, halves, interleave, pad_to


class TorchOps:
    """The operations of one step over `positions` positions per batch slot."""

    def __init__(self, geometry: Geometry, positions: int) -> None:
        self.geometry = geometry
        self.positions = positions
        self._angles: tuple[Tensor, Tensor] | None = None

    def begin(
        self,
        weights: EdgeWeights,
        slots: Slots,
        inputs: Tensor,
        identifiers: Tensor | None,
        gain: float,
        max_steps: int,
    ) -> tuple[Slots, Tensor]:
        """Refill halted slots and count the step. Returns them, and the embedded input [M, D]."""
        g, halted = self.geometry, slots.halted
        inputs = torch.where(halted[:, None], inputs, slots.inputs)
        x = weights.table[inputs.long()]
        if identifiers is not None and slots.identifiers is not None:
            identifiers = torch.where(halted, identifiers, slots.identifiers)
            stored = g.prefix - g.blank
            offsets = torch.arange(stored, device=x.device)
            puzzle = weights.table[g.vocab + identifiers.long()[:, None] * stored + offsets]
            x = torch.cat([F.pad(puzzle, (0, 0, 0, g.blank)), x], 1)
        x = x.float()
        if weights.positions is not None:
            x = x + weights.positions
        dtype = weights.table.dtype
        z_H, z_L = (
            torch.where(halted[:, None, None], initial, pad_to(z, g.width).to(dtype))
            for initial, z in zip(weights.initial, (slots.z_H, slots.z_L), strict=True)
        )
        steps = torch.where(halted, 0, slots.steps) + 1
        refilled = Slots(inputs, identifiers, steps, steps >= max_steps, z_H, z_L)
        return refilled, (gain * x).to(dtype).flatten(0, 1)

    def combine(self, a: Stream, b: Stream | None = None, x: Tensor | None = None) -> Tensor:
        """norm(a) + norm(b) + x, [M, D]: a level's input, or with `a` alone its final state."""
        total = self._scaled(a.values, a)
        if b is not None:
            total = total + self._scaled(b.values, b)
        return (total if x is None else total + x).to(a.values.dtype)

    def attend(self, h: Stream, weight: Tensor, policy: str) -> Tensor:
        """Project, rotate and attend: [M, D] -> [M, N * d]."""
        g = self.geometry
        qkv = self._scaled(F.linear(h.values, weight), h)
        qkv = qkv.view(-1, self.positions, g.heads, 3, g.head_width)
        if g.theta is not None:
            if self._angles is None:
                self._angles = _angles(g, self.positions, qkv.device)
            cos, sin = self._angles
            u, w = halves(qkv[..., :2, :])
            qkv[..., :2, :] = interleave(torch.stack([u * cos - w * sin, w * cos + u * sin], -2))
        q, k, v = qkv.to(weight.dtype).transpose(1, 2).unbind(3)
        attended = F.scaled_dot_product_attention(q, k, v, scale=g.head_dim**-0.5)
        return attended.transpose(1, 2).reshape(len(h.values), -1)

    def mlp_t(self, h: Stream, gate_up: Tensor, down: Tensor, policy: str) -> Stream:
        """Add a SwiGLU along the sequence to norm(h), and take the norm over the positions."""
        g, length = self.geometry, self.positions
        x = self._scaled(h.values, h).to(down.dtype).view(-1, length, g.width)
        channels = x.transpose(1, 2).contiguous()  # [B, D, T]
        gate, up = halves(F.linear(channels, gate_up[:, :length]))
        total = channels.float() + F.linear(F.silu(gate) * up, down[:length])
        total = total * torch.rsqrt(total.square().mean(2, keepdim=True) + g.eps)
        return Stream(total.to(down.dtype).transpose(1, 2).contiguous().flatten(0, 1))

    def swiglu(self, h: Stream, weight: Tensor, policy: str) -> Tensor:
        """Project to gate and up, and take silu(gate) * up: [M, D] -> [M, I]."""
        gate, up = halves(self._scaled(F.linear(h.values, weight), h))
        return (F.silu(gate) * up).to(weight.dtype)

    def add_projection(
        self, h: Stream, x: Tensor, weight: Tensor, policy: str, role: str
    ) -> Stream:
        """norm(h) + x @ weight.T, with its own norm pending. `role` is "out" or "down"."""
        total = self._scaled(h.values, h) + F.linear(x, weight)
        squares = total.square().sum(1, keepdim=True) / self.geometry.hidden
        return Stream(total.to(weight.dtype), squares)

    def layer(self, h: Stream, weights: LayerWeights, policy: str) -> Stream:
        """One block. `policy` is the L2 eviction priority of its weights, which torch ignores."""
        if self.geometry.mlp_t:
            h = self.mlp_t(h, weights.mix_in, weights.mix_out, policy)
        else:
            attended = self.attend(h, weights.mix_in, policy)
            h = self.add_projection(h, attended, weights.mix_out, policy, "out")
            del attended  # or it would be held through the MLP, where memory peaks
        hidden = self.swiglu(h, weights.gate_up, policy)
        return self.add_projection(h, hidden, weights.down, policy, "down")

    def read_out(self, h: Stream, weights: EdgeWeights) -> tuple[Tensor, Tensor, Tensor]:
        """The final z_H [M, D], token logits [B, S, V] and Q logits [2, B]."""
        g, z = self.geometry, self.combine(h)
        both = F.linear(z, weights.heads).unflatten(0, (-1, self.positions))
        q = both[:, 0, g.vocab :].float() + weights.q_bias
        return z, both[:, g.prefix :, : g.vocab].contiguous(), q.T.contiguous()

    def _scaled(self, x: Tensor, h: Stream) -> Tensor:
        """`x` in float32, with each row scaled by the norm that is pending on `h`."""
        if h.squares is None:
            return x.float()
        return x * torch.rsqrt(h.squares.sum(1, keepdim=True) + self.geometry.eps)


def _angles(g: Geometry, positions: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """cos and sin [T, 1, 1, d / 2]."""
    assert g.theta is not None
    rates = g.theta ** (torch.arange(g.head_width // 2, device=device) * (-2 / g.head_dim))
    angles = torch.arange(positions, device=device)[:, None, None, None] * rates
    return angles.cos(), angles.sin()
