"""Choose how a call is shared out over the GPU, from what the host knows without synchronising.

The heuristic prices a few candidate plans with `estimate_us`, and takes the cheapest. Its constants
were fitted to sweeps on an H100. Other GPUs use them with their own SM count.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

from ..sizes import ceil_div, power_of_two
from . import tiles
from .tiles import Machine, Shape, Tile, tile_for, two_fit

ENTRY_TAIL = 8  # floats after a span's `acc`: its `row_max`, its `row_sum`, and alignment
ROW_BLOCKS = 2  # what the balanced schedule charges for starting on a row

_BYTES_PER_US_PER_SM = 24_200  # 3.19 TB/s over 132 SMs
_SHARED_SM_SLOWDOWN = 1.06  # of DRAM's time, when programs share an SM
_PAGED_SLOWDOWN = 1.15  # of a block's time, for its page lookups
_RAGGED_PREMIUM = 1.05  # what even rows may pay, so that uneven ones are shared out too
_MOST_INTERLEAVED_BYTES = 2**28  # on a larger cache, a contiguous span for each worker is faster
_MOST_INTERLEAVED_CHANNELS = 128  # of all KV heads; so narrow a cache is interleaved at any size
_LONG_SPAN_BYTES = 10**6  # beside reading these, starting a program costs little
_LEAST_BUSY_SHARE = 0.6  # of the SMs, to fill DRAM
_MOST_SMALL_PROGRAMS = 8  # of the smallest tile, that fit on an SM
_LEAST_TMA_BLOCKS = 48  # of a span, to repay the making of the descriptors
_MOST_BALANCED_ROWS = 1024  # each program reads every row's length
_MOST_BALANCED_FLOATS = 2**24  # of workspace, where each row has a slot even if it is not split
_MOST_SPLITS = 128
_NOMINAL_KEYS = 16384  # one split is planned for this, so that its bits ignore the capacity


class Merge(NamedTuple):
    """The tile of `combine_kernel`."""

    outputs: int
    spans: int
    channels: int
    warps: int


class Plan(NamedTuple):
    pack: int  # query heads that share a tile's keys
    tile: Tile
    block_v: int
    tiles_per_row: int  # that cover a row's queries and heads
    workers: int  # for each row; or for all rows together, if balanced
    balanced: bool
    merge: Merge
    interleaved: bool = False  # the workers of a row take its blocks in turn
    per_sm: int = 0  # the most programs to let onto one SM, or 0 for no limit


def slot_count(batch: int, workers: int, balanced: bool) -> int:
    """How many sets of partial results the workspace holds."""
    return workers + batch - 1 if balanced else workers * batch


@functools.lru_cache(4096)
def plan_for(shape: Shape, machine: Machine, splits: int, packed: bool | None) -> Plan:
    """Return the cheapest plan. `splits` of 0 and `packed` of None leave those choices to it."""
    pack = 1 if packed is False else shape.heads // shape.kv_heads
    priced = shape._replace(keys=_NOMINAL_KEYS) if splits == 1 else shape

    def price(plan: Plan) -> float:
        premium = _RAGGED_PREMIUM if shape.ragged and not plan.balanced else 1
        return premium * estimate_us(priced, machine, plan)

    best = min(_candidates(priced, machine, splits, pack), key=price)
    plan = _plan(shape, machine, pack, best.tile.m, best.workers, best.balanced)
    if splits or not _has_even_spans(shape, machine):
        return plan
    programs = _programs(shape, plan.tiles_per_row, plan.workers, plan.balanced)
    span_keys = shape.keys * shape.batch * plan.tiles_per_row / programs
    plan = _with_tma(shape, plan, span_keys)
    return _uncrowded(shape, plan, span_keys, programs / machine.sms)


def estimate_us(shape: Shape, machine: Machine, plan: Plan) -> float:
    """Estimate the time for full rows: the slower of the busiest SM and DRAM, then the merge."""
    tile = plan.tile
    blocks = ceil_div(shape.keys, tile.n)
    rows_per_program = 1
    spans = plan.workers * shape.batch
    if plan.balanced:
        blocks *= shape.batch
        rows_per_program = ceil_div(shape.batch, plan.workers)
        spans = plan.workers
        if plan.workers % shape.batch:  # some workers straddle the end of a row
            rows_per_program += 1
            spans += min(plan.workers, shape.batch)
    programs = _programs(shape, plan.tiles_per_row, plan.workers, plan.balanced)
    sharing = ceil_div(programs, machine.sms)

    block_us = _block_us(shape, machine, tile) * (_PAGED_SLOWDOWN if shape.paged else 1)
    row_us = 1.45 + 0.007 * tile.m  # to load a row's length and queries, and store its result
    program_us = rows_per_program * row_us + ceil_div(blocks, plan.workers) * block_us
    overlap = 0.0  # the share of a second program that hides behind the first one's waiting
    if two_fit(shape, tile):
        overlap = 0.6 if tile.m == 64 else 0.32
    sm_us = program_us * (sharing - overlap * (sharing - 1))

    reading_us = shape.cache_bytes / (_BYTES_PER_US_PER_SM * machine.sms)
    if sharing > 1:
        reading_us *= _SHARED_SM_SLOWDOWN
    dram_us = row_us + reading_us
    attend_us = (sm_us**4 + dram_us**4) ** 0.25  # a maximum, with its corner rounded

    merge_us = 0.8 if plan.workers > 1 else 0.0  # the second launch
    if spans > shape.batch:
        partial_bytes = 4 * shape.block_v * shape.queries * shape.heads * spans
        merge_us += 1.06e-6 * partial_bytes
    schedule_us = 1.1 + 0.4 * rows_per_program + 0.025 * tile.m if plan.balanced else 0.0
    launch_us = 1
    return launch_us + attend_us + merge_us + schedule_us


def _block_us(shape: Shape, machine: Machine, tile: Tile) -> float:
    """A block has a fixed cost, then its loads, then its softmax."""
    if tiles.has_full_latent(shape, machine):
        return 1.9 if tile.m == 16 else 2.5
    block_us = 0.29 + tile.n * (0.195 * shape.slot_channels + 0.33 * tile.m) / 8192
    return 1.1 * block_us if tile.m == 128 and shape.block_v <= 64 else block_us


def _candidates(shape: Shape, machine: Machine, splits: int, pack: int) -> Iterator[Plan]:
    """For each tile height: a few split counts, among them those that just fill the SMs."""
    tallest = min(tiles.tallest(shape, machine), power_of_two(pack * shape.queries, 16))
    for m in (16, 32, 64, 128):
        if m > tallest:
            return
        tiles_per_row = _tiles_per_row(shape, pack, m)
        tile = tile_for(shape, machine, pack, m)
        blocks = max(1, ceil_div(shape.keys, tile.n))
        counts = [1, 2, 3, machine.sms // (tiles_per_row * shape.batch)]
        if two_fit(shape, tile):
            counts.append(2 * machine.sms // (tiles_per_row * shape.batch))
        is_crowded = m == 16 and tiles_per_row * shape.batch > machine.sms
        if is_crowded and _has_even_spans(shape, machine):
            counts = [1]  # every SM has work already
        usable = sorted({_fewest_splits(count, blocks) for count in counts})
        for count in [splits] if splits else usable:
            yield _plan(shape, machine, pack, m, count, balanced=False)
        is_bound_by_softmax = machine.hopper and m == 64 and shape.block_v <= 64
        for per_sm in (1, 2) if is_bound_by_softmax and not shape.latent else (1,):
            workers = max(2, per_sm * machine.sms // tiles_per_row)
            if not splits and _can_balance(shape, workers, blocks):
                yield _plan(shape, machine, pack, m, workers, balanced=True)


def _fewest_splits(most: int, blocks: int) -> int:
    """The fewest splits whose longest span is as short as with `most`. Fewer merge faster."""
    longest_span = ceil_div(blocks, max(1, min(most, _MOST_SPLITS)))
    return ceil_div(blocks, longest_span)


def _has_even_spans(shape: Shape, machine: Machine) -> bool:
    """Whether `_with_tma` and `_uncrowded` apply. One long row would pay for them."""
    return machine.hopper and not (shape.ragged or shape.paged or shape.latent)


def _with_tma(shape: Shape, plan: Plan, span_keys: float) -> Plan:
    """A tile of 64 by 64 is bound by its instructions, of which TMA saves the loads'."""
    tile = plan.tile
    is_bound = tile.m == 64 and shape.block_v == 64 and shape.itemsize == 2
    is_long = span_keys >= _LEAST_TMA_BLOCKS * tile.n
    return plan._replace(tile=tile._replace(tma=is_bound and is_long))


