"""Choose the tiles for one block's kernels. The rules were fitted to sweeps on an H100."""

from __future__ import annotations

import math
from dataclasses import replace

from ..sizes import ceil_div, power_of_two
from .layout import Geometry
from .tiles import Plan, Tile
from .tuned import FEW_ROWS_PLANS

_PAPER = (512, 8, 64, 1536)  # the papers' width, heads, head width and MLP width
MANY_ROWS = 8192  # from here on, every kernel gives each SM several programs
MOST_KEYS = 128  # in one tile
_MOST_PRELOADED = 512  # inputs of a matmul whose weights are all read ahead
_LONG_SUM = 1024  # inputs of a matmul
_SMS = 132  # of an H100
_ENOUGH_HEADS = 48  # full tiles; with fewer, a whole head per program leaves the GPU idle


def choose_plan(g: Geometry, batch: int, positions: int, itemsize: int, hopper: bool) -> Plan:
    """Choose by rule on Hopper, but for the table's cases. Elsewhere, choose safe tiles."""
    whole_tiles = g.width % 64 == 0 and g.heads_width % 64 == 0
    if not (hopper and itemsize == 2 and whole_tiles and g.head_width <= 128):
        return default_plan(g, itemsize)
    model = (g.width, g.heads, g.head_width, g.mlp)
    rows = batch * positions
    large_enough = [most_rows for most_rows in FEW_ROWS_PLANS if most_rows >= rows]
    if model == _PAPER and large_enough:
        plan = FEW_ROWS_PLANS[min(large_enough)]
    else:
        plan = _matmuls_by_rule(g, rows)
    if g.mlp_t:
        return replace(plan, mlp_t=_mlp_t_tile(g, batch))

    heads = batch * g.heads
    if positions > MOST_KEYS:
        return replace(plan, attention=_long_attention(g, heads, positions))
    # A program per head computes a whole tile of positions, so it pays only if that is well filled.
    keys = power_of_two(positions, 16)
    if keys >= 64 and g.head_width <= 64 and heads * positions >= _ENOUGH_HEADS * keys:
        return replace(plan, qkv=_whole_head(keys, heads), attention=None)
    tile = plan.attention or Tile(m=64)
    return replace(plan, attention=replace(tile, m=min(tile.m, keys), n=keys))


def default_plan(g: Geometry, itemsize: int) -> Plan:
    """Small pipelined tiles that divide any geometry and fit any GPU's shared memory."""

    def linear(n: int, k: int) -> Tile:  # a step of the loop takes up to 128 bytes of each row
        return Tile(m=64, n=math.gcd(n, 64), k=math.gcd(k, 128 // itemsize), stages=3)

    out = linear(g.width, g.heads_width)
    keys = max(16, min(64, 8192 // (g.head_width * itemsize)))  # a tile of keys is about 8 KiB
    return Plan(
        qkv=linear(3 * g.heads_width, g.width),
        attention=Tile(m=keys, n=keys, stages=2),
        out=out,
        gate_up=linear(2 * g.mlp, g.width),
        down=linear(g.width, g.mlp),
        partials=power_of_two(g.width // out.n),
        mlp_t=Tile(m=math.gcd(g.width, 128 // itemsize), n=64 // itemsize, stages=2),
    )


def _matmuls_by_rule(g: Geometry, rows: int) -> Plan:
    """Attention is left to the caller."""
    out = _matmul(rows, g.width, g.heads_width, has_residual=True)
    down = _matmul(rows, g.width, g.mlp, has_residual=True)
    return Plan(
        qkv=_matmul(rows, 3 * g.heads_width, g.width, has_residual=False),
        attention=None,
        out=out,
        gate_up=_matmul(rows, 2 * g.mlp, g.width, has_residual=False),
        down=down,
        partials=power_of_two(g.width // min(out.n, down.n)),
    )


def _matmul(rows: int, outputs: int, inputs: int, has_residual: bool) -> Tile:
    """The smallest tile whose programs all run at once, or else one of which several share an SM.

    A program that is alone on its SM has a deep pipeline. Programs that share one have shallow
    ones, and each computes while another stores.
    """

    def programs(m: int, n: int) -> float:
        return math.inf if outputs % n else ceil_div(rows, m) * (outputs // n)

    large = Tile(m=128, n=math.gcd(outputs, 128), k=64, warps=8, stages=3, tma=True, trigger=2)
    if programs(64, 64) <= _SMS:
        small = replace(large, m=64, n=64 if programs(64, 64) > _SMS // 4 else 32, warps=4)
        if inputs <= _MOST_PRELOADED and inputs == power_of_two(inputs):
            return replace(small, k=inputs, stages=1, preload=True, trigger=1)
        return replace(small, k=math.gcd(inputs, 128), stages=4, trigger=1)
    if programs(64, 128) <= _SMS:
        return replace(large, m=64, warps=4, stages=6)
    waves = programs(large.m, large.n) / _SMS
    if waves <= 1:
        return replace(large, stages=4)
    if has_residual:  # only a long sum repays the widest tile's longer store
        is_long = rows >= MANY_ROWS and inputs > _LONG_SUM and outputs % 256 == 0
        return replace(large, n=256, stages=4) if is_long else replace(large, warps=4)
    if waves <= 2:  # two programs fit an SM
        return large
    if 2.5 < waves <= 3:  # a loop over three tiles, of which most programs have the third
        return replace(large, stages=4, persistent=1, trigger=1)
    return replace(large, warps=4, stages=2)  # three fit


def _long_attention(g: Geometry, heads: int, positions: int) -> Tile:
    """Programs that share an SM hide one another's softmax, and small blocks let three fit."""
    is_alone = heads * ceil_div(positions, 64) <= _SMS
    keys = 128 if is_alone and g.head_width <= 64 else 64
    return Tile(m=64, n=keys, stages=3, tma=True, trigger=2)


def _mlp_t_tile(g: Geometry, batch: int) -> Tile:
    """Idle SMs share the hidden units. Otherwise every program reads all the weights."""
    programs = batch * g.width // 64
    if programs * (g.mlp_t // 128) <= _SMS // 2:
        return Tile(m=64, n=128, preload=True)
    return Tile(m=64, n=64, stages=3 if programs <= _SMS else 2)


def _whole_head(keys: int, programs: int) -> Tile:
    """A deep pipeline if a program has its SM to itself; otherwise, room for neighbours."""
    if programs <= _SMS:
        return Tile(k=64, warps=keys // 16, stages=4, tma=True, trigger=2)
    return Tile(k=64 if keys == 64 else 32, stages=3, tma=True, trigger=2)
