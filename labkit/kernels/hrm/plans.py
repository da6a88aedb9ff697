"""Choose the tiles for one block's kernels."""

from __future__ import annotations

import math
from dataclasses import replace

from ..sizes import ceil_div, power_of_two
from .layout import Geometry
from .tiles import Plan, Tile
from .tuned import SUDOKU, TUNED

_PAPER = (512, 8, 64, 1536)  # width, heads, head width, MLP width
_SUDOKU = (256, 8, 32, 768, 82)  # those, and positions
_MANY_ROWS = 8192
_ENOUGH_HEADS = 48  # programs; with fewer, a whole head per program leaves the GPU idle
_ENOUGH_TILES = 96


def choose_plan(g: Geometry, batch: int, positions: int, itemsize: int, hopper: bool) -> Plan:
    """Tuned tiles for two models on Hopper, a rule for others there, else safe ones."""
    inner = g.heads * g.head_width
    if not hopper or itemsize != 2 or g.width % 64 or inner % 64 or g.head_width > 128:
        return default_plan(g, itemsize)
    rows = batch * positions
    if (g.width, g.heads, g.head_width, g.mlp, positions) == _SUDOKU and rows >= _MANY_ROWS:
        return SUDOKU
    keys = min(128, power_of_two(positions, 16))
    if (g.width, g.heads, g.head_width, g.mlp) == _PAPER:
        plan = TUNED[min((size for size in TUNED if size >= rows), default=max(TUNED))]
    else:
        qkv, back, gate_up = (_pipelined(rows, n) for n in (3 * inner, g.width, 2 * g.mlp))
        plan = Plan(qkv, None, back, gate_up, back, power_of_two(g.width // back.n))
    # A program per head computes a whole tile of positions, so it pays only if that is well filled.
    programs = batch * g.heads
    if keys / 2 < positions <= keys and keys >= 64 >= g.head_width and programs >= _ENOUGH_HEADS:
        return replace(plan, qkv=_whole_head(keys, programs), attention=None)
    queries = plan.attention or Tile(64, keys)
    stages = 1 if positions <= keys else 2
    return replace(plan, attention=replace(queries, m=min(queries.m, keys), n=keys, stages=stages))


def default_plan(g: Geometry, itemsize: int) -> Plan:
    """Small pipelined tiles that divide any geometry and fit any GPU's shared memory."""

    def linear(n: int, k: int) -> Tile:
        return Tile(64, math.gcd(n, 64), math.gcd(k, 128 // itemsize), stages=3)

    inner = g.heads * g.head_width
    out = linear(g.width, inner)
    keys = max(16, min(64, 8192 // (g.head_width * itemsize)))
    return Plan(
        qkv=linear(3 * inner, g.width),
        attention=Tile(keys, keys, stages=2),
        out=out,
        gate_up=linear(2 * g.mlp, g.width),
        down=linear(g.width, g.mlp),
        slots=power_of_two(g.width // out.n),
    )


def _pipelined(rows: int, columns: int) -> Tile:
    """The largest tile that still gives most SMs a program."""
    for m, n in ((128, 128), (64, 128), (64, 64), (64, 32)):
        if columns % n == 0 and ceil_div(rows, m) * (columns // n) >= _ENOUGH_TILES:
            break
    return Tile(m, n, 64, m // 16, 3 if m == 128 else 6, tma=True, trigger=2)


def _whole_head(keys: int, programs: int) -> Tile:
    """A deep pipeline if a program has its SM to itself; otherwise, room for a neighbour."""
    stages = 5 if programs <= 128 else 3 if keys == 64 else 2
    return Tile(0, 0, 64, keys // 16, stages, tma=True, trigger=2)
