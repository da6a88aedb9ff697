"""The plain model's inference step under a compiler, as the peer of `TieredHRM`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from .carry import Batch, Carry, Outputs, States
from .graphed import Step
from .model import TRM, RecursiveModel
from .stages import Stages


def compiled_step(model: RecursiveModel, compiler: Callable[[Any], Any]) -> Step:
    """The step of `model` in evaluation mode, under a `compiler` such as `torch.compile`.

    An HRM's step is compiled whole. The compiler's time grows with the blocks that it unrolls, and
    a TRM's step has 42. So one H cycle of a TRM is compiled, and called `H_cycles` times.
    """
    if not isinstance(model, TRM):
        return compiler(model)
    stages = baseline_stages(model, lambda stage: stage)

    def H_cycle(z_H: Tensor, z_L: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        for _ in range(model.config.L_cycles):
            z_L = stages.level("L", stages.inject(z_L, z_H, x))
        return stages.level("H", stages.inject(z_H, z_L, None)), z_L

    begin, cycle, finish = map(compiler, (stages.begin, H_cycle, stages.finish))

    def step(carry: Carry, batch: Batch) -> tuple[Carry, Outputs]:
        carry, z_H, z_L, x = begin(carry, batch)
        for _ in range(model.config.H_cycles):
            z_H, z_L = cycle(z_H, z_L, x)
        states, outputs = finish(z_H, z_L)
        return replace(carry, inner_carry=states), outputs

    return step


def baseline_stages(model: RecursiveModel, compiler: Callable[[Any], Any]) -> Stages[Tensor]:
    """The step of `model` in evaluation mode, with each stage passed through `compiler`."""
    inner = model.inner

    def begin(carry: Carry, batch: Batch) -> tuple[Carry, Tensor, Tensor, Tensor]:
        carry = model.refill(carry, batch)
        steps, states, data = carry.steps + 1, carry.inner_carry, carry.current_data
        counted = Carry(states, steps, steps >= model.config.halt_max_steps, data)
        return counted, states.z_H, states.z_L, inner.embed(data)

    def inject(own: Tensor, other: Tensor, x: Tensor | None) -> Tensor:
        return own + (other if x is None else other + x)

    def run_level(module: Any, h: Tensor) -> Tensor:
        return module(h, inner.angles(h.shape[1]))

    def finish(z_H: Tensor, z_L: Tensor) -> tuple[States, Outputs]:
        return States(z_H, z_L), inner.read_out(z_H)

    level = compiler(run_level)
    return Stages(
        config=model.config,
        begin=compiler(begin),
        inject=compiler(inject),
        level=lambda name, h: level(inner.level(name), h),
        finish=compiler(finish),
    )
