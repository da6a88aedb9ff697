"""Findings about operators that one kernel could do: chains, optimizers and attention."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ....hardware import DeviceSpec
from ...counting import Operation
from ..calls import Call
from ..floors import (
    ATTENTION_REACHES,
    SHORTEST_KERNEL_US,
    floor_of,
)
from ..subsystems import written_out_attention
from .chains import fused_bytes, is_fusable
from .finding import (
    Finding,
    bytes_of,
    duration,
    operations_of,
    ranked_modules,
    some,
    time_of,
    where,
)

_FUSED_ADAM_PASSES = 7  # it reads four tensors for each parameter, and writes three


def fuse_chains(every_chain: Iterable[list[Call]]) -> Iterator[Finding]:
    """A fused chain moves fewer bytes at the same rate, but takes no less than a kernel of it.

    Chains go by the class of their module, since one change to its code fuses them all.
    """
    by_class = defaultdict(list)
    for chain in every_chain:
        module = chain[0].place.module
        if chain[0].place.phase != "optimizer":
            by_class[module.kind if module else None].append(chain)
    for kind, chains in by_class.items():
        savings = {tuple(chain): time_of(chain) - _fused_us(chain) for chain in chains}
        by_steps: dict[tuple[str, ...], float] = defaultdict(float)
        for chain in chains:
            by_steps[tuple(call.operator for call in chain)] += savings[tuple(chain)]
        steps = max(by_steps, key=lambda steps: by_steps[steps])
        listed = ", ".join(steps[:8]) + (f" and {len(steps) - 8} more" if len(steps) > 8 else "")
        modules = ranked_modules((chain[0].module, saving) for chain, saving in savings.items())
        every = [call for chain in chains for call in chain]
        text = (
            f"Fuse the pointwise operators {where(modules, kind)}, as torch.compile would. "
            f"{len(every):,} calls in {some(len(chains), 'chain')} take "
            f"{duration(time_of(every))}, since each one goes through memory. "
            f"The main chain is {listed}."
        )
        yield Finding("fuse", sum(savings.values()), text, modules)


def _fused_us(chain: Sequence[Call]) -> float:
    operations = operations_of(chain)
    share = min(1, fused_bytes(operations) / max(1, bytes_of(operations)))
    return max(share * time_of(chain), min(call.time_us for call in chain))


def fuse_optimizer(calls: Sequence[Call]) -> Iterator[Finding]:
    """Each operator of the step passes over the parameters, and some do so more than once."""
    step = [call for call in calls if call.place.phase == "optimizer" and is_fusable(call)]
    written: Counter[str] = Counter()
    for operation in operations_of(step):
        written[operation.operator] += sum(x.bytes for x in operation.outputs)
    passes = [size for size in written.values() if size > max(written.values()) / 10]
    if len(passes) > 2:
        share = _FUSED_ADAM_PASSES * min(passes) / bytes_of(operations_of(step))
        text = (
            f"Fuse the optimizer's step, by fused=True if it has that, or else by torch.compile. "
            f"It takes {duration(time_of(step))}, "
            f"in {len(passes)} operators that each go over all the parameters."
        )
        yield Finding("optimizer", (1 - share) * time_of(step), text)


def unfused_attention(calls: Sequence[Call]) -> list[list[Call]]:
    """Return each attention that stores its scores: SDPA's math kernel, or plain operators."""
    by_math = [[call] for call in calls if call.used_math_attention and not call.place.forward]
    stretches = [list(stretch) for stretch in (*by_math, *written_out_attention(calls))]
    stretch_of = {call: stretch for stretch in stretches for call in stretch}
    for call in calls:
        if call.place.forward in stretch_of:
            stretch_of[call.place.forward].append(call)
    return stretches


def fuse_attention(
    stretches: Sequence[Sequence[Call]], spec: DeviceSpec | None
) -> Iterator[Finding]:
    savings = defaultdict(list)
    for stretch in stretches:
        products = [operation for operation in operations_of(stretch) if operation.flops]
        # A fused kernel reads and writes all that the products do, but the scores.
        fused = [replace(x, bytes=_without_scores(x, products[0])) for x in products]
        if products and (floor := floor_of(fused, spec, tf32=True)):
            after_us = max(floor.us / ATTENTION_REACHES, SHORTEST_KERNEL_US)
            is_sdpa = "scaled_dot_product" in stretch[0].operator
            savings[is_sdpa].append((stretch, time_of(stretch) - after_us))
    for is_sdpa, own in savings.items():
        modules = ranked_modules((stretch[0].module, saving) for stretch, saving in own)
        time = duration(sum(time_of(stretch) for stretch, _ in own))
        if is_sdpa:
            cause = "fell back to SDPA's math kernel"
            cure = "Give it a dtype, a head size, a mask and a dropout that a fused kernel takes"
        else:
            cause = "is written out in plain operators"
            cure = "Call scaled_dot_product_attention"
        text = f"Attention {where(modules)} {cause}. That stores every score, and takes {time}."
        yield Finding("attention", sum(saving for _, saving in own), f"{text} {cure}.", modules)


def _without_scores(product: Operation, first: Operation) -> float | None:
    """`first` is the product that gives the scores."""
    if product.operator.startswith("attention"):
        return product.bytes
    return max(0, (product.bytes or 0) - first.outputs[0].bytes)
