"""What the figures, tables and findings of `speed_levers` call a configuration."""

from __future__ import annotations

from labkit.report import series_label

EP = "EP is equilibrium propagation."
# Each configuration's label, for a figure or a table, and its phrase, for a sentence.
_NAMES = {
    "base": ("plain EP", "plain EP"),
    "hf": ("one correction", "computing one correction for both nudged states"),
    "sd": ("SDPA", "fused attention (SDPA)"),
    "t80": ("long nudge", "a nudged phase twice as long"),
    "avg": ("averaging", "averaging the adjoint"),
    "cmp": ("compiling", "compiling"),
    "hf+sd+t80+avg": ("all but compiling", "EP with all levers but compiling"),
    "full": ("all five levers", "EP with all five levers"),
    "tuned": ("tuned EP", "tuned EP"),
    "implicit": ("implicit", "implicit differentiation"),
    "implicit_tuned": ("tuned implicit", "tuned implicit differentiation"),
    "backprop": ("backpropagation", "backpropagation"),
}


def words(name: str) -> str:
    """labkit's own label for a configuration. That of a combination joins its levers' labels."""
    if name in _NAMES:
        return _NAMES[name][0]
    return " + ".join(label(lever) for lever in name.split("+"))


def label(name: str) -> str:
    """A configuration's name in a figure or a table."""
    return series_label(name, {name: words(name)})


def phrase(name: str) -> str:
    """A configuration's name in a sentence. A style's new name for it stands there too."""
    if label(name) != words(name):
        return label(name)
    return _NAMES[name][1] if name in _NAMES else f"EP with {words(name)}"
