"""Memory probes: a chain of dependent loads for latency, a streaming sum for bandwidth.

Each stores a result that depends on every load, so that no load can be dropped.
`chase_reference` and `stream_reference` give those results in torch.
"""

import torch
import triton
import triton.language as tl

STREAM_BLOCK = 4096  # int32 words that one program reads at a time


def chase_reference(table: torch.Tensor, start: int, hops: int) -> int:
    for _ in range(hops):
        start = int(table[start])
    return start


def stream_reference(data: torch.Tensor, passes: int) -> int:
    return int(data.sum(dtype=torch.int64)) * passes


@triton.jit(do_not_specialize=["hops"])
def chase_kernel(table, cursor, hops):
    """Follow `table` from `cursor` and leave it there, so the next launch visits new lines."""
    at = tl.load(cursor)
    for _ in range(hops):
        at = tl.load(table + at, cache_modifier=".ca")
    tl.store(cursor, at)


@triton.jit(do_not_specialize=["blocks", "passes"])
def stream_kernel(data, sums, blocks, passes, BLOCK: tl.constexpr):
    """Each program re-reads its own blocks past L1, so no read is served by another program's."""
    program, programs = tl.program_id(0), tl.num_programs(0)
    own = blocks // programs
    total = tl.zeros((BLOCK,), tl.int32)
    for i in tl.range(0, own * passes, loop_unroll_factor=4):
        block = (i % own * programs + program).to(tl.int64)
        total += tl.load(data + block * BLOCK + tl.arange(0, BLOCK), cache_modifier=".cg")
    tl.store(sums + program, tl.sum(total.to(tl.int64)))


@triton.jit(do_not_specialize=["blocks", "passes"])
def shared_stream_kernel(data, sums, blocks, passes, BLOCK: tl.constexpr):
    """Every program reads all blocks, through L1: for sets too small to give each SM its own."""
    total = tl.zeros((BLOCK,), tl.int32)
    for i in tl.range(0, blocks * passes, loop_unroll_factor=4):
        block = (i + tl.program_id(0)) % blocks
        total += tl.load(data + block * BLOCK + tl.arange(0, BLOCK), cache_modifier=".ca")
    tl.store(sums + tl.program_id(0), tl.sum(total.to(tl.int64)))


@triton.jit
def smallest_kernel(word):
    tl.store(word, 1)


def smallest(word: torch.Tensor) -> None:
    """Store a 1, with one warp: as little as a launch can do."""
    smallest_kernel[(1,)](word, num_warps=1)


def chase(table: torch.Tensor, cursor: torch.Tensor, hops: int) -> None:
    chase_kernel[(1,)](table, cursor, hops, num_warps=1)


def shared_stream(data: torch.Tensor, sums: torch.Tensor, passes: int) -> None:
    """Add up all of int32 `data`, `passes` times, into every entry of `sums`."""
    if data.numel() % STREAM_BLOCK:
        raise ValueError(f"data must hold a multiple of {STREAM_BLOCK} words")
    blocks = data.numel() // STREAM_BLOCK
    shared_stream_kernel[(len(sums),)](data, sums, blocks, passes, BLOCK=STREAM_BLOCK, num_warps=8)


def stream(data: torch.Tensor, sums: torch.Tensor, passes: int) -> None:
    """Add up int32 `data`, `passes` times, into one entry of `sums` per program."""
    if data.numel() % (STREAM_BLOCK * len(sums)):
        raise ValueError(f"data must hold a multiple of {STREAM_BLOCK} words for each program")
    blocks = data.numel() // STREAM_BLOCK
    stream_kernel[(len(sums),)](data, sums, blocks, passes, BLOCK=STREAM_BLOCK, num_warps=8)
