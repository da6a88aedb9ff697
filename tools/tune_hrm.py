"""Search the tile plans of `labkit/kernels/hrm/plans.py`, on a Hopper GPU.

    python tools/tune_hrm.py 1x64 8x64 32x128 --log trials.jsonl     # the paper's HRM
    python tools/tune_hrm.py 1x97 384x97 1x916 64x916 --model trm
    python tools/tune_hrm.py 1x97 384x97 --model trm_mlp --roles mlp_t
    python tools/tune_hrm.py 512x82 --sudoku                         # the shipped Sudoku model

A length includes the prefix. The papers' HRM and TRM have the same blocks, and share their plans.

Under dependent launch a kernel's best tile depends on its neighbours, so each trial times a chain
of three levels (L, L, H) in a CUDA graph, or of two blocks if there are many rows. The search
starts from the present plan. Every trial is checked against the torch reference. `--compile-only`
needs no GPU.
"""

import argparse
import functools
import json
import multiprocessing
import random
import statistics
import time
from dataclasses import asdict, replace
from itertools import pairwise, product

import torch

from labkit.hrm import HRMConfig, MemoryTierManager, TRMConfig, load_checkpoint
from labkit.hrm.model import build_model
from labkit.hrm.packing import geometry_of
from labkit.hrm.sudoku import SHIPPED
from labkit.kernels.hrm.fused import FusedOps
from labkit.kernels.hrm.layout import MLP_T_MOST_POSITIONS, Stream
from labkit.kernels.hrm.plans import MANY_ROWS, MOST_KEYS, choose_plan, default_plan
from labkit.kernels.hrm.reference import TorchOps
from labkit.kernels.hrm.tiles import Tile
from labkit.kernels.offline import compiling_for
from labkit.kernels.sizes import ceil_div, power_of_two

MODELS = {
    "hrm": HRMConfig(seq_len=1, vocab_size=32),
    "trm": TRMConfig(seq_len=1, vocab_size=32),
    "trm_mlp": TRMConfig(seq_len=1, vocab_size=32, mlp_t=True),
}
# A block mixes its positions with qkv and attention, with a kernel for a whole head, or with mlp_t.
SEPARATE_ROLES = ("down", "gate_up", "out", "qkv", "attention")
WHOLE_HEAD_ROLES = ("down", "gate_up", "out", "head")
MLP_T_ROLES = ("down", "gate_up", "mlp_t")
ROLES = (*SEPARATE_ROLES, "head", "mlp_t")
ITEMSIZE = 2
SHARED_LIMIT = 227 * 1024  # bytes of shared memory that an H100 allows a program
EITHER = (False, True)


def partials_for(g, rows):
    """Few rows need narrow tiles to fill the GPU, and so more partial sums in a row."""
    if rows <= 256:
        return 32
    return 16 if rows <= 1024 else g.width // 64


