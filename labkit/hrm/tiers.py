"""The two memory tiers: the L level in SRAM (registers, shared memory, L2), the H level in DRAM.

No GPU lets a program own its L2. A tier is therefore one contiguous allocation, plus the eviction
priority that the kernels attach to every read of it. A TRM has only the L level, which updates
both states.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from ..hardware.device import is_hopper, l2_bytes
from ..kernels.hrm.layout import MLP_T_MOST_POSITIONS, EdgeWeights, LayerWeights
from ..kernels.hrm.plans import choose_plan
from .layers import Block
from .model import RecursiveModel
from .packing import geometry_of, pack_block, pack_edges

_TIER_OF = {"L": "sram", "H": "dram"}


@dataclass(frozen=True)
class TierUsage:
    """One tier's account for one ACT step, counted from tensor sizes."""

    weight_bytes: int
    state_bytes: int
    scratch_bytes: int  # the most that one of the level's blocks holds at once
    weight_read_bytes: int  # each weight once per call of the level
    transfers_in: int  # times that the other level's state is added to this one's
    transfer_in_bytes: int

    @property
    def peak_bytes(self) -> int:
        return self.weight_bytes + self.state_bytes + self.scratch_bytes


class MemoryTierManager:
    """Holds a copy of `model`'s weights, by tier, in the layout of the fused kernels.

    `sram_bytes` is the SRAM tier's capacity, by default the device's L2. With `hints=False` the
    kernels read both levels at the normal priority. Blocks that `model` shares are placed once.
    """

    def __init__(
        self, model: RecursiveModel, *, hints: bool = True, sram_bytes: int | None = None
    ) -> None:
        if sram_bytes is not None and sram_bytes < 1:
            raise ValueError(f"sram_bytes must be positive, not {sram_bytes}")
        self._config = model.config
        self._hints = hints
        self._sram_bytes = sram_bytes
        self._device = model.device
        self._edges = pack_edges(model.inner)
        self._arenas: dict[str, Tensor] = {}  # tier -> [blocks, all of a block's weights]
        self._places: dict[str, list[tuple[str, int]]] = {}  # level -> each block's (tier, row)
        placed: dict[Block, tuple[str, int]] = {}
        for level, tier in _TIER_OF.items():
            blocks = cast(list[Block], list(model.inner.level(level).layers))
            own = [block for block in dict.fromkeys(blocks) if block not in placed]
            rows = []
            for row, block in enumerate(own):
                weights = pack_block(block, model.config)
                self._shapes = [matrix.shape for matrix in weights]
                rows.append(torch.cat([matrix.flatten() for matrix in weights]))
                placed[block] = tier, row
            self._arenas[tier] = torch.stack(rows) if rows else self._edges.table.new_empty(0)
            self._places[level] = [placed[block] for block in blocks]

    @property
    def sram_bytes(self) -> int | None:
        """The SRAM tier's capacity, or None if the device does not report its L2."""
        return self._sram_bytes or l2_bytes(self._device)

    def fits(self, batch_size: int, seq_len: int) -> bool:
        """Whether the L level's weights, state and scratch are known to fit the SRAM tier."""
        return self.usage(batch_size, seq_len)["sram"].peak_bytes <= (self.sram_bytes or 0)

    def cache_policy(self, level: str, batch_size: int, seq_len: int) -> str:
        """The L2 eviction priority that the kernels give to the weights of level "L" or "H".

        An SRAM tier that does not fit gets none, because its weights would then push out the
        activations. Hints need Hopper's bulk prefetch. A TRM reads L's weights for both levels.
        """
        if level not in _TIER_OF:
            raise ValueError(f"level must be 'L' or 'H', not {level!r}")
        if not (self._hints and is_hopper(self._device) and self.fits(batch_size, seq_len)):
            return "evict_normal"
        return "evict_last" if level == "L" or not self._config.H_layers else "evict_first"

    def usage(self, batch_size: int, seq_len: int) -> dict[str, TierUsage]:
        """The accounts of "sram" and "dram". Embeddings, heads and the input belong to DRAM."""
        if min(batch_size, seq_len) < 1:
            raise ValueError(f"batch_size={batch_size} and seq_len={seq_len} must be at least 1")
        config, g = self._config, geometry_of(self._config)
        column_bytes = batch_size * (config.prefix_len + seq_len) * config.dtype.itemsize
        state = column_bytes * g.width
        # A block holds its input and its residual stream, and the larger of its two halves' own:
        # q, k, v and the attended values, or the MLP's hidden layer and its result.
        mixing = column_bytes * 4 * g.heads_width
        if config.mlp_t:
            mixing = self._mlp_t_scratch(batch_size)
        scratch = 2 * state + max(mixing, column_bytes * (g.mlp + g.width))
        block = self._arenas["sram"][0].nbytes
        edges = sum(tensor.nbytes for tensor in self._edges if tensor is not None)
        L_calls, H_calls = config.H_cycles * config.L_cycles, config.H_cycles
        H_blocks = H_calls * config.H_layers
        return {
            "sram": TierUsage(
                weight_bytes=self._arenas["sram"].nbytes,
                state_bytes=state,
                scratch_bytes=scratch,
                weight_read_bytes=(config.blocks_per_step - H_blocks) * block,
                transfers_in=L_calls,
                transfer_in_bytes=L_calls * state,
            ),
            "dram": TierUsage(
                weight_bytes=self._arenas["dram"].nbytes + edges,
                state_bytes=2 * state,  # z_H and the embedded input
                scratch_bytes=scratch,
                weight_read_bytes=H_blocks * block,
                transfers_in=H_calls,
                transfer_in_bytes=H_calls * state,
            ),
        }

    def _mlp_t_scratch(self, batch_size: int) -> int:
        """The bytes that `mlp_t` writes to memory, apart from its result."""
        config, g = self._config, geometry_of(self._config)
        channels, itemsize = batch_size * g.width, config.dtype.itemsize
        if config.positions > MLP_T_MOST_POSITIONS:  # torch stores its gate and up
            return channels * 2 * g.mlp_t * itemsize
        tile = choose_plan(g, batch_size, config.positions, itemsize, is_hopper(self._device)).mlp_t
        parts = g.mlp_t // tile.n if tile and tile.preload else 0
        return parts * channels * config.positions * torch.float32.itemsize

    def _holds(self, model: RecursiveModel) -> bool:
        """Whether these tiers were made from `model`'s config and its present weights."""
        other = MemoryTierManager(model)
        if self._config != other._config or self._places != other._places:
            return False
        return all(
            torch.equal(ours.nan_to_num(), theirs.to(ours).nan_to_num())
            for ours, theirs in zip(self._tensors(), other._tensors(), strict=True)
        )

    def _tensors(self) -> list[Tensor]:
        return [tensor for tensor in (*self._arenas.values(), *self._edges) if tensor is not None]

    def layer_weights(self, level: str) -> list[LayerWeights]:
        """The matrices of each of the level's blocks, as views of its tier."""
        sizes = [shape.numel() for shape in self._shapes]
        layers = []
        for tier, row in self._places[level]:
            matrices = self._arenas[tier][row].split(sizes)
            layers.append(LayerWeights(*map(Tensor.view, matrices, self._shapes)))
        return layers

    def _move(self, device: torch.device) -> None:
        self._device = device
        self._arenas = {tier: arena.to(device) for tier, arena in self._arenas.items()}
        self._edges = EdgeWeights._make(t if t is None else t.to(device) for t in self._edges)
