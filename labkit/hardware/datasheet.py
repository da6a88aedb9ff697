"""Published memory bandwidths, by the exact name that torch reports."""

from __future__ import annotations

_GB_S = {
    "NVIDIA A10": 600,
    "NVIDIA A10G": 600,
    "NVIDIA A100 80GB PCIe": 1935,
    "NVIDIA A100-PCIE-40GB": 1555,
    "NVIDIA A100-SXM4-40GB": 1555,
    "NVIDIA A100-SXM4-80GB": 2039,
    "NVIDIA GeForce RTX 3090": 936,
    "NVIDIA GeForce RTX 4090": 1008,
    "NVIDIA H100 80GB HBM3": 3350,
    "NVIDIA H100 NVL": 3900,
    "NVIDIA H100 PCIe": 2000,
    "NVIDIA H200": 4800,
    "NVIDIA L4": 300,
    "NVIDIA L40S": 864,
}


def peak_gb_s(name: str) -> float | None:
    """None for an unknown device: a similar name is often another board."""
    return _GB_S.get(name)
