"""The rungs of the HRM tiering ladder, built on one model and one batch."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from labkit.bench import Span, Unsupported, Work, peak_memory, storage_bytes
from labkit.hardware import is_hopper, runs_triton
from labkit.hrm import (
    Carry,
    GraphedStep,
    MemoryTierManager,
    RecursiveModel,
    Stages,
    TieredHRM,
    baseline_stages,
    compiled_step,
    on_chip_step,
)

Tensors = dict[str, Tensor]  # a batch, or a step's outputs
Step = Callable[..., tuple[Carry, Tensors]]  # of a carry and a batch

# Each rung, and what it adds to the one before.
LADDER = {
    "eager": "the baseline, casting float32 weights at each use",
    "bf16_weights": "weights stored in bfloat16",
    "cuda_graph": "replayed from a CUDA graph",
    "compiled": "torch.compile over the whole step, or over each H cycle of a TRM",
    "fused": "labkit's fused kernels in place of the compiler's",
    "dependent_launch": "each kernel starts, and fetches its weights, while the last one runs",
    "tiered": "L2 residency hints: L weights evicted last, H weights first",
    "l2_bound": "every block shares one block's weights, so that all of them fit L2",
}
ON_CHIP = "on_chip"  # beside the ladder: one kernel that keeps a TRM's weights in the SMs
_BASELINES = ("compiled", "cuda_graph", "bf16_weights", "eager")  # the strongest first
_ON_ANY_DEVICE = ("eager", "bf16_weights", "tiered")


@dataclass(kw_only=True)
class Variant:
    """One rung, ready to take one ACT step of `batch` from a fresh `carry`."""

    model: RecursiveModel | TieredHRM
    batch: Tensors
    carry: Carry
    graphed: bool  # whether it is timed as a replay of a CUDA graph
    device_step: Step
    caller_step: Step
    compiler: Callable[[Any], Any] = lambda stage: stage  # for a baseline's separate stages

    @torch.no_grad()
    def step(self) -> tuple[Carry, Tensors]:
        """Launch the step's own work, which the harness can capture in a graph."""
        return self.device_step(self.carry, self.batch)

    @torch.no_grad()
    def call(self) -> tuple[Carry, Tensors]:
        """Take the step as a user would: with its checks, and its copies for the graph."""
        return self.caller_step(self.carry, self.batch)

    def peak_bytes(self) -> int:
        """Weights, the carry and batch, and the most that a step allocates on top."""
        self.step()  # compilation and cuBLAS's workspace are not the model's
        held = storage_bytes(self.carry.tensors(), self.batch)
        transient = peak_memory(self.step, self.model.device).above_baseline_bytes
        return sum(self._weight_bytes()) + held + transient

    @torch.no_grad()
    def staged(self, *call: Callable[..., Any]) -> tuple[Carry, Tensors]:
        """The same step, stage by stage. If given, `call(name, stage, *args)` runs each stage."""
        return self._stages.run(self.carry, self.batch, *call)

    def spanned(self, span: Span) -> None:
        """For `time_spans`: the step, with spans named L and H around the levels."""

        def call(name: str, stage: Callable[..., Any], *args: Any) -> Any:
            if name not in ("L", "H"):
                return stage(*args)
            with span(name):
                return stage(*args)

        self.staged(call)

    def stage_calls(self) -> dict[str, Work]:
        """Each stage alone, on the inputs that it last had in a step."""
        calls: dict[str, Work] = {}

        def call(name: str, stage: Callable[..., Any], *args: Any) -> Any:
            calls[name] = torch.no_grad()(lambda: stage(*args))
            return stage(*args)

        self.staged(call)
        return calls

    def tier_bytes(self) -> dict[str, int]:
        """A level's weights, its input, and the most that it allocates. DRAM also has the rest."""
        calls = self.stage_calls()
        scratch = {k: peak_memory(calls[k], self.model.device).above_baseline_bytes for k in "LH"}
        state = self.carry.inner_carry.z_L.nbytes
        L_weights, other_weights = self._weight_bytes()
        return {
            "sram": L_weights + state + scratch["L"],
            "dram": other_weights + 2 * state + scratch["H"],  # z_H and the embedded input
        }

    @functools.cached_property
    def _stages(self) -> Stages[Any]:
        if isinstance(self.model, TieredHRM):
            return self.model.stages(*self.batch["inputs"].shape)
        return baseline_stages(self.model, self.compiler)

    def _weight_bytes(self) -> tuple[int, int]:
        """The bytes of the L level's weights, and of all the others."""
        if isinstance(self.model, TieredHRM):
            usage = self.model.tiers.usage(*self.batch["inputs"].shape)
            return usage["sram"].weight_bytes, usage["dram"].weight_bytes
        L_bytes = storage_bytes(list(self.model.inner.L_level.parameters()))
        return L_bytes, storage_bytes([*self.model.parameters(), *self.model.buffers()]) - L_bytes


