"""A TRM's step on the one kernel that keeps its weights in the SMs."""

from __future__ import annotations

from dataclasses import replace

import torch

from ..errors import Unsupported
from ..hardware.device import is_hopper, made_current
from ..kernels.hrm.reference import TorchOps
from .carry import Batch, Carry, Outputs
from .graphed import Step
from .tiered import TieredHRM

_TAKES = (
    "the on-chip kernel takes one slot of a TRM with attention, at the paper's sizes, in 16 bits, "
    "with up to 128 positions, on a Hopper GPU"
)


def on_chip_step(model: TieredHRM, batch: Batch) -> Step:
    """Return a step like `model.step`, for batches of the shape of `batch`.

    One kernel runs all its level calls, and keeps the weights in the SMs. It is there to be
    measured, and is slower than `model` itself. What it cannot run is `Unsupported`.
    """
    config, shape = model.config, batch["inputs"].shape
    ops = model.operations(shape[0], config.prefix_len + shape[1])
    if type(ops) is TorchOps or (model.device.type == "cuda" and not is_hopper(model.device)):
        raise Unsupported(_TAKES)
    from ..kernels.hrm.fused import FusedOps  # Triton is absent on macOS
    from ..kernels.hrm.on_chip_launch import OnChipLevels, fits_on_chip

    assert isinstance(ops, FusedOps)
    is_16_bit_trm = not config.H_layers and config.dtype.itemsize == 2
    if not (shape[0] == 1 and is_16_bit_trm and fits_on_chip(ops, config.L_layers)):
        raise Unsupported(_TAKES)
    levels = OnChipLevels(ops, model.tiers.layer_weights("L"))
    stages = model.stages(*shape)

    @torch.no_grad()
    def step(carry: Carry, batch: Batch) -> tuple[Carry, Outputs]:
        if batch["inputs"].shape != shape:
            raise ValueError(f"this step was made for inputs of shape {tuple(shape)}")
        with made_current(model.device):
            carry, z_H, z_L, x = stages.begin(carry, batch)
            z_H, z_L = levels(z_H.values, z_L.values, x, config.H_cycles, config.L_cycles)
            states, outputs = stages.finish(z_H, z_L)
        return replace(carry, inner_carry=states), outputs

    return step
