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


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int, least: int = 1) -> int:
    return max(least, 1 << (n - 1).bit_length())


def merge_for(shape: Shape, spans: int) -> Merge:
    block_s, block_d = min(power_of_two(spans, 2), 256), power_of_two(shape.dim, 16)
    channels = min(block_d, max(16, 2048 // block_s))
    return Merge(max(1, 2048 // (block_s * channels)), block_s, channels, 4)


def plan_for(shape: Shape, machine: Machine, splits: int, packed: bool | None) -> Plan:
    pack = 1 if packed is False else shape.heads // shape.kv_heads
    m = min(power_of_two(pack * shape.queries, 16), 64)
    lanes = shape.heads // pack * ceil_div(pack * shape.queries, m)
    tile = Tile(m, 64, 4, 3)
    if not splits and shape.ragged and shape.batch > 1:
        workers = max(2, machine.sms // lanes)
        return Plan(pack, tile, workers, True, merge_for(shape, 8))
    splits = splits or max(1, min(machine.sms // (lanes * shape.batch), shape.keys // 64))
    return Plan(pack, tile, splits, False, merge_for(shape, splits))