def strongest_baseline(names: Collection[str]) -> str | None:
    """The peer among the rungs `names`, or None if all of them are labkit's own."""
    return next((name for name in _BASELINES if name in names), None)


def reference_model(name: str, model: RecursiveModel) -> RecursiveModel:
    """The model whose results the variant must give: `model`, with tied blocks for the bound."""
    if name != "l2_bound":
        return model
    tied = copy.deepcopy(model)
    first = tied.inner.L_level.layers[0]
    for level in map(tied.inner.level, "LH"):
        level.layers = torch.nn.ModuleList([first] * len(level.layers))
    return tied


def check_support(name: str, device: torch.device) -> None:
    """Raises `Unsupported`, with the reason, where `device` cannot run this rung."""
    if name not in (*LADDER, ON_CHIP):
        raise ValueError(f"unknown variant {name!r}; the ladder is {', '.join(LADDER)}")
    if name not in _ON_ANY_DEVICE and device.type != "cuda":
        raise Unsupported("needs an NVIDIA GPU")
    if name in ("fused", "l2_bound") and not runs_triton(device):
        raise Unsupported("needs Triton, on an NVIDIA GPU from Ampere on")
    if name in ("dependent_launch", ON_CHIP) and not is_hopper(device):
        raise Unsupported("needs a Hopper GPU")


def build_variant(
    name: str, model: RecursiveModel, batch: Tensors, device: torch.device
) -> Variant:
    """Build the variant `name` on `device` from a copy of `model`, or raise `Unsupported`."""
    check_support(name, device)
    model = reference_model(name, model)
    batch = {key: value.to(device) for key, value in batch.items()}
    if name in _BASELINES:
        return _baseline(name, model, batch, device)
    tiers = MemoryTierManager(model, hints=name == "tiered")
    tiered = TieredHRM(model, tiers=tiers, dependent_launch=name != "fused").to(device)
    step = on_chip_step(tiered, batch) if name == ON_CHIP else None
    return Variant(
        model=tiered,
        batch=batch,
        carry=tiered.initial_carry(batch),
        graphed=device.type == "cuda",
        device_step=step or tiered.step,
        caller_step=step or tiered,
    )


def _baseline(name: str, model: RecursiveModel, batch: Tensors, device: torch.device) -> Variant:
    """Each lever up to the rung `name` is added to the eager model."""
    model = copy.deepcopy(model).eval()
    model = model.to(device) if name == "eager" else model.to(device, torch.bfloat16)
    variant = Variant(
        model=model,
        batch=batch,
        carry=model.initial_carry(batch),
        graphed=name in ("cuda_graph", "compiled"),
        device_step=model,
        caller_step=model,
    )
    if name == "compiled":
        torch.compiler.reset()  # or, after eight shapes, the compiler would stop compiling
        variant.compiler = functools.partial(torch.compile, fullgraph=True, dynamic=False)
        variant.device_step = compiled_step(model, variant.compiler)
    if variant.graphed:
        variant.caller_step = GraphedStep(variant.device_step)
    return variant
