"""Search the tile plans of `labkit/kernels/hrm/plans.py`, on a Hopper GPU.

    python tools/tune_hrm.py 1x64 8x64 32x128 --log trials.jsonl     # the paper's model
    python tools/tune_hrm.py 512x82 --sudoku                         # the shipped Sudoku model

Under dependent launch a kernel's best tile depends on its neighbours, so each trial times a chain
of three levels (L, L, H) in a CUDA graph. The search starts from the present plan. Every trial is
checked against the torch reference. `--compile-only` needs no GPU.
"""

import argparse
import functools
import json
import multiprocessing
import random
import statistics
import sys
import time
from dataclasses import asdict, replace
from itertools import pairwise, product

import torch

from labkit.hrm import HRM, HRMConfig, MemoryTierManager
from labkit.hrm.packing import geometry_of
from labkit.hrm.training.recipe import sudoku_config
from labkit.kernels.hrm.fused import FusedOps
from labkit.kernels.hrm.layout import Stream
from labkit.kernels.hrm.plans import choose_plan, default_plan
from labkit.kernels.hrm.reference import TorchOps
from labkit.kernels.hrm.tiles import Tile
from labkit.kernels.offline import compiling_for

CONFIG = sudoku_config({}) if "--sudoku" in sys.argv else HRMConfig(seq_len=64, vocab_size=32)
G = geometry_of(CONFIG)
MATRICES = {"qkv": (3 * G.width, G.width), "out": (G.width, G.width)}
MATRICES |= {"gate_up": (2 * G.mlp, G.width), "down": (G.width, G.mlp)}
ROLES = ("down", "gate_up", "out", "qkv", "attention", "head")
SHARED_LIMIT = 227 * 1024
MANY_ROWS = 8192  # from here on, any tile gives each SM many programs


def slots_for(rows):
    return 32 if rows <= 256 else 16 if rows <= 1024 else G.width // 64


