"""The kernels themselves, against the torch reference."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import (
    GOLDEN,
    GOLDEN_TRM,
    KERNEL_DEVICE,
    check_golden_evaluation,
    check_same_steps,
    random_batch,
    random_model,
)

pytest.importorskip("triton")

from labkit.bench import peak_memory, relative_error
from labkit.hardware.device import is_hopper
from labkit.hrm import HRM, TRM, TieredHRM
from labkit.hrm.packing import geometry_of
from labkit.kernels.hrm.fused import FusedOps
from labkit.kernels.hrm.layout import Geometry, LayerWeights, Stream, mlp_t_width, pack_swiglu
from labkit.kernels.hrm.plans import choose_plan, default_plan
from labkit.kernels.hrm.reference import TorchOps
from labkit.kernels.hrm.tuned import FEW_ROWS_PLANS

PAPER = Geometry(512, 8, 64, 1536, vocab=32, prefix=0, eps=1e-5, theta=1e4)


def on_kernels(model):
    tiered, g = TieredHRM(model), geometry_of(model.config)
    tiered.operations = lambda batch, positions: FusedOps(g, positions, default_plan(g, 4))
    return tiered


def check_layer(g, batch, positions, plan):
    """float16, since the interpreter cannot multiply bfloat16."""
    if KERNEL_DEVICE.type == "cuda" and not is_hopper(KERNEL_DEVICE):
        pytest.skip("these tiles are for Hopper")
    inner = g.heads_width
    shapes = [(3 * inner, g.width), (g.width, inner), (2 * g.mlp, g.width), (g.width, g.mlp)]
    weights = [(torch.randn(n, k, device=KERNEL_DEVICE) * k**-0.5).half() for n, k in shapes]
    sizes = torch.rand(batch * positions, 1, device=KERNEL_DEVICE) * 4 + 0.5
    values = (torch.randn(batch * positions, g.width, device=KERNEL_DEVICE) * sizes).half()
    squares = torch.rand(len(values), plan.partials, device=KERNEL_DEVICE)
    squares *= 2 * sizes**2 / plan.partials
    got = FusedOps(g, positions, plan).layer(Stream(values, squares), LayerWeights(*weights), "")
    wide = LayerWeights(*(w.float() for w in weights))
    expected = TorchOps(g, positions).layer(Stream(values.float(), squares), wide, "")
    assert max(map(relative_error, got.values, expected.values)) < 3e-3  # in every row
    assert relative_error(got.squares.sum(1), expected.squares.sum(1)) < 1e-3


@pytest.mark.parametrize("name", GOLDEN + GOLDEN_TRM)
def test_the_kernels_match_the_original(name):
    check_golden_evaluation(name, on_kernels, KERNEL_DEVICE)


@settings(max_examples=8)
@given(
    heads=st.integers(1, 3),
    head_dim=st.sampled_from([10, 16, 24]),
    puzzle=st.sampled_from([0, 70]),
    positions=st.sampled_from(["rope", "learned"]),
    vocab=st.sampled_from([3, 15, 40]),
    size=st.integers(1, 3),
    length=st.sampled_from([1, 17, 81]),
)
def test_whole_steps_on_odd_shapes(heads, head_dim, puzzle, positions, vocab, size, length):
    model = random_model(
        hidden_size=heads * head_dim, num_heads=heads, puzzle_emb_ndim=puzzle, vocab_size=vocab,
        num_puzzle_identifiers=3, pos_encodings=positions, seq_len=length, H_cycles=1,
    ).to(KERNEL_DEVICE)  # fmt: skip
    check_same_steps(model, on_kernels(model), size, steps=2)


@settings(max_examples=4)
@given(
    hidden=st.sampled_from([12, 40, 64]),
    prefix=st.sampled_from([(0, 16), (5, 0), (12, 3), (70, 16)]),
    positions=st.sampled_from(["rope", "learned", "none"]),
    mlp_t=st.booleans(),
    size=st.integers(1, 2),
    length=st.sampled_from([1, 5, 17]),
)
@example(hidden=12, prefix=(12, 16), positions="none", mlp_t=True, size=1, length=81)
@example(hidden=12, prefix=(12, 16), positions="learned", mlp_t=True, size=1, length=113)
def test_a_trms_steps_on_odd_shapes(hidden, prefix, positions, mlp_t, size, length):
    model = random_model(
        TRM, hidden_size=hidden, puzzle_emb_ndim=prefix[0], puzzle_emb_len=prefix[1], mlp_t=mlp_t,
        num_puzzle_identifiers=3, pos_encodings=positions, seq_len=length, H_cycles=1, L_cycles=1,
        L_layers=2, expansion=1,
    ).to(KERNEL_DEVICE)  # fmt: skip
    check_same_steps(model, on_kernels(model), size, steps=1)


@pytest.mark.parametrize(
    ("positions", "planned_for"), [(97, 1), (97, 8), (97, 384), (128, 1), (5, 384)]
)
def test_hoppers_mlp_t_tiles_with_a_pending_norm(positions, planned_for):
    if KERNEL_DEVICE.type == "cuda" and not is_hopper(KERNEL_DEVICE):
        pytest.skip("these tiles are for Hopper")
    g = replace(PAPER, hidden=256, heads=4, mlp_t=512)
    plan = choose_plan(g, planned_for, positions, 2, hopper=True)
    with torch.device(KERNEL_DEVICE):
        gate_up = torch.randn(2 * g.mlp_t, positions) * positions**-0.5
        down = torch.randn(positions, g.mlp_t) * g.mlp_t**-0.5
        weights = pack_swiglu(gate_up.half(), down.half(), mlp_t_width(positions))
        sizes = torch.rand(2 * positions, 1) * 4 + 0.5
        values = (torch.randn(2 * positions, g.width) * sizes).half()
        squares = torch.rand(len(values), plan.partials) * 2 * sizes**2 / plan.partials
    got = FusedOps(g, positions, plan).mlp_t(Stream(values, squares), *weights, "")
    wide = [matrix.float() for matrix in weights]
    expected = TorchOps(g, positions).mlp_t(Stream(values.float(), squares), *wide, "")
    assert got.squares is None
    assert max(map(relative_error, got.values, expected.values)) < 3e-3  # in every row


@pytest.mark.parametrize(("kind", "changes"), [(HRM, {}), (TRM, {"mlp_t": True, "L_cycles": 1})])
@pytest.mark.parametrize("key", ["inputs", "puzzle_identifiers"])
def test_an_unchecked_value_outside_its_table_gives_nan_in_its_slot_alone(key, kind, changes):
    model = random_model(kind, puzzle_emb_ndim=40, num_puzzle_identifiers=7, H_cycles=1, **changes)
    tiered, batch = on_kernels(model.to(KERNEL_DEVICE)), random_batch(model, 3)
    batch[key][0], batch[key][2] = -1, 7
    logits = tiered.step(tiered.initial_carry(batch), batch)[1]["logits"]
    assert logits[::2].isnan().all() and logits[1].isfinite().all()


def test_a_step_holds_no_tensor_past_its_last_use(monkeypatch):
    monkeypatch.setattr(FusedOps, "start", lambda *launch: None)  # only the allocations matter
    model = random_model(hidden_size=512, num_heads=8, L_layers=2, seq_len=64, expansion=4)
    tiered, batch = on_kernels(model), random_batch(model, 4)
    carry = tiered.initial_carry(batch)
    peak = peak_memory(lambda: tiered.step(carry, batch), model.device).above_baseline_bytes
    # x, the other level's state, the level's input, and the scratch that the tiers account for.
    accounted = 3 * carry.inner_carry.z_L.nbytes + tiered.tiers.usage(4, 64)["sram"].scratch_bytes
    assert peak == pytest.approx(accounted, rel=0.02)


@pytest.mark.parametrize("rows", [*FEW_ROWS_PLANS, 901, 2048, 4096, 57664])
def test_every_kind_of_plan_on_ragged_rows(rows):
    plan = choose_plan(PAPER, 1, rows, 2, hopper=True)
    check_layer(PAPER, 2, 67 if rows > 256 else 19, plan)


@pytest.mark.parametrize(("positions", "planned_for"), [(129, 1), (256, 1), (217, 64)])
def test_attention_over_several_blocks_and_a_remainder(positions, planned_for):
    plan = choose_plan(PAPER, 1, 4096, 2, hopper=True)  # whose large matmuls interpret quickly
    tile = choose_plan(PAPER, planned_for, positions, 2, hopper=True).attention
    check_layer(PAPER, 2, positions, replace(plan, attention=tile))


@pytest.mark.parametrize("gap", [0, 60, 100, 3000])
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
)
def test_attention_where_a_key_outscores_those_that_set_the_shift(dtype, gap):
    """Every third query gives key 70 a score that is about `gap` above all others."""
    g, positions = Geometry(64, 1, 64, 64, vocab=32, prefix=0, eps=1e-5, theta=None), 150
    x = torch.randn(2, positions, 64)
    x[..., :2] = 0
    x[1, ::3, 0] = x[1, 70, 1] = (8 * gap) ** 0.5
    q, k, v = (torch.eye(64) for _ in range(3))
    k[0, 0] = k[1, 1] = 0
    k[0, 1] = 1
    x, weight = x.flatten(0, 1).to(KERNEL_DEVICE, dtype), torch.cat([q, k, v]).to(KERNEL_DEVICE)
    hopper = KERNEL_DEVICE.type == "cpu" or is_hopper(KERNEL_DEVICE)
    plan = choose_plan(g, 64, positions, dtype.itemsize, hopper)
    got = FusedOps(g, positions, plan).attend(Stream(x), weight.to(dtype), "")
    expected = TorchOps(g, positions).attend(Stream(x.float()), weight, "")
    assert got.isfinite().all()
    tolerance = max(1e-4, 2 * torch.finfo(dtype).eps)
    assert max(map(relative_error, got, expected)) < tolerance  # in every row


@pytest.mark.gpu
def test_swiglu_in_bfloat16_is_within_a_rounding_for_gates_of_every_size():
    g = Geometry(64, 1, 64, 64, vocab=32, prefix=0, eps=1e-5, theta=None)
    x = torch.linspace(-30, 30, 4096, device="cuda").view(64, 64).bfloat16()
    x[:, 0] = 1
    gate, up = torch.eye(64), torch.zeros(64, 64)
    up[:, 0] = 1
    weight, _ = pack_swiglu(torch.cat([gate, up]), gate, 64)
    got = FusedOps(g, 64, default_plan(g, 2)).swiglu(Stream(x), weight.to(x), "")
    torch.testing.assert_close(got.float(), F.silu(x.float()), rtol=2**-8 + 2**-11, atol=1e-4)


@pytest.mark.parametrize(("positions", "theta"), [(64, 1e4), (82, 1e4), (50, None)])
def test_a_whole_head_per_program(positions, theta):
    g = Geometry(128, 2, 64, 256, vocab=32, prefix=0, eps=1e-5, theta=theta)
    plan = choose_plan(g, 64, positions, 2, hopper=True)
    assert plan.attention is None
    check_layer(g, 2, positions, plan)


@settings(max_examples=300)
@given(
    heads=st.integers(1, 16),
    head_dim=st.sampled_from([2, 24, 32, 64, 128, 256]),
    mlp=st.sampled_from([256, 768, 1536]),
    batch=st.integers(1, 1000),
    positions=st.integers(1, 1000),
    paper=st.booleans(),
    itemsize=st.sampled_from([2, 4]),
)
def test_a_plan_divides_its_matrices(heads, head_dim, mlp, batch, positions, paper, itemsize):
    g = replace(PAPER, hidden=heads * head_dim, heads=heads, head_dim=head_dim, mlp=mlp)
    g = PAPER if paper else g
    plan, inner = choose_plan(g, batch, positions, itemsize, hopper=True), g.heads_width
    used = [(plan.out, g.width, inner), (plan.gate_up, 2 * g.mlp, g.width)]
    used.append((plan.down, g.width, g.mlp))
    if plan.attention:
        used.append((plan.qkv, 3 * inner, g.width))
    for tile, n, k in used:
        assert n % tile.n == k % tile.k == 0
    assert plan.partials >= g.width // min(plan.out.n, plan.down.n)
