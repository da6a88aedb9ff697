"""Decode attention over a KV cache. Importing this package does not import Triton."""

from .kvcache import flash_attn_with_kvcache

__all__ = ["flash_attn_with_kvcache"]
