"""Choose the tiles and the splitting of a call, from what the host knows without synchronising."""

from __future__ import annotations

from typing import NamedTuple


class Machine(NamedTuple):
    sms: int
    hopper: bool


class Shape(NamedTuple):
    batch: int
    queries: int
    heads: int
    kv_heads: int
    dim: int
    keys: int  # the most that a row can see
    ragged: bool  # rows can differ in length, and only the device knows how
    paged: bool


class Tile(NamedTuple):
    m: int  # queries
    n: int  # keys
    warps: int
    stages: int
    stream_q: bool = False


class Merge(NamedTuple):
    results: int
    spans: int
    channels: int
    warps: int


class Plan(NamedTuple):
    pack: int  # query heads that share a tile's keys
    tile: Tile
    workers: int  # for each row; or for all rows together, if balanced
    balanced: bool
    merge: Merge
    woven: bool = False
    per_sm: int = 0


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int, least: int = 1) -> int:
    return max(least, 1 << (n - 1).bit_length())


def merge_for(results: int, dim: int, spans: int) -> Merge:
    """About 256 programs, of as few warps as will do: a sum across warps costs barriers."""
    block_s, block_d = min(power_of_two(spans, 2), 256), power_of_two(dim, 16)
    elements = min(power_of_two(results * block_s * block_d // 256, 512), 4096)
    channels = min(block_d, max(16, elements // block_s))
    block_r = max(1, elements // (block_s * channels))
    warps = min(4, max(1, block_r * block_s * channels // 1024, block_s // 32))
    return Merge(block_r, block_s, channels, warps)


def tile_for(shape: Shape, m: int, short: bool, wide: bool = False) -> Tile:
    block_d = power_of_two(shape.dim, 16)
    n = min(128, 8192 * (1 + wide) // block_d)
    ahead = 2 if block_d >= 64 else 3
    return Tile(m, n, 8 if m == 128 else 4, 1 + ahead * (1 + shape.paged), short and m < 64)


def make(shape, machine, pack, m, workers, balanced, wide=False):
    short = 4 * shape.batch * shape.keys * shape.kv_heads * shape.dim <= 2**28
    lanes = shape.heads // pack * ceil_div(pack * shape.queries, m)
    programs = lanes * workers * (1 if balanced else shape.batch)
    spans = max(4, ceil_div(workers, shape.batch)) if balanced else workers
    merge = merge_for(shape.batch * shape.queries * shape.heads, shape.dim, spans)
    woven = short and not balanced and not shape.paged and workers > 1
    per_sm = ceil_div(programs, machine.sms)
    return Plan(pack, tile_for(shape, m, short, wide), workers, balanced, merge, woven, per_sm if per_sm < 3 else 0)


def plan_for(shape: Shape, machine: Machine, splits: int, packed: bool | None) -> Plan:
    pack = 1 if packed is False else shape.heads // shape.kv_heads
    m = min(power_of_two(pack * shape.queries, 16), 64)
    balanced = not splits and shape.ragged and shape.batch > 1
    return make(shape, machine, pack, m, splits or 3, balanced)
