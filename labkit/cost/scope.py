"""The range that a calibration covers, and made-up decoders drawn from it."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, fields

from ..decoder.architectures import Architecture, architectures
from ..decoder.settings import KV_BYTES, Settings, whole
from .operations import Workload

# Each layout compiles its own 16-bit attention kernels, so there are few. No known model has one.
LAYOUTS = ((10, 2, 64), (12, 4, 64), (28, 7, 64), (21, 3, 128), (36, 9, 128))
MOST_SHAPES = 4000
_LEAST_SHARE = 0.1


@dataclass(frozen=True, kw_only=True)
class Scope:
    """Ranges are (least, most). The defaults are for a GPU."""

    hidden: tuple[int, int] = (448, 5632)
    vocab: tuple[int, int] = (30_000, 160_000)
    batch_size: tuple[int, int] = (1, 64)
    context: tuple[int, int] = (128, 32768)
    rank: tuple[int, int] = (2, 64)
    shapes: int = 1200  # matmuls that are timed alone; other operations get a part of this
    decoders: int = 28  # that are timed whole
    unseen_widths: tuple[int, ...] = ()  # to keep out, besides those of the built-in models

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            value = getattr(self, name)
            if name in ("shapes", "decoders"):
                if not 4 <= whole(name, value) <= MOST_SHAPES:
                    raise ValueError(f"{name} is {value}; it must be 4 to {MOST_SHAPES}")
            elif name == "unseen_widths":
                object.__setattr__(self, name, tuple(whole(name, width) for width in value))
            elif not isinstance(value, tuple | list) or len(value) != 2:
                raise ValueError(f"{name} is {value!r}; it must be (least, most)")
            elif whole(name, value[0]) > whole(name, value[1]):
                raise ValueError(f"{name} is {value!r}; the least comes first")
            else:
                object.__setattr__(self, name, tuple(map(int, value)))

    def outside(self, workload: Workload) -> Iterator[str]:
        a, settings = workload.architecture, workload.settings
        values = {"hidden": a.hidden, "vocab": a.vocab, "rank": settings.rank}
        values |= {"batch_size": workload.batch_size, "context": workload.context}
        for name, value in values.items():
            least, most = getattr(self, name)
            if value is not None and not least <= value <= most:
                yield f"{name} {value} is outside {least} to {most}"
        if settings.active_share < _LEAST_SHARE:
            yield f"active_share {settings.active_share} is below {_LEAST_SHARE}"
        if workload.capacity > 1.05 * self.context[1] >= workload.context:
            yield f"new_tokens takes the rows to {workload.capacity} tokens"
        if not 64 <= a.head_dim <= 128 or a.heads > 8 * a.kv_heads:
            yield f"heads of {a.head_dim} in groups of {a.heads // a.kv_heads} were not timed"
        if not 2 <= a.intermediate / a.hidden <= 6.5:
            yield f"intermediate is {a.intermediate / a.hidden:.3g} times hidden, and not 2 to 6.5"
        if a.hidden % 32 or a.intermediate % 32 or a.vocab % 8:
            yield "a width is less well aligned than those that were timed"


CPU_SCOPE = Scope(
    hidden=(64, 640), vocab=(500, 8000), batch_size=(1, 8), context=(16, 256), rank=(2, 16),
    shapes=120, decoders=10,
)  # fmt: skip


def log_uniform(rng: random.Random, least: float, most: float, step: int = 1) -> int:
    return step * max(1, round(math.exp(rng.uniform(math.log(least), math.log(most))) / step))


def draw_settings(rng: random.Random, ranks: tuple[int, int]) -> Settings:
    """Each lever is off in half of the draws. Half of the ranks are powers of two."""
    some = log_uniform(rng, *ranks)
    rank = rng.choice((None, None, some, min(2 ** round(math.log2(some)), ranks[1])))
    share = round(rng.uniform(_LEAST_SHARE, 0.9), 2) if rng.random() < 0.5 else 1.0
    return Settings(rank, share, rng.choice((2, *KV_BYTES)))


def draw_workload(rng: random.Random, scope: Scope, item: int, any_layout: bool) -> Workload:
    """Its hidden size is no width of a built-in model, so that no matmul is one of theirs."""
    taken = {n for a in architectures().values() for pair in a.linears.values() for n in pair}
    taken.update(scope.unseen_widths)

    def width(least: float, most: float) -> int:
        value = log_uniform(rng, least, most)
        step = 64 if value < 1500 else 128 if value < 3000 else 256  # as real models round theirs
        value = step * max(1, round(value / step))
        while value in taken:
            value += rng.choice((-step, step)) if value > step else step
        return value

    hidden = width(*scope.hidden)
    heads, kv_heads, dim = min(LAYOUTS, key=lambda x: abs(math.log(x[0] * x[2] / hidden)))
    if any_layout or 2 * hidden < heads * dim:
        heads = max(1, hidden // dim)
        kv_heads = rng.choice(
            [n for n in range(1, heads + 1) if heads % n == 0 and heads <= 8 * n][:2]
        )
    architecture = Architecture(
        "made up", rng.randint(8, 24), hidden, heads, kv_heads, dim,
        width(2.5 * hidden, 5.6 * hidden), log_uniform(rng, *scope.vocab, 128),
        tied_embeddings=True, qkv_bias=rng.random() < 0.2,
    )  # fmt: skip
    batch, context = (log_uniform(rng, *ends) for ends in (scope.batch_size, scope.context))
    settings = draw_settings(rng, scope.rank)
    return Workload(architecture, batch, context, 9, settings, item)