def _uncrowded(shape: Shape, plan: Plan, span_keys: float, waves: float) -> Plan:
    """Where programs outnumber the SMs, have them take turns or give them smaller tiles.

    DRAM slows down if all of them keep whole blocks in flight. `waves` is the programs for each SM.
    """
    tile = plan.tile
    if waves <= 1 or plan.balanced or tile.m > 16 or shape.block_v < 64:  # the rest were not swept
        return plan
    if plan.workers > 1:
        return plan._replace(tile=tiles.halved(tile), per_sm=0)
    is_long = span_keys * shape.slot_channels * shape.itemsize >= _LONG_SPAN_BYTES
    if is_long and not 0 < waves % 1 < _LEAST_BUSY_SHARE:
        return plan._replace(per_sm=1)
    if waves > _MOST_SMALL_PROGRAMS or shape.itemsize == 1:  # fp8 needs its warps for widening
        return plan._replace(per_sm=2)
    if waves > 2:  # a quarter of the widest heads' block would be too small for tensor cores
        smaller = tiles.halved if shape.block_v > 128 else tiles.quartered
        return plan._replace(tile=smaller(tile))
    # Some programs have an SM to themselves. Only narrow heads are fast enough there when halved.
    return plan._replace(tile=tiles.halved(tile)) if shape.block_v == 64 else plan


