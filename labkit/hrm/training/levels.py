"""Run a training model's levels quickly on a GPU.

Of an HRM's twelve level calls in a step with 2 x 2 cycles, two are differentiated. Of a TRM's 21
with 3 x 6 cycles, seven are. They all share one compiled level, so more cycles compile no longer.
The other calls run on the fused inference kernels.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ...kernels.hrm.layout import LayerWeights, Stream, pad_to
from ..layers import Angles, Level
from ..model import RecursiveModel
from ..packing import pack_block
from ..tiered import choose_ops


class FastLevels:
    """Takes over the calls of `model`'s levels. Call `repack` whenever the weights change."""

    def __init__(self, model: RecursiveModel, batch_size: int) -> None:
        self._config = config = model.config
        self._ops = choose_ops(config, model.device, batch_size, config.positions)
        self._packed: dict[Level, list[LayerWeights]] = {}
        options: dict[str, Any] = {"deterministic": True}  # no reduction is chosen by timing it
        self._compiled = torch.compile(_forward, fullgraph=True, dynamic=False, options=options)
        for level in (model.inner.level("H"), model.inner.level("L")):
            self._packed[level] = []
            level.forward = functools.partial(self._run, level)  # type: ignore[method-assign]

    def repack(self) -> None:
        """Copy the present weights into the kernels' layout."""
        for level in self._packed:
            self._packed[level] = [pack_block(block, self._config) for block in level.layers]  # type: ignore[arg-type]

    def _run(self, level: Level, h: Tensor, angles: Angles) -> Tensor:
        if torch.is_grad_enabled():
            return self._compiled(level, h, angles)
        rows, width = h.flatten(0, 1), self._ops.geometry.width
        stream = Stream(rows if width == h.shape[2] else pad_to(rows, width))
        for weights in self._packed[level]:
            stream = self._ops.layer(stream, weights, "")
        return self._ops.combine(stream)[:, : h.shape[2]].view_as(h)


def _forward(level: Level, h: Tensor, angles: Angles) -> Tensor:
    """`mlp_t` leaves its result transposed, and each new layout of `h` would compile again."""
    return Level.forward(level, h, angles).contiguous()