def short_tiles(inputs):
    """Tiles of at most 64 rows, for the smallest batches."""
    for m, n, warps in product((16, 32), (16, 32, 64), (4, 8, 16)):
        registers = (m + n) * inputs * ITEMSIZE // (4 * 32 * warps)  # a thread's, for both operands
        if 16 <= registers <= 200 and m * n <= 1024:
            yield Tile(m=m, n=n, k=512, warps=warps, preload=True, split=warps)
    for m, n in product((16, 32), (32, 64)):
        yield Tile(m=m, n=n, k=512, preload=True)
        yield Tile(m=m, n=n, k=256, stages=4)
    for m, n, tma in product((16, 32, 64), (64, 128), EITHER):
        yield Tile(m=m, n=n, k=512, warps=n // 16, preload=True, swap=True, tma=tma)
    for m, tma in product((16, 32), EITHER):
        yield Tile(m=m, n=64, k=128, stages=6, swap=True, tma=tma)


def deep_tiles():
    """Tiles that take much of K at once, for batches whose time is latency."""
    for n, tma in product((16, 32, 64, 128), EITHER):
        yield Tile(m=64, n=n, k=512, preload=True, tma=tma)
        yield Tile(m=64, n=n, k=128, stages=4, tma=tma)
    for n in (16, 32, 64):
        yield Tile(m=64, n=n, k=128, stages=6, tma=True)
    for n in (32, 64):
        yield Tile(m=128, n=n, k=512, warps=8, preload=True, tma=True)


def pipelined_tiles(rows):
    """Large tiles with a pipelined loop over K, for batches whose time is arithmetic."""
    shapes = [(64, 64, 4), (64, 128, 4), (128, 64, 4), (128, 64, 8), (128, 128, 4)]
    shapes += [(128, 128, 8), (64, 256, 4), (128, 256, 8), (256, 128, 8)]
    depths = (3, 4, 6) if rows < MANY_ROWS else (2, 3, 4)
    for (m, n, warps), stages in product(shapes, depths):
        tile = Tile(m=m, n=n, k=64, warps=warps, stages=stages, tma=True)
        yield tile
        if stages == 4 and rows < MANY_ROWS:
            yield replace(tile, tma=False)
        if stages == 3 and rows >= MANY_ROWS and m * n >= 128 * 128:
            yield replace(tile, k=32, stages=5)
        if rows >= 1024 and (warps == 8 or rows >= MANY_ROWS) and stages <= 4:
            two_fit_an_sm = (m + n) * stages <= 768 and m * n <= 128 * 128
            yield replace(tile, persistent=2 if two_fit_an_sm else 1)


def candidates(role, g, batch, length):
    """The tiles that are worth trying for one kernel, at one shape."""
    if role == "attention" and length > MOST_KEYS:
        options = product(((64, 4), (128, 4), (128, 8)), (64, 128), (2, 3, 4), EITHER)
        return [Tile(m=m, n=n, warps=w, stages=s, tma=tma) for (m, w), n, s, tma in options]
    if role == "attention":
        keys = power_of_two(length, 16)
        sizes = ((16, 1), (16, 2), (16, 4), (32, 2), (32, 4), (64, 4), (128, 8))
        options = product(sizes, {keys, min(keys, 64)})
        return [Tile(m=m, n=n, warps=warps) for (m, warps), n in options if m <= keys]
    if role == "head":
        pipelines = ((32, 3), (32, 5), (64, 2), (64, 3), (64, 4), (64, 5), (128, 3))
        options = product((4,) if length <= 64 else (4, 8), pipelines, EITHER)
        return [Tile(k=k, warps=w, stages=stages, tma=tma) for w, (k, stages), tma in options]
    if role == "mlp_t":
        sizes = ((16, 4), (16, 8), (32, 4), (32, 8), (64, 4), (128, 4), (128, 8), (256, 8))
        in_parts = [Tile(m=m, n=n, preload=True) for m, n in product((32, 64), (32, 64, 128))]
        options = product(sizes, ((32, 3), (32, 5), (64, 2), (64, 3), (64, 4)))
        whole = [Tile(m=m, n=n, warps=w, stages=stages) for (m, w), (n, stages) in options]
        return whole + in_parts
    rows = batch * length
    outputs, inputs = {
        "qkv": (3 * g.width, g.width),
        "out": (g.width, g.width),
        "gate_up": (2 * g.mlp, g.width),
        "down": (g.width, g.mlp),
    }[role]

    def is_sensible(tile):
        across = outputs // tile.n
        programs = ceil_div(rows, tile.m) * across
        if tile.preload:
            shared = tile.n * inputs * ITEMSIZE
        else:
            shared = (tile.m + tile.n) * tile.k * tile.stages * ITEMSIZE
        has_partials = role in ("qkv", "gate_up") or across <= partials_for(g, rows)
        fills_the_gpu = rows >= MANY_ROWS or 24 <= programs <= 800
        return fills_the_gpu and has_partials and tile.k <= inputs and shared <= SHARED_LIMIT

    tiles = []
    if rows <= 512:
        tiles += short_tiles(inputs)
    if rows <= 1024:
        tiles += deep_tiles()
    if rows >= 256:
        tiles += pipelined_tiles(rows)
    return [tile for tile in dict.fromkeys(tiles) if is_sensible(tile)]


def with_tile(plan, role, tile):
    if role == "head":
        return replace(plan, qkv=tile, attention=None)
    return replace(plan, **{role: tile})


def first_plan(g, batch, length, unfused):
    """The present plan, with room for the partial sums of any candidate."""
    plan = choose_plan(g, batch, length, ITEMSIZE, hopper=True)
    plan = replace(plan, partials=max(plan.partials, partials_for(g, batch * length)))
    if unfused and plan.attention is None:
        return replace(plan, qkv=plan.gate_up, attention=Tile(m=64, n=MOST_KEYS))
    return plan


def roles_of(g, plan):
    if g.mlp_t:
        return MLP_T_ROLES
    return SEPARATE_ROLES if plan.attention else WHOLE_HEAD_ROLES


@functools.cache
def tiers(config):
    torch.manual_seed(0)
    return MemoryTierManager(build_model(config))


class Compiler(FusedOps):
    """Compiles each kernel and does not launch it. It notes the most shared memory of any."""

    shared = 0

    def start(self, kernel, grid, args, options):
        with compiling_for(90):
            compiled = kernel.warmup(*args, grid=grid, **options)
        self.shared = max(self.shared, compiled.metadata.shared)


def compiles(job):
    role, tile, config, batch = job
    g, length = geometry_of(config), config.positions
    plan = replace(default_plan(g, ITEMSIZE), partials=partials_for(g, batch * length))
    ops = Compiler(g, length, with_tile(plan, role, tile), hopper=True, dependent=True)
    try:
        h = Stream(torch.empty(batch * length, g.width, dtype=config.dtype))
        ops.layer(h, tiers(config).layer_weights("L")[0], "")
    except Exception as error:
        print(f"does not compile: {role} {tile}: {str(error)[-200:]}", flush=True)
        return False
    return ops.shared <= SHARED_LIMIT


class Chain:
    """Times plans for one shape, in microseconds per block."""

    def __init__(self, config, batch, log):
        self.g, length = geometry_of(config), config.positions
        self.shape, self.log = (batch, length), log
        held = tiers(config)
        held._move(torch.device("cuda"))
        torch.cuda.set_stream(torch.cuda.Stream())
        self.layers = [weights for level in "LLH" for weights in held.layer_weights(level)]
        if batch * length >= MANY_ROWS:
            self.layers = self.layers[:2]
        self.x = torch.randn(batch * length, self.g.width, device="cuda").to(config.dtype)
        self.expected = self.run(TorchOps(self.g, length), self.layers).float()

    def run(self, ops, layers):
        h = Stream(self.x)
        for weights in layers:
            h = ops.layer(h, weights, "")
        return h.values

    def time(self, plan, repeats=5):
        ops = FusedOps(self.g, self.shape[1], plan, hopper=True, dependent=True)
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


def search(config, batch, start, tiles, args):
    """Rank each kernel's tiles in the plan `start`, then anneal over tiles and triggers."""
    chain, rng = Chain(config, batch, args.log), random.Random(0)
    roles, length = list(tiles), config.positions
    for role in roles:
        tiles[role].sort(key=lambda tile, role=role: chain.time(with_tile(start, role, tile)))
    plan, seen = start, {start: chain.time(start)}
    began = time.monotonic()
    while (left := 1 - (time.monotonic() - began) / args.seconds) > 0:
        # Change up to three kernels: always the trigger, and mostly the tile, to a high-ranked one.
        trial = plan
        for role in rng.sample(roles, min(len(roles), rng.choice((1, 1, 2, 2, 3)))):
            tile = getattr(trial, "qkv" if role == "head" else role)
            if rng.random() < 0.6:
                tile = tiles[role][int(rng.expovariate(1 / 6)) % len(tiles[role])]
            trial = with_tile(trial, role, replace(tile, trigger=rng.randrange(3)))
        if trial not in seen:
            seen[trial] = chain.time(trial)
        # A slightly slower plan may be taken too, but less often as the time runs out.
        if seen[trial] < seen[plan] * (1 + 0.015 * left * rng.expovariate(1)):
            plan = trial
    final = {plan: chain.time(plan, 31) for plan in [start, *sorted(seen, key=seen.get)[:10]]}
    best = min(final, key=final.get)
    print(f"{batch}x{length}: {final[start]:.2f} -> {final[best]:.2f} us per block", flush=True)
    for role, tile in vars(best).items():
        print(f"  {role}={tile}", flush=True)


def tune(batch, length, args):
    """Compile the candidates for one shape on every core, and then search them in a child."""
    config = load_checkpoint(SHIPPED).config if args.sudoku else MODELS[args.model]
    config = replace(config, seq_len=length, puzzle_emb_ndim=0)
    g = geometry_of(config)
    if g.mlp_t and length > MLP_T_MOST_POSITIONS:
        raise SystemExit(f"the mlp_t kernel takes at most {MLP_T_MOST_POSITIONS} positions")
    start = first_plan(g, batch, length, args.unfused)
    roles = [role for role in roles_of(g, start) if role in args.roles]
    if not roles:
        raise SystemExit(f"{batch}x{length} has only the roles {', '.join(roles_of(g, start))}")
    tiers(config)  # before the fork, so that the children share it
    jobs = [(r, tile, config, batch) for r in roles for tile in candidates(r, g, batch, length)]
    fork = multiprocessing.get_context("fork")  # CUDA starts in the children only
    with fork.Pool() as pool:
        usable = [job for job, ok in zip(jobs, pool.map(compiles, jobs, 1), strict=True) if ok]
    print(f"{batch}x{length}: {len(usable)} of {len(jobs)} tiles are usable", flush=True)
    if args.compile_only:
        return
    tiles = {}
    for role, tile, _, _ in usable:
        tiles.setdefault(role, []).append(tile)
    child = fork.Process(target=search, args=(config, batch, start, tiles, args))
    child.start()
    child.join(args.seconds + 45)  # a tile that hangs costs only its shape
    child.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="+", help="BATCHxLENGTH")
    model = parser.add_mutually_exclusive_group()
    model.add_argument("--model", choices=MODELS, default="hrm", help="one of the papers' models")
    model.add_argument("--sudoku", action="store_true", help="the shipped Sudoku model")
    parser.add_argument("--roles", nargs="+", choices=ROLES, default=ROLES, help="kernels to tune")
    parser.add_argument("--log", default="trials.jsonl")
    parser.add_argument("--seconds", type=float, default=12, help="of random search, per shape")
    parser.add_argument("--unfused", action="store_true", help="keep qkv and attention apart")
    parser.add_argument("--compile-only", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    for shape in args.shapes:
        tune(*map(int, shape.split("x")), args)


if __name__ == "__main__":
    main()
