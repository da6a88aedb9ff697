"""What the figures, tables and findings of `hrm_tiering` call things."""

from __future__ import annotations

from labkit.report import series_label, shown_series

# In a legend, on an axis, or in a table.
LABELS = {
    "eager": "eager PyTorch",
    "bf16_weights": "bfloat16 weights",
    "cuda_graph": "CUDA graph",
    "compiled": "torch.compile",
    "fused": "fused kernels",
    "dependent_launch": "dependent launch",
    "tiered": "tiered model",
    "l2_bound": "all weights in L2",
    "sram": "L2",
    "dram": "DRAM",
    "l_level": "L-level call",
    "h_level": "H-level call",
    "hrm": "HRM",
    "trm": "TRM",
    "trm_mlp": "TRM-MLP",
    "evicted": "evicted",
    "resident": "resident",
    "on_chip": "on chip",
}
# In a sentence.
_PHRASES = {
    "eager": "eager PyTorch",
    "bf16_weights": "eager PyTorch with bfloat16 weights",
    "cuda_graph": "eager PyTorch in a CUDA graph",
    "compiled": "torch.compile in a CUDA graph",
    "fused": "the model with fused kernels",
    "dependent_launch": "the model without hints",
    "tiered": "the tiered model",
    "l2_bound": "the model with all weights in L2",
}
# What a rung adds to the one before, as the subject of a sentence.
LEVERS = {
    "bf16_weights": "Storing the weights in bfloat16",
    "cuda_graph": "Replaying the step from a CUDA graph",
    "compiled": "Compiling the whole step",
    "fused": "Replacing the compiler's kernels with fused ones",
    "dependent_launch": "Launching each kernel while the one before it still runs",
    "tiered": "Hinting that L2 should keep the L level's weights",
    "l2_bound": "Sharing one block's weights, so that all of them fit in L2,",
}


def label(name: str) -> str:
    """A series' name in a figure or a table."""
    return series_label(name, LABELS)


def phrase(name: str) -> str:
    """A variant's name in a sentence. A style's new name for it stands there too."""
    return _PHRASES[name] if label(name) == LABELS[name] else label(name)


def are_shown(*names: str) -> bool:
    """Whether the style keeps all these series, so that a caption may speak of them."""
    return len(shown_series(names, LABELS)) == len(names)
