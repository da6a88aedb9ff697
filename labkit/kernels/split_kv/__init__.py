"""Attention over a KV cache, split along the keys: Triton kernels and their torch reference.

Shapes use B rows, Sq query tokens, Sn new tokens, Hq query heads, Hkv KV heads, head dimension D
and capacity C. Latent values have Dv channels.

Importing this package does not import Triton; `launch` does.
"""

from .tiles import Shape

__all__ = ["Shape"]
