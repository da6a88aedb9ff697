"""The sizes of a call, and the tile that a program works on. The rules were chosen on an H100."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..sizes import power_of_two

# Of keys and values. Two such blocks in flight on each SM fill DRAM, and more slow it.
_BLOCK_BYTES = 2**15


def block_width(channels: int, itemsize: int) -> int:
    """The channels of a tile. Tensor cores take at least 16 words of 16 bits."""
    return power_of_two(channels, 32 // itemsize)


class Machine(NamedTuple):
    sms: int
    hopper: bool


class Shape(NamedTuple):
    """The sizes of one decode attention call, which are all that its plan depends on."""

    batch: int
    queries: int
    heads: int
    kv_heads: int
    dim: int
    keys: int  # the most that a row can see
    ragged: bool  # rows can differ in length, and only the device knows how
    paged: bool
    itemsize: int = 2  # of the cache
    latent: int = 0  # the channels of latent values, or 0 if the values are like the keys

    @property
    def v_dim(self) -> int:
        """The channels of a value, and so of the result."""
        return self.latent or self.dim

    @property
    def block_v(self) -> int:
        """A tile's width for the values."""
        return block_width(self.v_dim, self.itemsize)

    @property
    def slot_channels(self) -> int:
        """Those of a key and its value together, as wide as their tiles are."""
        return block_width(self.dim, self.itemsize) + self.block_v

    @property
    def cache_bytes(self) -> int:
        """The size of the keys and the values of full rows."""
        return self.batch * self.keys * self.kv_heads * (self.dim + self.v_dim) * self.itemsize


class Tile(NamedTuple):
    m: int  # queries
    n: int  # keys
    warps: int
    stages: int
    stream_q: bool = False  # fetch the queries beside the keys, and not ahead of them
    tma: bool = False  # load the blocks by TMA, if the cache's layout allows it
    wide: bool = False  # 64 queries by 512 channels on 8 warps, which has a loop of its own order


def tallest(shape: Shape, machine: Machine) -> int:
    """The most queries whose `acc` fits the registers, and whose tiles fit shared memory."""
    if machine.hopper:
        return 128 if shape.block_v <= 256 else 64
    if shape.latent:
        return 16
    return 64 if shape.block_v <= 128 else 32


def has_full_latent(shape: Shape, machine: Machine) -> bool:
    """Whether the call has the tiles of a full latent cache, which nearly fill shared memory."""
    return machine.hopper and shape.block_v > 256


def two_fit(shape: Shape, tile: Tile) -> bool:
    """Whether two programs can share an SM, where each hides some of the other's waiting."""
    return tile.m * tile.n * shape.block_v < 2**20 and not shape.latent


def tile_for(shape: Shape, machine: Machine, pack: int, m: int) -> Tile:
    """The tile of `m` queries, for a program that has an SM to itself."""
    stages_per_block = 2 if shape.paged else 1  # a page lookup takes a stage of its own
    if has_full_latent(shape, machine):
        if m == 64:  # the queries leave room for two blocks, of which one is in use
            return Tile(m, 64, 8, 1 + stages_per_block, tma=not shape.paged, wide=True)
        return Tile(m, 64, warps=m // 4, stages=1 + 2 * stages_per_block)

    width = shape.block_v
    block_bytes = _BLOCK_BYTES
    if machine.hopper and m == 64 and pack * shape.queries > m and width <= 128:
        block_bytes *= 2
    slot_bytes = shape.slot_channels * shape.itemsize
    if m > 16:  # the registers of a taller tile hold no more keys of fp8 than of 16 bits
        block_bytes = block_bytes * shape.itemsize // 2
    n = min(128, 2 ** round(math.log2(block_bytes / slot_bytes)))
    in_flight = 2
    if n * slot_bytes <= _BLOCK_BYTES // 2:  # the blocks are small
        in_flight = 3
    if shape.paged and m == 128 and width == 128:  # lookups delay a loop that is busy
        in_flight = 3
    return Tile(
        m=m,
        n=n,
        warps=8 if m == 128 or m * width > 2**14 else 4,
        stages=1 + in_flight * stages_per_block,
    )


def halved(tile: Tile) -> Tile:
    """A tile for two programs an SM, which together have as much in flight as one of `tile`."""
    return tile._replace(n=tile.n // 2, warps=2)


def quartered(tile: Tile) -> Tile:
    """A tile for more programs an SM. Its single warp needs no barriers."""
    return tile._replace(n=tile.n // 4, warps=1, stages=4)
