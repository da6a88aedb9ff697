"""The inference step of HRM and TRM as a chain of fused kernels.

`layout` defines the tensors, `reference` computes each operation in torch, and `fused.FusedOps`
computes the same ones with the kernels of `edges`, `linear`, `attention` and `mlp_t`, tiled by
`plans`. For training, `differentiable` adds the kernels of `backward`. `on_chip` is one kernel for
all levels of a TRM's step, which only the tiering study runs.
"""

from .layout import Stream
from .reference import TorchOps

__all__ = ["Stream", "TorchOps"]
