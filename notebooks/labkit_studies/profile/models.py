"""The models that the study profiles: its own, with random weights, or a user's."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from labkit import hf
from labkit.decoder import TOYS, architectures, named_architecture, transformers_twin
from labkit.hrm import HRM

_EXPERTS = {"model_type": "qwen3_moe", "norm_topk_prob": True}
_VIT = {"model_type": "vit", "architectures": ["ViTForImageClassification"]}
_SMALL = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 2}
CONFIGS: dict[str, dict[str, Any]] = {
    "vit-b/16": _VIT,  # transformers' defaults are that model's sizes
    "toy-vit": {**_VIT, **_SMALL, "intermediate_size": 128, "image_size": 64},
    "qwen3-30b-a3b-4-layers": {
        **_EXPERTS,
        "num_hidden_layers": 4,
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
    "toy-experts": {
        **_EXPERTS,
        **_SMALL,
        "num_key_value_heads": 1,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "vocab_size": 512,
    },
}
HRM_SIZES: dict[str, dict[str, Any]] = {
    "hrm": {},  # the paper's
    "toy-hrm": {"hidden_size": 64, "num_heads": 2, "H_layers": 1, "L_layers": 1},
}


class Built(NamedTuple):
    model: Any
    name: str
    is_pretrained: bool


def is_built_in(name: str) -> bool:
    known = [*CONFIGS, *HRM_SIZES, *TOYS, *architectures()]
    return name.lower() in map(str.lower, known)


def find_model_files(name: str) -> hf.ModelFiles:
    """Find a hub name, a folder or a config file, and check that transformers has its class."""
    try:
        files = hf.find_files(name)
        hf.read_config(hf.read_settings(files))
    except hf.Unavailable as error:
        raise ValueError(f"model {name}: {error}. {error.advice}".strip()) from None
    return files


def build(name: str, length: int, dtype: torch.dtype, device: torch.device) -> Built:
    """A hub name or a folder gives its own weights. Anything else has random ones."""
    key = name.lower()
    if key in HRM_SIZES:
        precision = str(dtype).removeprefix("torch.")
        config = {"seq_len": length, "vocab_size": 11, "forward_dtype": precision}
        return Built(HRM(config | HRM_SIZES[key]).to(device).eval(), name, False)
    if key in CONFIGS:
        return Built(hf.build_model(CONFIGS[key], dtype, device), name, False)
    if is_built_in(name):
        return Built(transformers_twin(named_architecture(name, None), dtype, device), name, False)
    files = find_model_files(name)
    is_folder = files.config_path.name == "config.json"
    has_weights = is_folder and any(files.config_path.parent.glob("*.safetensors"))
    if files.repository or has_weights:
        return Built(hf.load_model(files, dtype, device), files.name, True)
    return Built(hf.build_model(hf.read_settings(files), dtype, device), files.name, False)
