"""A TRM's step with its weights in L2, and the same step with its weights evicted.

Nothing is flushed, because the flush would take time and would evict the activations too. Each
level call reads its own copy of the weights instead. The copies together are many times L2, so each
has left it by its next turn. The kernels, their order and their results are the same.
"""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch

from labkit.bench import Work, WrongResult
from labkit.hardware import is_hopper, l2_bytes
from labkit.hrm import HRMConfig, MemoryTierManager, RecursiveModel, TieredHRM
from labkit.results import Row

from .parity import check_variant
from .variants import Tensors, Variant

_BARRIERS_A_BLOCK = {"attention": 5, "mlp_t": 4}  # one after each kernel that it has at batch 1


def residency_steps(model: RecursiveModel, batch: Tensors, device: torch.device) -> dict[str, Work]:
    """The steps `evicted` and `resident`, both checked. Neither gives L2 a hint."""
    unhinted = "dependent_launch" if is_hopper(device) else "tiered"  # only Hopper has hints
    variant = check_variant(unhinted, model, batch, device).variant
    steps = {
        "evicted": _step_on_copies(variant, len(model.config.updates)),
        "resident": _step_on_copies(variant, 1),
    }
    expected = variant.step()[1]["logits"]
    for name, step in steps.items():
        if not torch.equal(step()[1]["logits"], expected):
            raise WrongResult(f"the step with its weights {name} gives other logits")
    return steps


def size_rows(model: RecursiveModel, batch_size: int, device: torch.device) -> Iterator[Row]:
    """What the findings need to judge the control, and to bound a kernel that stays on the chip."""
    config = model.config
    row = functools.partial(Row, label="ESTIMATED", better="neither")
    if capacity := l2_bytes(device):
        weights = config.L_layers * config.block_bytes / capacity
        yield row("resident", "weights_over_l2", weights, "x")
        yield row("evicted", "weights_over_l2", len(config.updates) * weights, "x")
        usage = MemoryTierManager(model).usage(batch_size, config.seq_len)["sram"]
        yield row("resident", "footprint_over_l2", usage.peak_bytes / capacity, "x")
    barriers = config.blocks_per_step * _BARRIERS_A_BLOCK["mlp_t" if config.mlp_t else "attention"]
    yield row("resident", "barriers", barriers)
    yield row("resident", "flops", batch_size * _slot_flops(config), "FLOP")


def _slot_flops(config: HRMConfig) -> int:
    """The FLOPs of one slot's blocks in one step. The heads' few are left out."""
    width, positions = config.hidden_size, config.positions
    mixing = 6 * config.mlp_t_size if config.mlp_t else 8 * width + 4 * positions
    return config.blocks_per_step * positions * width * (mixing + 6 * config.mlp_size)


def _step_on_copies(variant: Variant, copies: int) -> Work:
    """The step of `variant`, whose level calls take `copies` copies of the weights in turn."""
    assert isinstance(variant.model, TieredHRM)
    shape = variant.batch["inputs"].shape
    each = [copy.deepcopy(variant.model).stages(*shape) for _ in range(copies)]
    levels = itertools.cycle([stages.level for stages in each])
    rotating = replace(each[0], level=lambda name, h: next(levels)(name, h))
    return torch.no_grad()(lambda: rotating.run(variant.carry, variant.batch))
