"""Find out which attention kernel some work really runs."""

from __future__ import annotations

import re

import torch

from labkit.bench import Work, WrongResult, tracing
from labkit.hardware import synchronize

# How each backend shows in a trace: on the host, and on a GPU.
_OPERATORS = {
    "math": r"aten::_scaled_dot_product_attention_math\w*",
    "flash": r"aten::_scaled_dot_product_flash_attention\w*",
    "efficient": r"aten::_scaled_dot_product_efficient_attention",
    "cudnn": r"aten::_scaled_dot_product_cudnn_attention",
    "flex": r"Torch-Compiled Region",
}
_KERNELS = {
    "flash": r"flash_fwd(?!_splitkv_combine)\w*",
    "efficient": r"fmha_cutlass\w*",
    "cudnn": r"cudnn_\w*sdpa\w*",
    "flex": r"triton_tem_\w*",
    "labkit": r"attend_kernel",
}


def kernel_that_ran(backend: str | None, work: Work, device: torch.device) -> str:
    """Profile `work`, and return its attention kernel's name, or without one the operator's.

    Raises `WrongResult` unless `backend` ran, and no other. With None, any backend will do.
    """
    with tracing(device) as events:
        work()
        synchronize(device)

    def names_of(*categories: str) -> str:
        return " ".join(event["name"] for event in events if event.get("cat") in categories)

    kernels = names_of("kernel")
    operators = names_of("cpu_op", "user_annotation")
    found = _first_matches(_OPERATORS, operators) | _first_matches(_KERNELS, kernels)
    if backend == "labkit" and not found and not kernels:
        return "no kernel seen" if device.type == "cuda" else "labkit's torch path"
    if backend is not None and set(found) != {backend}:
        raise WrongResult(f"{backend} was asked for, and {', '.join(found) or 'no backend'} ran")
    return ", ".join(found.values()) or "no attention kernel seen"


def _first_matches(patterns: dict[str, str], text: str) -> dict[str, str]:
    matches = {backend: re.search(pattern, text) for backend, pattern in patterns.items()}
    return {backend: match[0] for backend, match in matches.items() if match}
