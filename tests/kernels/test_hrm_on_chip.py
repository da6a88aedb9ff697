"""The kernel that keeps a TRM's weights in the SMs, against the model itself."""

from dataclasses import replace

import pytest
import torch
from support import KERNEL_DEVICE, random_batch, random_model

pytest.importorskip("triton")

from labkit.bench import Unsupported, relative_error
from labkit.cost import count
from labkit.hardware.device import is_hopper
from labkit.hrm import HRM, TRM, TieredHRM, TRMConfig, on_chip_step
from labkit.hrm.packing import geometry_of
from labkit.kernels.graphs import capture
from labkit.kernels.hrm.fused import FusedOps
from labkit.kernels.hrm.plans import default_plan

NARROW = {"hidden_size": 128, "num_heads": 2, "L_layers": 2, "expansion": 1, "puzzle_emb_ndim": 0}


def on_chip(kind=TRM, size=1, partials=32, **changes):
    """float16, since the interpreter cannot multiply bfloat16."""
    if KERNEL_DEVICE.type == "cuda" and not is_hopper(KERNEL_DEVICE):
        pytest.skip("this kernel is for Hopper")
    model = random_model(kind, **NARROW | changes, forward_dtype="float16").to(KERNEL_DEVICE)
    tiered, g = TieredHRM(model), geometry_of(model.config)
    plan = replace(default_plan(g, 2), partials=partials)
    tiered.operations = lambda batch, positions: FusedOps(g, positions, plan)
    batch = random_batch(model, size)
    step, carry = on_chip_step(tiered, batch), tiered.initial_carry(batch)
    exact = model.with_config(forward_dtype="float32")
    return lambda: step(carry, batch), exact(exact.initial_carry(batch), batch)


def worst_row(got, expected):
    pairs = [(got[1]["logits"], expected[1]["logits"])]
    pairs += zip(*(vars(carry.inner_carry).values() for carry, _ in (got, expected)), strict=True)
    return max(max(map(relative_error, ours[0], theirs[0])) for ours, theirs in pairs)


def test_without_the_kernels_it_is_refused():
    model = random_model(TRM, **NARROW, forward_dtype="bfloat16")
    with pytest.raises(Unsupported, match="on a Hopper GPU"):
        on_chip_step(TieredHRM(model), random_batch(model, 1))


def test_a_step_is_the_models():
    step, expected = on_chip(seq_len=67, H_cycles=1, L_cycles=2)
    assert worst_row(step(), expected) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("length", [5, 97, 128])
def test_the_papers_sizes_give_the_same_bits_in_every_replay(length):
    sizes = {"hidden_size": 512, "num_heads": 8, "expansion": 4}
    step, expected = on_chip(**sizes, seq_len=length, H_cycles=2, L_cycles=2)
    first = step()
    assert worst_row(first, expected) < 0.02
    graph, (_, outputs) = capture(step, KERNEL_DEVICE)
    for _ in range(200):
        graph.replay()
        assert torch.equal(outputs["logits"], first[1]["logits"])


@pytest.mark.gpu  # the interpreter launches the kernel once for each phase
def test_its_flops_are_counted():
    step, _ = on_chip(seq_len=20, vocab_size=7, H_cycles=2, L_cycles=2)
    config = TRMConfig(**NARROW, seq_len=20, vocab_size=7)
    a_block = 20 * 128 * (8 * 128 + 4 * 20 + 6 * config.mlp_size)
    assert count(step).by_operator["on_chip_kernel"][0] == 6 * 2 * a_block


@pytest.mark.parametrize(
    "changes",
    [
        {"kind": HRM},
        {"size": 2},
        {"mlp_t": True},
        {"seq_len": 129},
        {"L_layers": 3},
        {"partials": 2},
    ],
    ids=str,
)
def test_what_does_not_fit_is_refused(changes):
    with pytest.raises(Unsupported, match="one slot of a TRM with attention"):
        on_chip(**changes)
