"""Identify the present device, or estimate it from what it reports."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Any

import torch

from .device import device_name, resolve_device
from .specs import ADVICE, DeviceSpec, File, ambiguity, find_device

# FLOPs of one SM in one clock: fp32, tf32, fp16, bf16, fp8. Consumer boards halve the last four.
_RATES = {
    (7, 0): (128, 0, 1024, 0, 0),
    (7, 5): (128, 0, 1024, 0, 0),
    (8, 0): (128, 1024, 2048, 2048, 0),
    (8, 6): (256, 512, 1024, 1024, 0),
    (8, 9): (256, 512, 1024, 1024, 2048),
    (9, 0): (256, 2048, 4096, 4096, 8192),
    (10, 0): (256, 4096, 8192, 8192, 16384),
    (12, 0): (256, 512, 1024, 1024, 2048),
}


def detect(device: str | torch.device = "auto", devices_file: File | None = None) -> DeviceSpec:
    """The table's entry, with a GPU's live memory and L2 size.

    An unknown NVIDIA GPU is ESTIMATED, and an unknown CPU or Apple GPU gets a generic profile, each
    with a warning. Where neither would be true to the device, it raises `LookupError`.
    """
    present = resolve_device(str(device))
    name = device_name(present)
    try:
        spec = find_device(name, devices_file)
    except LookupError:
        if ambiguity(name):
            raise
        spec = None
    if present.type != "cuda":
        return spec or _generic(name, "generic-cpu" if present.type == "cpu" else "generic-apple")
    card = torch.cuda.get_device_properties(present)
    if spec is None:
        spec = _estimated(name, card)
    elif spec.sm_count not in (None, card.multi_processor_count):
        counts = f"{card.multi_processor_count} SMs, not the {spec.sm_count} of {spec.key}"
        raise LookupError(f"this {name} has {counts}, so it is a slice or another board; {ADVICE}")
    l2_mib = spec.l2_mib if torch.version.hip else card.L2_cache_size / 2**20
    memory_gib = card.total_memory / 2**30
    return replace(spec, l2_mib=l2_mib, sm_count=card.multi_processor_count, memory_gib=memory_gib)


def _generic(name: str, key: str) -> DeviceSpec:
    note = f"{name} is not in the table, so these are the round figures of {key}"
    warnings.warn(f"{note}; {ADVICE}", stacklevel=3)
    return replace(find_device(key), notes=note)


def _estimated(name: str, card: Any) -> DeviceSpec:
    rates = None if torch.version.hip else _RATES.get((card.major, card.minor))
    fields = ("clock_rate", "memory_clock_rate", "memory_bus_width")
    khz, memory_khz, bits = (getattr(card, field, 0) for field in fields)
    if rates is None or not (khz and memory_khz and bits):
        cause = "its clocks" if rates else f"the rates of capability {card.major}.{card.minor}"
        raise LookupError(f"{name} is not in the table, and {cause} are not known; {ADVICE}")
    tensor_share = 0 if "GTX" in name else 0.5 if "GeForce" in name else 1
    unit = card.multi_processor_count * khz / 1e9
    peaks: dict[str, Any] = {"fp32_tflops": rates[0] * unit}
    for precision, rate in zip(("tf32", "fp16", "bf16", "fp8"), rates[1:], strict=True):
        peaks[f"{precision}_tflops"] = rate * tensor_share * unit or None
    note = f"{name} is not in the table, so its peaks are estimated from its SMs, clocks and bus"
    warnings.warn(note, stacklevel=3)
    return DeviceSpec(
        key=name,
        bandwidth_gb_s=2 * memory_khz * bits / 8e6,  # two transfers a clock
        compute_capability=f"{card.major}.{card.minor}",
        notes=note,
        label="ESTIMATED",
        **peaks,
    )
