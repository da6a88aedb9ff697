"""One prefill, decode step or training step of a model, as a function that can be repeated."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from labkit import bench, hf
from labkit.hrm import HRM

from .models import build

_PHASE_WORDS = {
    "prefill": "a forward pass",
    "decode": "a decode step",
    "train": "a forward and a backward pass",
}
_SAMPLES_A_TOKEN = 320  # of raw audio: 20 ms at 16 kHz


class Case(NamedTuple):
    """What to profile. `length` is the tokens of each row, which a decode step finds cached."""

    model: str
    phase: str
    batch_size: int
    length: int
    graph: bool = False


@dataclass
class Workload:
    model: Any
    run: Callable[[], Tensor]  # gives the logits, or else the first output
    description: str


def prepare(case: Case, dtype: torch.dtype, device: torch.device, seed: int) -> Workload:
    """The same seed gives the same weights and inputs."""
    torch.manual_seed(seed)
    model, name, is_pretrained = build(case.model, case.length, dtype, device)
    if isinstance(model, HRM):
        if case.phase == "decode":
            raise bench.Unsupported("HRM has no decode step; its prefill is one ACT step")
        batch = {"inputs": torch.randint(11, (case.batch_size, case.length), device=device)}
        carry = model.initial_carry(batch)
        shape = batch["inputs"].shape

        def forward() -> Any:
            return model(carry, batch)[1]

    else:
        inputs = _inputs(model, case, dtype, device)
        shape = inputs[model.main_input_name].shape
        forward = _decode_step(model, inputs) if case.phase == "decode" else lambda: model(**inputs)

    run = _training_step(model, forward) if case.phase == "train" else _inference(forward)
    with bench.unsupported_on_error(device):  # as for a model that needs text and images
        run()
    how = " in a CUDA graph" if case.graph else ""
    weights = "its own weights" if is_pretrained else "random weights"
    size = " × ".join(f"{n:,}" for n in shape)
    given = f"after a prompt of {size}" if case.phase == "decode" else f"on an input of {size}"
    step = f"{_PHASE_WORDS[case.phase]} of {name}{how}"
    return Workload(model, run, f"{step}, with {weights}, {given}")


def _inputs(model: Any, case: Case, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """Random inputs of the kind that a transformers model takes."""
    config = model.config
    text = config.get_text_config(decoder=True)
    accepted = inspect.signature(model.forward).parameters
    kind = model.main_input_name

    def tokens() -> Tensor:
        limits = ("max_target_positions", "max_position_embeddings")
        limit = next(filter(None, (getattr(text, name, None) for name in limits)), None)
        if limit and case.length + (case.phase == "decode") > limit:
            raise bench.Unsupported(f"length is {case.length}, and the model has {limit} positions")
        return torch.randint(text.vocab_size, (case.batch_size, case.length), device=device)

    inputs: dict[str, Any] = {}
    if kind == "input_ids":
        inputs[kind] = tokens()
    else:
        shape = case.batch_size, *_signal_shape(config, kind, case.length)
        inputs[kind] = torch.randn(shape, dtype=dtype, device=device)
    if config.is_encoder_decoder and "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = tokens()

    if case.phase != "train":
        if "logits_to_keep" in accepted:  # as `generate` asks
            inputs["logits_to_keep"] = 1
    elif model.can_generate() and "labels" in accepted:
        inputs["labels"] = inputs.get("decoder_input_ids", inputs[kind])
        inputs["use_cache"] = False
    return inputs


def _signal_shape(config: Any, kind: str, length: int) -> tuple[int, ...]:
    if kind == "pixel_values":
        vision = getattr(config, "encoder", None) or getattr(config, "vision_config", config)
        side = getattr(vision, "image_size", 224)
        sides = (side, side) if isinstance(side, int) else tuple(side)
        return getattr(vision, "num_channels", 3), *sides
    if kind == "input_features" and hasattr(config, "num_mel_bins"):
        return config.num_mel_bins, 2 * config.max_source_positions
    if kind == "input_values":
        return (_SAMPLES_A_TOKEN * length,)
    raise bench.Unsupported(
        f"there are no made-up {kind} for it; call labkit.cost.profile on yours"
    )


def _decode_step(model: Any, inputs: dict[str, Any]) -> Callable[[], Any]:
    """Each call starts from the cache that the prompt left."""
    cache = None
    if model.can_generate() and not model.config.is_encoder_decoder:
        with torch.no_grad():
            cache = model(**inputs, use_cache=True).get("past_key_values")
    if not hasattr(cache, "layers"):
        kind = type(model).__name__
        raise bench.Unsupported(f"decode needs a causal model with a KV cache, and not a {kind}")
    token = inputs["input_ids"][:, -1:].contiguous()
    return lambda: model(token, past_key_values=hf.forked_cache(cache), use_cache=True)


def _inference(forward: Callable[[], Any]) -> Callable[[], Tensor]:
    return torch.no_grad()(lambda: _main_output(forward()))


def _training_step(model: Any, forward: Callable[[], Any]) -> Callable[[], Tensor]:
    """There is no optimizer. A model that gives no loss has the mean of its output for one."""
    model.train()

    def step() -> Tensor:
        model.zero_grad()
        outputs = forward()
        result = _main_output(outputs)
        loss = outputs["loss"] if "loss" in outputs else result.mean()
        loss.backward()
        return result.detach()

    return step


def _main_output(outputs: Any) -> Tensor:
    return outputs["logits"] if "logits" in outputs else next(iter(outputs.values()))
