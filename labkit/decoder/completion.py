"""What `Decoder.generate` and `Decoder.stream` do: check a request, run it, and end its rows.

`decoder` is always a `Decoder`, whose module imports this one.
"""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..errors import positive_number, whole_number
from ..hardware.memory import free_bytes
from .cache import head_bytes
from .prompts import check_positions, check_token_ids, read_prompts
from .sampling import draw_uniforms, sampling_of
from .token_loop import TokenLoop

# A capacity is rounded up to a multiple of one of these, so that like calls share a loop.
_GPU_BUCKET = 512
_CPU_BUCKET = 32  # there is no graph to save, and a step reads the empty slots too

# Each decoder's last loop, with what it was made for. The key is the memory of the embedding, so
# the loop is freed when the decoder is moved or deleted, and is no part of a copy or a pickle.
_KEPT: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[object, TokenLoop]]
_KEPT = weakref.WeakKeyDictionary()


class Completion:
    """One request. Making it checks the arguments, which are `Decoder.generate`'s."""

    def __init__(
        self,
        decoder: Any,
        input_ids: Any,
        attention_mask: Any,
        max_new_tokens: int,
        *,
        temperature: float | None,
        top_k: int | None,
        top_p: float | None,
        seed: int | None,
        repetition_penalty: float | None,
        end_tokens: int | Iterable[int] | None,
    ) -> None:
        a = decoder.architecture
        if decoder.device.type == "meta":
            raise ValueError("the decoder is on the meta device, so it has no weights to run")
        self.decoder = decoder
        self.input_ids = input_ids
        self.count = whole_number("max_new_tokens", max_new_tokens)
        self.sampling = sampling_of(temperature, top_k, top_p, seed)
        if self.sampling and decoder.device.type == "mps":
            raise ValueError("sampling needs float64, which mps lacks; use the CPU, or be greedy")
        self.seed = seed
        if repetition_penalty is None:
            repetition_penalty = decoder.repetition_penalty
        self.penalty = positive_number("repetition_penalty", repetition_penalty)
        self.end_tokens = _end_tokens(decoder, end_tokens)
        # A pad token that also ends a text is not taken for padding: it may end a chat's turns.
        is_also_end = decoder.pad_token in (*decoder.end_tokens, *self.end_tokens)
        padding = None if is_also_end else decoder.pad_token
        self.prompts = read_prompts(input_ids, attention_mask, a.vocab, padding)
        check_positions(a, max(self.prompts.lengths), self.count)

    def whole(self, streamer: Any) -> Tensor:
        """Return the prompt as it was given, and after it the new tokens."""
        prompt = torch.as_tensor(self.input_ids).long()
        if streamer is not None:
            streamer.put(prompt.cpu())
        columns = []
        with contextlib.closing(self.columns()) as produced:
            for column in produced:
                columns.append(column)
                if streamer is not None:
                    streamer.put(torch.tensor(column, device="cpu"))
        if streamer is not None:
            streamer.end()
        return torch.cat([prompt, prompt.new_tensor(columns).T], 1)

    def columns(self) -> Generator[list[int]]:
        """Yield each row's next token, or padding after its end token, until all have ended."""
        rows = len(self.prompts.tokens)
        pad = self.decoder.pad_token
        if pad is None and self.end_tokens:
            pad = self.end_tokens[0]
        ended: set[int] = set()
        with _borrowed_loop(self) as loop:
            uniforms = draw_uniforms(self.count, rows, self.seed) if self.sampling else None
            run = loop.run(self.decoder, self.prompts, self.count, uniforms)
            with contextlib.closing(run):
                for chosen in run:
                    yield [pad if row in ended else token for row, token in enumerate(chosen)]
                    ended |= {row for row, token in enumerate(chosen) if token in self.end_tokens}
                    if len(ended) == rows:
                        return


def _end_tokens(decoder: Any, given: Any) -> tuple[int, ...]:
    if given is None:
        return tuple(decoder.end_tokens)
    if hasattr(given, "tolist"):  # a tensor or an array
        given = given.tolist()
    listed = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    tokens = tuple(whole_number("an end token", token, least=0) for token in listed)
    check_token_ids("end_tokens", tokens, decoder.architecture.vocab)
    return tokens


@contextlib.contextmanager
def _borrowed_loop(request: Completion) -> Iterator[TokenLoop]:
    """Take the kept loop if it suits, or else make one, and keep it afterwards.

    While it is in use it is not kept, so a second stream of the same decoder gets its own.
    """
    decoder = request.decoder
    rows, width = request.prompts.tokens.shape
    capacity = _capacity(decoder, needed=width + request.count - 1)
    arguments = (rows, capacity, request.sampling, request.penalty)
    # A graph holds the weights' addresses. These references keep them valid until the run is over.
    weights = [tensor.untyped_storage() for tensor in decoder.parameters()]
    addresses = [storage.data_ptr() for storage in weights]
    purpose = (
        arguments,
        decoder.architecture,
        decoder.settings,
        decoder.dependent_launch,
        addresses,
    )
    key = decoder.embedding.untyped_storage()
    made_for, loop = _KEPT.pop(key, (None, None))
    if loop is None or made_for != purpose:
        loop = None  # which frees its cache for the next
        _check_memory(decoder, rows, width, capacity)
        with torch.inference_mode(False):  # or a later call outside that mode could not write to it
            loop = TokenLoop(decoder, *arguments)
    with contextlib.suppress(GeneratorExit):  # a stream that is abandoned gives its loop back too
        yield loop
    _KEPT[key] = (purpose, loop)


def _capacity(decoder: Any, needed: int) -> int:
    a = decoder.architecture
    bucket = _GPU_BUCKET if decoder.device.type == "cuda" else _CPU_BUCKET
    rounded = math.ceil(needed / bucket) * bucket
    return min(filter(None, [rounded, a.max_positions, a.sliding_window]))


def _check_memory(decoder: Any, rows: int, width: int, capacity: int) -> None:
    a = decoder.architecture
    token_bytes = 2 * a.layers * a.kv_heads * head_bytes(a.head_dim, decoder.kv_bits)
    cache = rows * capacity * token_bytes
    # At its peak, a prefill holds the stream, its norm, gate and up, and their product.
    widths = 2 * a.hidden + 3 * a.intermediate
    prefill = decoder.settings.active(rows * width) * widths * decoder.dtype.itemsize
    free = free_bytes(decoder.device)
    if cache + prefill > free:
        raise MemoryError(
            f"a cache of {rows} x {capacity} tokens takes {cache / 2**30:.3g} GiB and the prefill "
            f"about {prefill / 2**30:.3g}, but {decoder.device} has {free / 2**30:.3g} GiB free; "
            "use fewer rows, a shorter prompt or a lower max_new_tokens"
        )
