"""Decode attention over a KV cache. Importing this loads neither Triton nor transformers."""

from .kvcache import flash_attn_with_kvcache

__all__ = ["flash_attn_with_kvcache", "register"]


def register() -> None:
    """Let Hugging Face transformers load a model with `attn_implementation="labkit"`."""
    from transformers import AttentionInterface, AttentionMaskInterface

    from .interface import attention_forward
    from .masks import make_mask

    AttentionInterface.register("labkit", attention_forward)
    AttentionMaskInterface.register("labkit", make_mask)  # without one, padding is dropped
