"""Load latency and read bandwidth of a working set. A CPU's are one core's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..hardware.device import l2_bytes, last_cache_bytes, runs_triton
from ..kernels.sizes import ceil_div
from ..results import Row
from .outcomes import Unsupported, WrongResult
from .samplers import Work, cache_flusher
from .timing import Timing, time_variants

_LINE_WORDS = 16  # int64 words in a 128-byte line
_HOPS = 4096
_L1_BYTES = 2**19  # no GPU's is larger
_WARMED_CACHES = 3  # a set up to this many times the last cache is walked once before the timing


def working_set_bytes(tier: str, device: torch.device) -> int:
    """Inside: a share of L2 that is larger than L1. Outside: many times the last cache."""
    if tier not in ("sram", "dram"):
        raise ValueError(f"tier must be sram or dram, not {tier!r}")
    inner, outer = l2_bytes(device), last_cache_bytes(device)
    if inner is None or outer is None:
        raise Unsupported(f"the {device.type} device does not report its cache sizes")
    return inner // 4 if tier == "sram" else outer * (16 if device.type == "cuda" else 6)


def memory_probe(tier: str, device: torch.device, *, seed: int = 0, **timing: Any) -> list[Row]:
    """`load_latency`, `bandwidth` and `working_set` of "sram" or "dram". A CPU's are one core's."""
    if device.type != "cpu" and not runs_triton(device):
        raise Unsupported("the probes need a CPU, or Triton on an NVIDIA GPU from Ampere on")
    size, cache = working_set_bytes(tier, device), "warm" if tier == "sram" else "cold"
    probed = load_latency(size, device, seed=seed, **timing), read_bandwidth(size, device, **timing)
    return [
        *(replace(row, variant=tier, cache=cache) for row in probed),
        Row(tier, "working_set", size, "B"),
        Row(tier, "cache_size", (l2_bytes if tier == "sram" else last_cache_bytes)(device), "B"),
    ]


def load_latency(size: int, device: torch.device, *, seed: int = 0, **timing: Any) -> Row:
    """On a GPU, a long chain's time less a short one's: the launch and its empty L1 drop out."""
    if device.type != "cpu" and not runs_triton(device):
        raise Unsupported("a chain of loads needs a CPU, or Triton on an NVIDIA GPU from Ampere on")
    hops = _HOPS * (8 if device.type == "cpu" or size <= _L1_BYTES else 1)
    once, twice = _time_doubled(_chaser(random_cycle(size, seed, device)), hops, device, timing)
    start, loads = (once.median_us, hops) if device.type == "cuda" else (0, 2 * hops)
    each = tuple(1e3 * (time - start) / loads for time in twice.samples_us)
    return replace(replace(twice, samples_us=each).row("chase", "load_latency"), unit="ns")


def read_bandwidth(size: int, device: torch.device, **timing: Any) -> Row:
    """Of reading the set again and again. The note gives the bytes that it really had."""
    stream, streamed, note = _streamer(size, device)
    passes = max(1, (2**25 if device.type == "cpu" else 2**31) // streamed)
    twice = _time_doubled(stream, passes, device, timing)[1]
    row = twice.rate_row("read", "bandwidth", 2 * passes * streamed / 1e9, "GB/s")
    return replace(row, note=f"{note}, {2 * passes} passes")


def random_cycle(size_bytes: int, seed: int, device: torch.device | None = None) -> Tensor:
    """A table in which each 128-byte line names the next, in one random cycle through them all."""
    lines = size_bytes // (8 * _LINE_WORDS)
    order = torch.randperm(lines, generator=torch.Generator().manual_seed(seed)) * _LINE_WORDS
    order = order.to(device)
    table = order.new_zeros(lines * _LINE_WORDS)
    table[order] = order.roll(-1)
    return table


def _time_doubled(
    make: Callable[[int], Work], count: int, device: torch.device, timing: dict[str, Any]
) -> tuple[Timing, Timing]:
    """Time `count` repeats and twice as many, and refuse unless that takes about twice as long."""
    works = {"once": make(count), "twice": make(2 * count)}
    for _ in range(3):  # at a cache's edge, a neighbour can move the time by more than that
        once, twice = time_variants(works, device, **timing).values()
        # The fastest samples, since a busy neighbour says nothing about whether loads were dropped.
        if 1.4 < (growth := min(twice.samples_us) / min(once.samples_us)) < 2.8:
            return once, twice
    raise WrongResult(f"twice the loads took {growth:.2f} times as long")


def _chaser(table: Tensor) -> Callable[[int], Work]:
    """Each call goes on from where the last stopped, so a large table is never re-read soon."""
    cursor = table.new_zeros(1)
    if table.is_cuda:
        from ..kernels.probes import chase
    else:
        chase = _chase_on_cpu
    expected = 0
    for _ in range(64):
        expected = int(table[expected])
    chase(table, cursor, 64)
    if int(cursor) != expected:
        raise WrongResult("the chain of loads ended in the wrong place")
    if table.is_cuda:  # writing the table left some of it in L2
        cache_flusher(table.device)()
    if table.nbytes <= _WARMED_CACHES * (last_cache_bytes(table.device) or 2**25):
        chase(table, cursor, len(table) // _LINE_WORDS)
    return lambda hops: lambda: chase(table, cursor, hops)


def _chase_on_cpu(table: Tensor, cursor: Tensor, hops: int) -> None:
    """A gather whose output is its own index list, one place on, is a chain of dependent loads.

    That gives a native loop without a compiler. The caller checks where the chain ends.
    """
    path = np.zeros(hops + 1, dtype=np.int64)
    path[0] = int(cursor)
    torch.index_select(table, 0, torch.from_numpy(path[:-1]), out=torch.from_numpy(path[1:]))
    cursor[0] = int(path[-1])


def _streamer(size: int, device: torch.device) -> tuple[Callable[[int], Work], int, str]:
    """A maker of work for some passes, the bytes that a pass reads, and what the set is."""
    if device.type == "cpu":
        words = np.arange(size // 4, dtype=np.int32)
        shape, note = words.shape, f"{words.nbytes} bytes"
        return lambda n: lambda: np.broadcast_to(words, (n, *shape)).max(1), words.nbytes, note
    if not runs_triton(device):
        ones = torch.ones(size // 4, device=device)
        if ones.nbytes < 2**23:
            raise Unsupported("without Triton, a set under 8 MiB would only time its launch")
        return lambda n: lambda: [ones.sum() for _ in range(n)], ones.nbytes, f"{size} bytes"
    from ..kernels.probes import STREAM_BLOCK, shared_stream, stream, stream_reference

    sms = torch.cuda.get_device_properties(device).multi_processor_count
    blocks = ceil_div(size, 4 * STREAM_BLOCK)
    shared = blocks < 2 * sms
    programs, kernel = (sms, shared_stream) if shared else (2 * sms, stream)
    length = (blocks if shared else round(blocks / programs) * programs) * STREAM_BLOCK
    data = torch.randint(-(2**15), 2**15, (length,), dtype=torch.int32, device=device)
    sums, readers = torch.zeros(programs, dtype=torch.int64, device=device), sms if shared else 1
    kernel(data, sums, 2)
    if int(sums.sum()) != readers * stream_reference(data, 2):
        raise WrongResult("the streaming sum is wrong")
    note = f"{data.nbytes} bytes" + ", all read by every SM" * shared
    return lambda passes: lambda: kernel(data, sums, passes), readers * data.nbytes, note
