"""The operations that `Decoder` runs, with their FLOPs, their least traffic and its peak memory.

A multiply-add is two FLOPs. Causal attention counts the pairs that are seen, and the head runs for
the last position alone. Pointwise work counts as traffic only.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ..decoder.architectures import Architecture
from ..decoder.cache import head_bytes
from ..decoder.settings import Settings, whole
from ..decoder.tensor_train import CHUNK_TOKENS, factors

KINDS = {
    "matmul",
    "tt_inner",
    "tt_outer",
    "norm",
    "swiglu",
    "bias",
    "embed",
    "pick",
    "route",
    "store",
}
KINDS |= {"prefill_attention", "attention_16", "attention_8", "attention_4"}


class Op(NamedTuple):
    kind: str
    sizes: tuple[int, ...]  # as `work_of` names them
    calls: int = 1


def work_of(kind: str, sizes: tuple[int, ...], item: int) -> tuple[int, int, int]:
    """One call's FLOPs, all its bytes, and the weights' among them. `item` is an element's size."""
    match kind, sizes:
        case "matmul" | "tt_inner", (tokens, n, k, bias):
            weights = item * n * (k + bias)
            return 2 * tokens * n * k, weights + item * tokens * (n + k), weights
        case "tt_outer", (tokens, m1, m2, k):
            return 2 * tokens * m1 * m2 * k, item * (m1 * k + tokens * m2 * (m1 + k)), item * m1 * k
        case "norm", (tokens, width):
            return 0, item * (4 * tokens + 1) * width, item * width
        case "swiglu", (tokens, width):
            return 0, 3 * item * tokens * width, 0
        case "bias", (tokens, width):
            return 0, item * (2 * tokens + 1) * width, item * width
        case "embed", (tokens, width):
            return 0, 2 * item * tokens * width, item * tokens * width
        case "pick", (rows, vocab):
            return 0, item * rows * vocab, 0
        case "route", (tokens, active, width):
            return 2 * tokens * width, item * (2 * tokens + 4 * active + 1) * width, item * width
        case "store", (tokens, heads, kv_heads, dim, bits):
            cached = 2 * kv_heads * head_bytes(dim, bits)
            return 0, tokens * (item * dim * (2 * heads + 3 * kv_heads) + cached), 0
        case "prefill_attention", (rows, length, heads, kv_heads, dim):
            flops = 2 * rows * heads * dim * length * (length + 1)
            return flops, 2 * item * rows * length * (heads + kv_heads) * dim, 0
        case "attention_16" | "attention_8" | "attention_4", (rows, keys, heads, kv_heads, dim):
            cached = 2 * kv_heads * keys * head_bytes(dim, int(kind.partition("_")[2]))
            return 4 * rows * heads * keys * dim, rows * (cached + 2 * item * heads * dim), 0
    raise ValueError(f"{kind} with sizes {sizes} is not an operation")


