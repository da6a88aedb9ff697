"""A TRM's step on the one kernel that keeps its weights in the SMs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch

from labkit.bench import Unsupported
from labkit.hrm import Carry, TieredHRM
from labkit.hrm.carry import Batch, Outputs


def on_chip_step(model: TieredHRM, batch: Batch) -> Callable[..., tuple[Carry, Outputs]]:
    """Return a step for batches like `batch`. It begins and finishes on the kernels of `model`."""
    from labkit.kernels.hrm.fused import FusedOps  # Triton is absent on macOS
    from labkit.kernels.hrm.on_chip_launch import OnChipLevels, fits_on_chip

    config, (size, length) = model.config, batch["inputs"].shape
    ops = model.operations(size, config.prefix_len + length)
    assert isinstance(ops, FusedOps)
    if config.H_layers or size > 1 or not fits_on_chip(ops, config.L_layers):
        raise Unsupported("takes one slot of a TRM with attention, at the paper's sizes")
    levels = OnChipLevels(ops, model.tiers.layer_weights("L"))
    stages = model.stages(size, length)

    @torch.no_grad()
    def step(carry: Carry, batch: Batch) -> tuple[Carry, Outputs]:
        carry, z_H, z_L, x = stages.begin(carry, batch)
        z_H, z_L = levels(z_H.values, z_L.values, x, config.H_cycles, config.L_cycles)
        states, outputs = stages.finish(z_H, z_L)
        return replace(carry, inner_carry=states), outputs

    return step
