"""Launch the kernel that keeps a TRM's weights in the SMs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..interpreter import COMPILED
from ..sizes import ceil_div, power_of_two
from .fused import FusedOps
from .layout import Geometry, LayerWeights, Stream
from .on_chip import PHASES_A_BLOCK, on_chip_kernel
from .plans import MOST_KEYS
from .tiles import Tile

_WIDTHS = (128, 256, 512)  # a wider model does not fit the SMs
_MOST_MLP = 1536
_MOST_BLOCKS = 2
_QUERIES = 16  # of one member's attention


class _Sizes(NamedTuple):
    """What the kernel is compiled for."""

    positions: int
    width: int
    heads: int
    head: int
    mlp: int
    blocks: int
    partials: int
    eps: float
    log2_theta: float


def fits_on_chip(ops: FusedOps, blocks: int) -> bool:
    """Whether the kernel can stand in for `ops`, on one slot and so many blocks."""
    g = ops.geometry
    is_plain = not g.mlp_t and g.theta is not None and g.head_dim == g.head_width == 64
    is_small = g.hidden in _WIDTHS and g.mlp <= _MOST_MLP and blocks <= _MOST_BLOCKS
    has_partials = ops.plan.partials >= g.width // _tiles(g)["DOWN"].n
    return is_plain and is_small and has_partials and ops.positions <= MOST_KEYS


class OnChipLevels:
    """All level calls of one step of a TRM, on one slot, for a model that `fits_on_chip`."""

    def __init__(self, ops: FusedOps, layers: Sequence[LayerWeights]) -> None:
        g, rows = ops.geometry, ops.positions
        assert fits_on_chip(ops, len(layers)) and g.theta is not None
        self._ops = ops
        self._weights = [torch.stack(matrices) for matrices in zip(*layers, strict=True)]
        self._tiles = _tiles(g)
        self._sizes = _Sizes(
            positions=rows,
            width=g.width,
            heads=g.heads,
            head=g.head_width,
            mlp=g.mlp,
            blocks=len(layers),
            partials=ops.plan.partials,
            eps=g.eps,
            log2_theta=math.log2(g.theta),
        )
        members = [
            ceil_div(rows, tile.m) * (weights.shape[1] // tile.n)
            for tile, weights in zip(self._tiles.values(), self._weights, strict=True)
        ]
        self._team = max(*members, g.heads * ceil_div(rows, _QUERIES))

    def __call__(
        self, z_H: Tensor, z_L: Tensor, x: Tensor, H_cycles: int, L_cycles: int
    ) -> tuple[Stream, Stream]:
        """Return the last z_H and z_L. Each of the three tensors is [T, D]."""
        sizes, (rows, width) = self._sizes, x.shape
        streams = torch.stack([z_L, z_H, x, x])  # the last two are scratch
        unit = (1 - sizes.eps) / sizes.partials  # the first states' norm then has a factor of 1
        squares = x.new_full((len(streams), rows, sizes.partials), unit, dtype=torch.float32)
        qkv, attended, hidden = (x.new_empty(rows, n) for n in (3 * width, width, sizes.mlp))
        inputs = streams[2], attended, streams[3], hidden
        operands = tuple(
            TensorDescriptor.from_tensor(tensor, [tile.m, tile.k]) if tile.tma else tensor
            for tensor, tile in zip(inputs, self._tiles.values(), strict=True)
        )
        counter = x.new_zeros(1, dtype=torch.int32)
        tensors = (*self._weights, x, streams, squares, qkv, attended, hidden, *operands, counter)
        options = {
            "G": sizes,
            "TEAM": self._team,
            **self._tiles,
            "QUERIES": _QUERIES,
            "BT": power_of_two(rows, 16),
            "num_warps": 8,
            "num_stages": 1,
            "launch_cooperative_grid": True,  # all programs run at once, or the launch fails
        }
        calls = H_cycles * (L_cycles + 1)
        phases = calls * (1 + sizes.blocks * PHASES_A_BLOCK.value)
        for phase in range(1 if COMPILED else phases):
            arguments = (*tensors, calls, L_cycles + 1, phase)
            self._ops.start(on_chip_kernel, (self._team * sizes.blocks,), arguments, options)
        return Stream(streams[1], squares[1]), Stream(streams[0], squares[0])


def _tiles(g: Geometry) -> dict[str, Tile]:
    """The wide matrices stay in shared memory, and the two that warps split stay in registers."""
    return {
        "QKV": Tile(m=128, n=32, k=g.width, tma=True),
        "OUT": Tile(m=64, n=16, k=g.width, split=8),
        "GATE_UP": Tile(m=128, n=64, k=g.width, tma=True),
        "DOWN": Tile(m=64, n=16, k=math.gcd(g.mlp, 512), split=8, stages=2),
    }