def linear_tiles(rows, k):
    if rows <= 512:
        for m, n, w in product((16, 32), (16, 32, 64), (4, 8, 16)):
            if 16 <= (m + n) * k // (64 * w) <= 200 and m * n <= 1024:
                yield Tile(m, n, 512, w, preload=True, split=w)
        for m, n in product((16, 32), (32, 64)):
            yield Tile(m, n, 512, preload=True)
            yield Tile(m, n, 256, stages=4)
        for m, n, tma in product((16, 32, 64), (64, 128), (False, True)):
            yield Tile(m, n, 512, n // 16, preload=True, swap=True, tma=tma)
        for m, tma in product((16, 32), (False, True)):
            yield Tile(m, 64, 128, stages=6, swap=True, tma=tma)
    if rows <= 1024:
        for n, tma in product((16, 32, 64, 128), (False, True)):
            yield Tile(64, n, 512, preload=True, tma=tma)
            yield Tile(64, n, 128, stages=4, tma=tma)
        yield from (Tile(64, n, 128, stages=6, tma=True) for n in (16, 32, 64))
        yield from (Tile(128, n, 512, 8, preload=True, tma=True) for n in (32, 64))
    if rows >= 256:
        shapes = ((64, 64, 4), (64, 128, 4), (128, 64, 4), (128, 64, 8), (128, 128, 4))
        shapes += ((128, 128, 8), (64, 256, 4), (128, 256, 8), (256, 128, 8))
        for (m, n, w), stages in product(shapes, (3, 4, 6) if rows < MANY_ROWS else (2, 3, 4)):
            yield Tile(m, n, 64, w, stages, tma=True)
            if stages == 4 and rows < MANY_ROWS:
                yield Tile(m, n, 64, w, stages)
            if rows >= 1024 and (w == 8 or rows >= MANY_ROWS) and 2 < stages < 6:
                per_sm = 2 if (m + n) * stages <= 768 else 1
                yield Tile(m, n, 64, w, stages, tma=True, persistent=per_sm)


def candidates(role, batch, length):
    rows = batch * length
    if role == "attention":
        keys = 1 << (length - 1).bit_length()
        sizes = ((16, 1), (16, 2), (16, 4), (32, 2), (32, 4), (64, 4), (128, 8))
        return [Tile(m, keys, warps=w) for m, w in sizes if m <= keys]
    if role == "head":
        warps = (4,) if length <= 64 else (4, 8)
        pipelines = ((32, 3), (32, 5), (64, 2), (64, 3), (64, 4), (64, 5), (128, 3))
        options = product(warps, pipelines, (False, True))
        return [Tile(0, 0, k, w, stages, tma=tma) for w, (k, stages), tma in options]
    n, k = MATRICES[role]

    def sensible(tile):
        programs = -(-rows // tile.m) * (n // tile.n)
        shared = (tile.m + tile.n) * 2 * (tile.k * tile.stages if not tile.preload else 0)
        held = tile.n * k * 2 * tile.preload
        owned = role in ("qkv", "gate_up") or n // tile.n <= slots_for(rows)
        busy = rows >= MANY_ROWS or 24 <= programs <= 800
        return busy and tile.k <= k and shared + held <= SHARED_LIMIT and owned

    return [tile for tile in dict.fromkeys(linear_tiles(rows, k)) if sensible(tile)]


def with_tile(plan, role, tile):
    if role == "head":
        return replace(plan, qkv=tile, attention=None)
    return replace(plan, **{role: tile})


@functools.cache
def tiers():
    torch.manual_seed(0)
    return MemoryTierManager(HRM(CONFIG))


class Compiler(FusedOps):
    shared = 0

    def start(self, kernel, grid, args, options):
        with compiling_for(90):
            compiled = kernel.warmup(*args, grid=grid, **options)
        self.shared = max(self.shared, compiled.metadata.shared)


def compiles(job):
    role, tile, batch, length = job
    plan = with_tile(replace(default_plan(G, 2), slots=slots_for(batch * length)), role, tile)
    ops = Compiler(G, length, plan, hopper=True, dependent=True)
    try:
        h = Stream(torch.empty(batch * length, G.width, dtype=CONFIG.dtype))
        ops.layer(h, tiers()._layers("L")[0], "")
    except Exception as error:
        print(f"does not compile: {role} {tile}: {str(error)[-200:]}", flush=True)
        return False
    return ops.shared <= SHARED_LIMIT


class Chain:
    """Times plans for one shape, in microseconds per block."""

    def __init__(self, batch, length, log):
        self.shape, self.log = (batch, length), log
        tiers()._move(torch.device("cuda"))
        torch.cuda.set_stream(torch.cuda.Stream())
        self.layers = [weights for level in "LLH" for weights in tiers()._layers(level)]
        self.x = torch.randn(batch * length, G.width, device="cuda").to(CONFIG.dtype)
        self.expected = self.run(TorchOps(G, length), self.layers).float()

    def run(self, ops, layers):
        h = Stream(self.x)
        for weights in layers:
            h = ops.layer(h, weights, "")
        return h.values

    def time(self, plan, repeats=5):
        ops = FusedOps(G, self.shape[1], plan, hopper=True, dependent=True)
        self.run(ops, self.layers[:1])
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        result = self.run(ops, self.layers)
        graph.capture_end()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
        graph.replay()
        for event in events:
            graph.replay()
            event.record()
        error = ((result - self.expected).norm() / self.expected.norm()).item()
        spans = [a.elapsed_time(b) for a, b in pairwise(events)]
        micros = 1e3 * statistics.median(spans) / len(self.layers)
        with open(self.log, "a") as log:
            trial = {"shape": self.shape, "us": micros, "error": error, "plan": asdict(plan)}
            print(json.dumps(trial), file=log)
        return micros if error < 0.05 else float("inf")


def search(batch, length, tiles, args):
    """Rank each kernel's tiles in the present plan, then anneal over tiles and triggers."""
    chain, rng = Chain(batch, length, args.log), random.Random(0)
    start = choose_plan(G, batch, length, 2, hopper=True)
    start = replace(start, slots=max(start.slots, slots_for(batch * length)))
    roles = ROLES[:-1] if start.attention else (*ROLES[:3], "head")
    if args.unfused:
        start, roles = replace(start, qkv=start.gate_up, attention=Tile(64, 128)), ROLES[:-1]
    for role in roles:
        tiles[role].sort(key=lambda tile, role=role: chain.time(with_tile(start, role, tile)))
    plan, seen = start, {start: chain.time(start)}
    began = time.monotonic()
    while (left := 1 - (time.monotonic() - began) / args.seconds) > 0:
        trial = plan
        for role in rng.sample(roles, rng.choice((1, 1, 2, 2, 3))):
            tile = getattr(trial, "qkv" if role == "head" else role)
            if rng.random() < 0.6:
                tile = tiles[role][int(rng.expovariate(1 / 6)) % len(tiles[role])]
            trial = with_tile(trial, role, replace(tile, trigger=rng.randrange(3)))
        if trial not in seen:
            seen[trial] = chain.time(trial)
        if seen[trial] < seen[plan] * (1 + 0.015 * left * rng.expovariate(1)):
            plan = trial
    final = {plan: chain.time(plan, 31) for plan in [start, *sorted(seen, key=seen.get)[:10]]}
    best = min(final, key=final.get)
    print(f"{batch}x{length}: {final[start]:.2f} -> {final[best]:.2f} us per block", flush=True)
    for role, tile in vars(best).items():
        print(f"  {role}={tile}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="+", help="BATCHxLENGTH, with LENGTH at most 128")
    parser.add_argument("--log", default="trials.jsonl")
    parser.add_argument("--seconds", type=float, default=12, help="of random search, per shape")
    parser.add_argument("--sudoku", action="store_true", help="tune for the shipped Sudoku model")
    parser.add_argument("--unfused", action="store_true", help="keep qkv and attention apart")
    parser.add_argument("--compile-only", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    tiers()
    fork = multiprocessing.get_context("fork")  # CUDA starts in the children only
    for batch, length in (map(int, shape.split("x")) for shape in args.shapes):
        jobs = [(r, tile, batch, length) for r in ROLES for tile in candidates(r, batch, length)]
        with fork.Pool() as pool:
            usable = [job for job, ok in zip(jobs, pool.map(compiles, jobs, 1), strict=True) if ok]
        print(f"{batch}x{length}: {len(usable)} of {len(jobs)} tiles are usable", flush=True)
        if not args.compile_only:
            tiles = {role: [job[1] for job in usable if job[0] == role] for role in ROLES}
            child = fork.Process(target=search, args=(batch, length, tiles, args))
            child.start()
            child.join(args.seconds + 30)  # a tile that hangs costs only its shape
            child.kill()


if __name__ == "__main__":
    main()