def _can_balance(shape: Shape, workers: int, blocks: int) -> bool:
    largest_product = (workers + 1) * shape.batch * (blocks + ROW_BLOCKS)  # the kernel has 32 bits
    floats = slot_count(shape.batch, workers, True) * shape.queries * shape.heads * shape.v_dim
    return (
        1 < shape.batch <= _MOST_BALANCED_ROWS
        and largest_product < 2**31
        and floats <= _MOST_BALANCED_FLOATS
    )


def _plan(shape: Shape, machine: Machine, pack: int, m: int, workers: int, balanced: bool) -> Plan:
    tiles_per_row = _tiles_per_row(shape, pack, m)
    spans = max(4, ceil_div(workers, shape.batch)) if balanced else workers
    is_short = shape.cache_bytes <= _MOST_INTERLEAVED_BYTES
    is_narrow = shape.kv_heads * shape.v_dim <= _MOST_INTERLEAVED_CHANNELS
    is_plain = shape.itemsize == 2 and not shape.latent  # the others prepare their queries once
    stream_q = machine.hopper and m < 64 and not balanced and is_plain
    # Launched early, programs would pile onto whichever SMs the kernel ahead leaves first.
    programs_per_sm = ceil_div(_programs(shape, tiles_per_row, workers, balanced), machine.sms)
    return Plan(
        pack=pack,
        tile=tile_for(shape, machine, pack, m)._replace(stream_q=stream_q),
        block_v=shape.block_v,
        tiles_per_row=tiles_per_row,
        workers=workers,
        balanced=balanced,
        merge=_merge(shape, spans),
        interleaved=(is_short or is_narrow) and workers > 1 and not balanced and not shape.paged,
        per_sm=programs_per_sm if machine.hopper and programs_per_sm <= 2 else 0,
    )


def _tiles_per_row(shape: Shape, pack: int, m: int) -> int:
    return shape.heads // pack * ceil_div(pack * shape.queries, m)


def _programs(shape: Shape, tiles_per_row: int, workers: int, balanced: bool) -> int:
    return tiles_per_row * workers * (1 if balanced else shape.batch)


def _merge(shape: Shape, spans: int) -> Merge:
    """Aim at 256 programs, of as few warps as will do, since a sum across warps costs barriers."""
    block_s = min(power_of_two(spans, 2), 128)
    outputs = shape.batch * shape.queries * shape.heads
    elements = min(power_of_two(outputs * block_s * shape.block_v // 256, 512), 4096)
    channels = min(shape.block_v, max(16, elements // block_s))
    block_r = max(1, elements // (block_s * channels))
    warps = min(4, max(1, block_r * block_s * channels // 1024, block_s // 32))
    return Merge(outputs=block_r, spans=block_s, channels=channels, warps=warps)
