"""The levers of a step, and the names of their combinations."""

from __future__ import annotations

LEVERS = {
    "hf": "one correction serves both nudged states",
    "sd": "fused SDPA in place of hand-written attention",
    "t80": "twice the budget of nudged steps",
    "avg": "the adjoint is averaged over its plateau",
    "cmp": "torch.compile of the relaxation step",
}
CHANGING = ("t80", "avg")  # the levers that change the maths
EIGHT = ("base", "hf", "sd", "hf+sd", "hf+sd+t80", "hf+sd+t80+avg", "cmp", "full")
OTHERS = ("tuned", "implicit", "implicit_tuned", "backprop")  # not made of levers


def levers_of(configuration: str) -> frozenset[str]:
    """From `base`, `full`, or levers joined by `+`, in any order and letter case."""
    words = [word.strip() for word in configuration.lower().split("+")]
    if words in (["base"], ["full"]):
        return frozenset(LEVERS if words == ["full"] else ())
    if unknown := [word for word in words if word not in LEVERS]:
        raise ValueError(
            f"unknown lever {unknown[0]!r} in {configuration!r}; join {', '.join(LEVERS)} with +, "
            f"or name one of base, full, {', '.join(OTHERS)}"
        )
    return frozenset(words)
