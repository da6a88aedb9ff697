"""One look for every figure, and one colour and marker for each variant across all of them."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import matplotlib as mpl
import seaborn as sns

COLUMN_IN, PAGE_IN = 3.3, 6.9  # one and two columns of a two-column paper

_SETTINGS = {
    **sns.axes_style("ticks"),
    "font.family": ["DejaVu Sans"],  # ships with matplotlib, so every machine draws alike
    "font.size": 7,
    "axes.titlesize": 7.5,
    "axes.titlelocation": "left",
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "figure.titlesize": 8,
    "grid.color": "0.9",
    "grid.linewidth": 0.5,
    "hatch.linewidth": 0.5,
    "legend.frameon": False,
    "lines.markersize": 4,
    "lines.linewidth": 1,
    **{f"{axis}tick.major.{k}": v for axis in "xy" for k, v in (("size", 2.5), ("width", 0.6))},
    "text.parse_math": False,  # pass parse_math=True to a label that is mathematics
    "pdf.fonttype": 42,
    "svg.hashsalt": "labkit",
    "savefig.dpi": 300,
}


class Style(NamedTuple):
    color: str
    marker: str


# Okabe and Ito's colour-blind safe palette; lightness also separates the usual pairs in grey.
_COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#999999")
_MARKERS = "osD^vP*X"
_KNOWN = ("tiered", "compiled", "cuda_graph", "bf16_weights", "fused", "dependent_launch")
_KNOWN += ("l2_bound", "eager")  # type: ignore[assignment]
_STYLES = dict(zip(_KNOWN, map(Style, _COLORS, _MARKERS), strict=True))
_STYLES |= {"sram": Style("#009E73", "o"), "dram": Style("#999999", "s")}
_ATTENTION = ("labkit", "sdpa_flash", "sdpa_cudnn", "labkit_roomy", "labkit_lengths")
_ATTENTION += ("flash_attn", "flash_attn_3", "flashinfer")  # type: ignore[assignment]
_STYLES |= dict(zip(_ATTENTION, map(Style, _COLORS, _MARKERS), strict=True))
_STYLES |= {
    "fa2_heuristic": Style("#D55E00", "P"),
    "fa3_heuristic": Style("#009E73", "X"),
    "one_split": Style("#999999", "v"),
    "even": Style("#000000", "s"),
    "best": Style("#000000", "*"),
    "flash": _STYLES["sdpa_flash"],
    "cudnn": _STYLES["sdpa_cudnn"],
    "efficient": Style("#CC79A7", "^"),
    "flex": Style("#D55E00", "P"),
    "math": Style("#999999", "v"),
    "sdpa": Style("#999999", "v"),
    "sdpa_best": _STYLES["sdpa_cudnn"],
    "sdpa_masked": Style("#D55E00", "P"),
    "labkit_masked": Style("#56B4E9", "^"),
    "base": Style("#E69F00", "s"),
    "full": Style("#009E73", "D"),
    "tuned": Style("#0072B2", "o"),
    "implicit": Style("#999999", "v"),
    "implicit_tuned": Style("#CC79A7", "^"),
    "backprop": Style("#000000", "X"),
    "early_exit": Style("#009E73", "D"),
    **dict.fromkeys(["compiled_fewest", "eager_fewest"], Style("#CC79A7", "^")),
    **dict.fromkeys(["compiled_early_exit", "eager_early_exit"], Style("#D55E00", "P")),
    "level_1": Style("#999999", "v"),
    "level_2": Style("#0072B2", "o"),
    "level_3": Style("#E69F00", "x"),
    "level_4": Style("#000000", "+"),
}
_IN_FIGURE: WeakKeyDictionary[object, dict[str, Style]] = WeakKeyDictionary()


def style_of(variant: str) -> Style:
    """Depends on the name alone, not on what else is in the figure."""
    code = zlib.crc32(variant.encode())
    return _STYLES.get(variant, Style(_COLORS[code % 8], _MARKERS[code // 8 % 8]))


def styles_in(figure: object, variants: Iterable[str], markers: bool = True) -> dict[str, Style]:
    """As `style_of`, but one that would look like another in this figure takes a free style.

    A variant keeps its style in all of the figure's panels. Without `markers`, colour is all.
    """
    taken = _IN_FIGURE.setdefault(figure, {})
    for name in sorted(set(variants) - taken.keys(), key=lambda name: (name not in _STYLES, name)):
        style, others = style_of(name), list(taken.values())
        if name not in _STYLES or style in others or not markers:
            color = _least_used(style.color, _COLORS, [other.color for other in others])
            free = [x for x in _MARKERS if Style(color, x) not in others] or list(_MARKERS)
            own = style.marker if style.marker in free else free[0]
            style = Style(color, _least_used(own, free, [other.marker for other in others]))
        taken[name] = style
    return taken


def _least_used(own: str, choices: Sequence[str], used: list[str]) -> str:
    return min([own, *choices], key=used.count)


def nth_style(index: int) -> Style:
    """For series that a user names, such as models, which must differ within one figure."""
    return Style(_COLORS[index % 8], _MARKERS[(index + index // 8) % 8])


def themed() -> AbstractContextManager[Any]:
    """The theme over matplotlib's defaults, so that a user's matplotlibrc changes no figure."""
    defaults = {k: v for k, v in mpl.rcParamsDefault.items() if not k.startswith("backend")}
    defaults.pop("interactive")
    return mpl.rc_context({**defaults, **_SETTINGS, "image.cmap": "viridis"})
