"""The HRM for inference, on tiered weights and fused kernels."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from ..hardware.device import is_hopper, made_current, runs_triton
from ..kernels.hrm.layout import Slots, Stream
from ..kernels.hrm.plans import choose_plan
from ..kernels.hrm.reference import TorchOps
from .carry import Batch, CallChecker, Carry, Outputs, States, fresh_carry, where_halted
from .config import HRMConfig
from .graphed import GraphedStep
from .model import HRM, LEARNED_POSITION_GAIN
from .packing import geometry_of
from .stages import Stages, run_stages
from .tiers import MemoryTierManager


def choose_ops(
    config: HRMConfig, device: torch.device, batch_size: int, positions: int, dependent: bool = True
) -> TorchOps:
    """The fused kernels where they can run, and otherwise torch's operations."""
    g = geometry_of(config)
    if not runs_triton(device):
        return TorchOps(g, positions)
    from ..kernels.hrm.fused import FusedOps  # Triton is absent on macOS

    hopper = is_hopper(device)
    plan = choose_plan(g, batch_size, positions, config.dtype.itemsize, hopper)
    return FusedOps(g, positions, plan, hopper=hopper, dependent=hopper and dependent)


class TieredHRM(nn.Module):
    """Called like `model`, and gives what `model` gives in evaluation mode, without gradients.

    It holds its own copy of the weights as they are now, in `tiers`, so `model` can be dropped.
    Pass `tiers` to choose the cache policy. Inside your own CUDA graph, it is captured with it.
    """

    def __init__(
        self, model: HRM, *, tiers: MemoryTierManager | None = None, dependent_launch: bool = True
    ) -> None:
        super().__init__()
        if not isinstance(model, HRM):
            raise TypeError(f"TieredHRM takes an HRM, not {type(model).__name__}")
        if tiers is not None and not tiers._holds(model):
            raise ValueError(
                "tiers holds another config or other weights; build it from this model"
            )
        self.config = model.config
        self.tiers = tiers or MemoryTierManager(model)
        self._dependent_launch = dependent_launch
        self._check = CallChecker(self.config)
        self._graphed: GraphedStep | None = None
        self.eval()

    @property
    def device(self) -> torch.device:
        return self.tiers._device

    def initial_carry(self, batch: Batch) -> Carry:
        return fresh_carry(self.config, batch, self.device)

    def state_dict(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("a TieredHRM holds rounded, repacked weights; save the HRM that it is from")

    @torch.compiler.disable
    def forward(self, carry: Carry, batch: Batch) -> tuple[Carry, Outputs]:
        self._check(carry, batch, self.device)
        if self.device.type != "cuda" or torch.cuda.is_current_stream_capturing():
            return self._step(carry, batch)
        if self._graphed is None:
            owner = weakref.proxy(self)  # no cycle, so dropping the model frees its memory at once
            self._graphed = GraphedStep(lambda carry, batch: owner._step(carry, batch))
        return self._graphed(carry, batch)

    @torch.no_grad()
    def _step(self, carry: Carry, batch: Batch) -> tuple[Carry, Outputs]:
        with made_current(self.device):
            return run_stages(self._stages(*batch["inputs"].shape), self.config, carry, batch)

    def _ops(self, batch_size: int, positions: int) -> TorchOps:
        return choose_ops(self.config, self.device, batch_size, positions, self._dependent_launch)

    def _stages(self, batch_size: int, seq_len: int) -> Stages[Stream]:
        config, edges = self.config, self.tiers._edges
        ops = self._ops(batch_size, config.prefix_len + seq_len)
        gain = math.sqrt(config.hidden_size)
        if config.pos_encodings == "learned":
            gain *= LEARNED_POSITION_GAIN
        layers = {level: self.tiers._layers(level) for level in "LH"}
        policies = {level: self.tiers.cache_policy(level, batch_size, seq_len) for level in "LH"}

        def begin(carry: Carry, batch: Batch) -> tuple[Carry, Stream, Stream, Tensor]:
            kept, states = carry.current_data, carry.inner_carry
            fused = ("inputs", "puzzle_identifiers") if config.prefix_len else ("inputs",)
            data = {
                k: where_halted(carry.halted, batch[k], kept[k]) for k in kept if k not in fused
            }
            old = kept["puzzle_identifiers"] if config.prefix_len else None
            new = batch["puzzle_identifiers"] if config.prefix_len else None
            slots = Slots(kept["inputs"], old, carry.steps, carry.halted, states.z_H, states.z_L)
            slots, x = ops.begin(edges, slots, batch["inputs"], new, gain, config.halt_max_steps)
            data["inputs"] = slots.inputs
            if slots.identifiers is not None:
                data["puzzle_identifiers"] = slots.identifiers
            z_H, z_L = Stream(slots.z_H.flatten(0, 1)), Stream(slots.z_L.flatten(0, 1))
            return Carry(states, slots.steps, slots.halted, data), z_H, z_L, x

        def level(name: str, injected: Tensor) -> Stream:
            h = Stream(injected)
            for weights in layers[name]:
                h = ops.layer(h, weights, policies[name].replace("evict_normal", ""))
            return h

        def finish(z_H: Stream, z_L: Stream) -> tuple[States, Outputs]:
            low = ops.combine(z_L)
            high, logits, q = ops.read_out(z_H, edges)
            shape = (batch_size, ops.positions, -1)
            states = States(*(z.view(shape)[..., : config.hidden_size] for z in (high, low)))
            return states, {"logits": logits, "q_halt_logits": q[0], "q_continue_logits": q[1]}

        return Stages(begin, ops.combine, level, finish)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        target = fn(torch.empty(0, dtype=self.config.dtype, device=self.device))
        if target.dtype != self.config.dtype:
            raise ValueError(
                f"a TieredHRM stays in forward_dtype={self.config.forward_dtype}; "
                f"for {target.dtype}, build it from an HRM with that forward_dtype"
            )
        if target.device != self.device:
            self.tiers._move(target.device)
            self._graphed = None
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_graphed": None}
