"""How one block's kernels are tiled."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Tile:
    """One kernel's tiling. A whole-head kernel takes its tile from the model, and has only `k`."""

    m: int = 0  # rows of the result; for attention queries, and for mlp_t channels
    n: int = 0  # columns of the result; for attention keys, and for mlp_t hidden units a step
    k: int = 0  # columns of the input that one step of the loop takes
    warps: int = 4
    stages: int = 1  # of the pipeline that loads ahead
    tma: bool = False  # load and store through Hopper's copy engine
    # Read all the tile's weights before the previous kernel ends. For mlp_t, a program then has
    # only n hidden units, and a second kernel adds up the parts.
    preload: bool = False
    persistent: int = 0  # programs per SM that loop over the tiles; 0 for a program per tile
    swap: bool = False  # weights as the left operand, so that under 64 rows still use wgmma
    split: int = 1  # warps that share K, for tiles too small to share M or N
    trigger: int = 1  # the next kernel may start: 0 at once, 1 after our wait, 2 after our matmul


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A block's tiles. Where `attention` is None, `qkv` tiles the kernel for a whole head."""

    qkv: Tile
    attention: Tile | None
    out: Tile
    gate_up: Tile
    down: Tile
    # A stream's partial sums a row: a power of two, at least the tiles across `out` and `down`.
    partials: int
    mlp_t: Tile | None = None  # for blocks that have it in place of qkv, attention and out