@dataclass(frozen=True)
class Workload:
    """A prefill of `context` tokens a row, which gives the first of `new_tokens`, then steps."""

    architecture: Architecture
    batch_size: int
    context: int
    new_tokens: int = 2
    settings: Settings = field(default_factory=Settings)
    item: int = 2

    def __post_init__(self) -> None:
        for name in ("batch_size", "context", "new_tokens"):
            object.__setattr__(self, name, whole(name, getattr(self, name)))
        if self.capacity > (window := self.architecture.sliding_window or self.capacity):
            raise ValueError(
                f"{self.architecture.name} has a sliding window of {window} tokens, which is not "
                f"modelled, and context and new_tokens need {self.capacity}"
            )

    @property
    def capacity(self) -> int:
        return self.context + self.new_tokens - 1

    @property
    def cached(self) -> int:
        """The tokens that a row has before the middle step."""
        return self.context + max(0, self.new_tokens - 2) // 2

    def prefill(self) -> list[Op]:
        a, rows = self.architecture, self.batch_size
        sizes = (rows, self.context, a.heads, a.kv_heads, a.head_dim)
        return list(self._pass(rows * self.context, Op("prefill_attention", sizes, a.layers)))

    def step(self) -> list[Op]:
        a, rows = self.architecture, self.batch_size
        sizes = (rows, self.cached + 1, a.heads, a.kv_heads, a.head_dim)
        return list(self._pass(rows, Op(f"attention_{self.settings.kv_bits}", sizes, a.layers)))

    def totals(self, ops: list[Op]) -> tuple[int, int, int]:
        """As `work_of`, summed."""
        flops = size = weights = 0
        for kind, sizes, calls in ops:
            one = work_of(kind, sizes, self.item)
            flops, size, weights = (
                flops + calls * one[0],
                size + calls * one[1],
                weights + calls * one[2],
            )
        return flops, size, weights

    def kv_bytes(self, tokens: int) -> int:
        """Of so many tokens in every row."""
        a = self.architecture
        each = 2 * a.layers * a.kv_heads * head_bytes(a.head_dim, self.settings.kv_bits)
        return each * self.batch_size * tokens

    def weight_bytes(self) -> int:
        a, rank = self.architecture, self.settings.rank
        count = a.parameter_count + a.layers * a.hidden * (self.settings.active_share < 1)
        for n, k in a.linears.values() if rank else ():
            (m1, m2), (n1, n2) = factors(n), factors(k)
            count += a.layers * ((rank or 0) * (m1 * n1 + m2 * n2) - n * k)
        return self.item * count

    def peak_bytes(self) -> int:
        """Weights, cache and prompt, and the most that one layer, or the head, has live."""
        a, rows, tokens = self.architecture, self.batch_size, self.batch_size * self.context
        active, (qkv, _), (_, mixed) = (
            self.settings.active(tokens),
            a.linears["qkv"],
            a.linears["out"],
        )
        gathered = active * a.hidden * (active < tokens)
        live = tokens * 2 * a.hidden + max(  # the residual stream, and its norm
            tokens * qkv + self._half("qkv", tokens),
            tokens * (qkv + mixed + 4 * a.heads // self.item),  # with a float32 log-sum-exp
            tokens * (mixed + a.hidden) + self._half("out", tokens),
            gathered + active * 2 * a.intermediate + self._half("gate_up", active),
            gathered + active * 3 * a.intermediate,
            gathered + active * (a.intermediate + a.hidden) + self._half("down", active),
            gathered + tokens * a.hidden,
        )
        held = self.weight_bytes() + self.kv_bytes(self.capacity)
        held += 4 * self.capacity * a.head_dim + 8 * tokens  # rotary angles, and the prompt
        return held + self.item * max(live, rows * (a.vocab + 3 * a.hidden))

    def _half(self, name: str, tokens: int) -> int:
        """Elements of a tensor train's product with its first core."""
        n, k = self.architecture.linears[name]
        return min(tokens, CHUNK_TOKENS) * (self.settings.rank or 0) * factors(k)[0] * factors(n)[1]

    def _pass(self, tokens: int, attention: Op) -> Iterator[Op]:
        a, active = self.architecture, self.settings.active(tokens)
        yield Op("embed", (tokens, a.hidden))
        yield Op("norm", (tokens, a.hidden), 2 * a.layers)
        yield from self._linear("qkv", tokens, a.qkv_bias)
        yield Op(
            "store", (tokens, a.heads, a.kv_heads, a.head_dim, self.settings.kv_bits), a.layers
        )
        yield attention
        yield from self._linear("out", tokens)
        if active < tokens:
            yield Op("route", (tokens, active, a.hidden), a.layers)
        yield from self._linear("gate_up", active)
        yield Op("swiglu", (active, a.intermediate), a.layers)
        yield from self._linear("down", active)
        yield Op("norm", (self.batch_size, a.hidden))
        yield Op("matmul", (self.batch_size, a.vocab, a.hidden, 0))
        yield Op("pick", (self.batch_size, a.vocab))

    def _linear(self, name: str, tokens: int, bias: bool = False) -> Iterator[Op]:
        (n, k), layers = self.architecture.linears[name], self.architecture.layers
        if (rank := self.settings.rank) is None:
            yield Op("matmul", (tokens, n, k, int(bias)), layers)
            return
        (m1, m2), (n1, n2), (full, rest) = factors(n), factors(k), divmod(tokens, CHUNK_TOKENS)
        for size, times in ((CHUNK_TOKENS, full), (rest, 1)):
            if size and times:
                yield Op("tt_inner", (size * n1, rank * m2, n2, 0), times * layers)
                yield Op("tt_outer", (size, m1, m2, n1 * rank), times * layers)
        if bias:
            yield Op("bias", (tokens, n), layers)
