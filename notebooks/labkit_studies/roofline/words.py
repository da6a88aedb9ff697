"""What a reader is shown for a workload, a roof or a device."""

from __future__ import annotations

import re

from labkit.report import series_label

# The series of the roofline figure. Each is the first word of its workloads' names.
FAMILIES = {
    "matmul": "matmul",
    "decode": "decode attention",
    "prefill": "prefill attention",
    "model": "whole model",
    "hrm": "HRM kernel",
}
ROOFS = {"probes": "measured roof", "datasheet": "data-sheet roof", "l2": "measured L2 roof"}
LIMITS = {"memory": "memory bandwidth", "compute": "arithmetic", "launch": "the cost of a launch"}
_KINDS = {
    "matmul": "matmul",
    "decode": "decode attention",
    "prefill": "prefill attention",
    "model_step": "model decode",
    "model_prefill": "model prefill",
    "hrm_attention": "HRM attention",
    "hrm_swiglu": "HRM SwiGLU",
    "hrm_down": "HRM down projection",
}
_ACRONYMS = {"pcie": "PCIe"} | {x: x.upper() for x in ("sxm", "nvl", "rtx", "cpu", "cuda", "arm")}


def family_of(workload: str) -> str:
    return re.split("[/_]", workload)[0]


def workload_label(workload: str) -> str:
    """Write `decode/8/4096` as `decode attention 8×4096`."""
    kind, *sizes = workload.split("/")
    return f"{series_label(kind, _KINDS)} {'×'.join(sizes)}"


def device_words(key: str) -> str:
    """Write `h100-sxm` as `H100 SXM`. A key that is not spelt like labkit's own stays as it is."""
    if not re.fullmatch(r"[a-z0-9-]+", key):
        return key
    return " ".join(
        _ACRONYMS.get(part, part.capitalize() if part.isalpha() else part.upper())
        for part in key.split("-")
    )
