"""Choose the tiles and the splitting of a call, from what the host knows without synchronising.

The heuristic prices a few candidate plans with `estimate_us`, and takes the cheapest. Its constants
were fitted to sweeps on an H100; other GPUs use them with their own SM count.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

from ..sizes import ceil_div, power_of_two

ENTRY_TAIL = 8  # floats after a partial result: its maximum, its denominator, and alignment
ROW_BLOCKS = 2  # what the balanced schedule charges for starting on a row
_BLOCK_ELEMENTS = 8192  # of keys; two such blocks in flight on each SM fill DRAM, and more slow it
_SHORT_BYTES = 2**28  # up to here, weaving the splits pays
_BALANCED_ROWS = 1024  # each program reads every row's length
_BALANCED_FLOATS = 2**24  # of workspace, where each row has a slot whether it is split or not
_RAGGED_PREMIUM = 1.05  # what even rows may pay, so that uneven ones are shared out too
_NOMINAL_KEYS = 16384  # one split is planned for this, so that its bits ignore the capacity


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

    @property
    def block_d(self) -> int:
        return power_of_two(self.dim, 16)

    @property
    def cache_bytes(self) -> int:
        return 4 * self.batch * self.keys * self.kv_heads * self.dim


class Tile(NamedTuple):
    m: int  # queries
    n: int  # keys
    warps: int
    stages: int
    stream_q: bool = False  # fetch the queries beside the keys, and not ahead of them


class Merge(NamedTuple):
    results: int
    spans: int
    channels: int
    warps: int


class Plan(NamedTuple):
    pack: int  # query heads that share a tile's keys
    tile: Tile
    block_d: int
    lanes: int  # tiles that cover a row's queries and heads
    workers: int  # for each row; or for all rows together, if balanced
    balanced: bool
    merge: Merge
    woven: bool = False
    per_sm: int = 0


def slot_count(batch: int, workers: int, balanced: bool) -> int:
    """How many sets of partial results the workspace holds."""
    return workers + batch - 1 if balanced else workers * batch


@functools.lru_cache(4096)
def plan_for(shape: Shape, machine: Machine, splits: int, packed: bool | None) -> Plan:
    """`splits` of 0 and `packed` of None choose."""
    pack = 1 if packed is False else shape.heads // shape.kv_heads
    priced = shape._replace(keys=_NOMINAL_KEYS) if splits == 1 else shape

    def price(plan: Plan) -> float:
        premium = _RAGGED_PREMIUM if shape.ragged and not plan.balanced else 1
        return premium * estimate_us(priced, machine, plan)

    best = min(_candidates(priced, machine, splits, pack), key=price)
    return _plan(shape, machine, pack, best.tile.m, best.workers, best.balanced)


def estimate_us(shape: Shape, machine: Machine, plan: Plan) -> float:
    """The time for full rows: the busiest SM's or DRAM's, whichever is longer, then the merge."""
    tile, block_d = plan.tile, shape.block_d
    blocks, rows, spans = ceil_div(shape.keys, tile.n), 1, plan.workers * shape.batch
    if plan.balanced:
        straddling = plan.workers % shape.batch != 0
        blocks, rows = blocks * shape.batch, ceil_div(shape.batch, plan.workers) + straddling
        spans = plan.workers + straddling * min(plan.workers, shape.batch)
    crowd = ceil_div(_programs(shape, plan.pack, tile.m, plan.workers, plan.balanced), machine.sms)

    block_us = 0.29 + tile.n * (0.39 * block_d + 0.33 * tile.m) / _BLOCK_ELEMENTS  # loads, softmax
    block_us *= 1.15 if shape.paged else 1
    row_us = 1.45 + 0.007 * tile.m
    program_us = rows * row_us + ceil_div(blocks, plan.workers) * block_us
    overlap = _two_fit(shape, tile) * (0.6 if tile.m == 64 else 0.32)
    sm_us = program_us * (crowd - overlap * (crowd - 1))
    dram_us = row_us + shape.cache_bytes / (24_200 * machine.sms) * (1.06 if crowd > 1 else 1)
    partial_bytes = 4 * block_d * shape.queries * shape.heads * spans * (spans > shape.batch)
    merge_us = 0.8 * (plan.workers > 1) + 1.06e-6 * partial_bytes
    schedule_us = plan.balanced * (1.1 + 0.4 * rows + 0.025 * tile.m)
    return 1 + (sm_us**4 + dram_us**4) ** 0.25 + merge_us + schedule_us


def _candidates(shape: Shape, machine: Machine, splits: int, pack: int) -> Iterator[Plan]:
    tallest = 128 if machine.hopper else 64 if shape.dim <= 128 else 32
    for m in (16, 32, 64, 128):
        if m > min(tallest, power_of_two(pack * shape.queries, 16)):
            return
        lanes, tile = _programs(shape, pack, m, 1, True), _tile(shape, machine, pack, m)
        blocks = max(1, ceil_div(shape.keys, tile.n))
        crowds = (1, 2) if _two_fit(shape, tile) else (1,)
        filling = [crowd * machine.sms // (lanes * shape.batch) for crowd in crowds]
        counts = sorted({max(1, min(count, blocks, 128)) for count in (1, 2, 3, *filling)})
        for count in [splits] if splits else counts:
            yield _plan(shape, machine, pack, m, count, False)
        workers = max(2, machine.sms // lanes)
        in_32_bits = (workers + 1) * shape.batch * (blocks + ROW_BLOCKS) < 2**31
        floats = slot_count(shape.batch, workers, True) * shape.queries * shape.heads * shape.dim
        fits = shape.batch <= _BALANCED_ROWS and in_32_bits and floats <= _BALANCED_FLOATS
        if not splits and shape.batch > 1 and fits:
            yield _plan(shape, machine, pack, m, workers, True)


def _plan(shape: Shape, machine: Machine, pack: int, m: int, workers: int, balanced: bool) -> Plan:
    spans = max(4, ceil_div(workers, shape.batch)) if balanced else workers
    merge = _merge(shape, spans)
    woven = shape.cache_bytes <= _SHORT_BYTES and workers > 1 and not (balanced or shape.paged)
    # Launched early, programs would crowd onto whichever SMs the kernel ahead leaves first.
    crowd = ceil_div(_programs(shape, pack, m, workers, balanced), machine.sms)
    per_sm = crowd if machine.hopper and crowd <= 2 else 0
    tile = _tile(shape, machine, pack, m)._replace(
        stream_q=machine.hopper and m < 64 and not balanced
    )
    lanes = _programs(shape, pack, m, 1, True)
    return Plan(pack, tile, shape.block_d, lanes, workers, balanced, merge, woven, per_sm)


def _programs(shape: Shape, pack: int, m: int, workers: int, balanced: bool) -> int:
    lanes = shape.heads // pack * ceil_div(pack * shape.queries, m)
    return lanes * workers * (1 if balanced else shape.batch)


def _two_fit(shape: Shape, tile: Tile) -> bool:
    """Whether two programs can share an SM, where each hides some of the other's waiting."""
    return tile.m * tile.n * shape.block_d < 128 * _BLOCK_ELEMENTS


def _tile(shape: Shape, machine: Machine, pack: int, m: int) -> Tile:
    block_d = shape.block_d
    wide = machine.hopper and m == 64 < pack * shape.queries and block_d <= 128
    n = min(128, _BLOCK_ELEMENTS * (1 + wide) // block_d)
    # Blocks in flight: one more where they are small, or where lookups delay a loop that is busy.
    ahead = 3 if block_d < 64 or (shape.paged and m == block_d == 128) else 2
    ahead *= 1 + shape.paged  # the page lookups take half of the stages
    return Tile(m, n, 8 if m == 128 else 4, 1 + ahead)


def _merge(shape: Shape, spans: int) -> Merge:
    """About 256 programs, of as few warps as will do: a sum across warps costs barriers."""
    block_s, block_d = min(power_of_two(spans, 2), 128), shape.block_d
    results = shape.batch * shape.queries * shape.heads
    elements = min(power_of_two(results * block_s * block_d // 256, 512), 4096)
    channels = min(block_d, max(16, elements // block_s))
    block_r = max(1, elements // (block_s * channels))
    warps = min(4, max(1, block_r * block_s * channels // 1024, block_s // 32))
    return Merge(block_r, block_s, channels, warps)
