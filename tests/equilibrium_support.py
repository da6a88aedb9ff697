"""A toy block that is far from symmetric, and ways to compare gradients."""

import torch

from labkit.equilibrium import Settings, Step
from labkit.equilibrium.exact import flat
from labkit.equilibrium.training import fresh_block

SHORT = {"eps": 0.3, "free_steps": 30, "nudged_steps": 4}


def toy(dtype=torch.float64, device="cpu", gain=1.5, sizes=(16, 2, 6), batch_size=2, seed=0):
    block = fresh_block(*sizes, seed).to(device, dtype)
    with torch.no_grad():
        block.mix *= gain
        block.down *= gain
        block.readout *= 4
    random = torch.Generator().manual_seed(seed)
    return block, torch.randint(256, (batch_size, sizes[2] + 1), generator=random)


def gradient(block, batch, configuration, **settings):
    step = Step(block, configuration, Settings(**SHORT | settings))
    return flat(step.gradient(batch).gradient)


def cosine(a, b):
    return (a @ b / (a.norm() * b.norm())).item()
