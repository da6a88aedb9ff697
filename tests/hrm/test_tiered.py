import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    DEVICES,
    GOLDEN,
    GOLDEN_TRM,
    PAPER,
    check_golden_evaluation,
    check_same_steps,
    first_step,
    flat,
    pretend_h100_cache,
    random_batch,
    random_model,
)

from labkit.bench import relative_error
from labkit.hrm import TRM, MemoryTierManager, TieredHRM, tiers
from labkit.kernels.graphs import capture

gpu = pytest.mark.gpu
PAPER_TRM = PAPER | {"L_layers": 2, "puzzle_emb_ndim": 512}


def check_error_is_within_twice_the_baselines(model, batch):
    exact = first_step(model.with_config(forward_dtype="float32"), batch)
    baseline, ours = first_step(model, batch), first_step(TieredHRM(model), batch)
    for key in ("logits", "z_H", "z_L"):
        allowed = 2 * relative_error(baseline[key], exact[key])
        assert relative_error(ours[key], exact[key]) <= allowed < 0.1, key
        assert ours[key].dtype == baseline[key].dtype
    for key in ("q_halt_logits", "q_continue_logits"):  # too few numbers for a norm to be steady
        torch.testing.assert_close(ours[key], exact[key], atol=0.08, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", GOLDEN + GOLDEN_TRM)
def test_it_matches_the_original(name, device):
    check_golden_evaluation(name, TieredHRM, device)


@given(
    heads=st.integers(1, 3),
    head_dim=st.sampled_from([2, 6, 16, 24]),
    puzzle=st.sampled_from([0, 5, 70]),
    positions=st.sampled_from(["rope", "learned"]),
    cycles=st.tuples(st.integers(1, 2), st.integers(1, 3)),
    size=st.integers(1, 4),
    length=st.integers(1, 20),
)
def test_it_follows_the_baseline(heads, head_dim, puzzle, positions, cycles, size, length):
    model = random_model(
        hidden_size=heads * head_dim + (positions == "learned") * heads + 8 * heads,
        num_heads=heads, puzzle_emb_ndim=puzzle, num_puzzle_identifiers=3, pos_encodings=positions,
        H_cycles=cycles[0], L_cycles=cycles[1], seq_len=length,
    )  # fmt: skip
    check_same_steps(model, TieredHRM(model), size)


@given(
    hidden=st.sampled_from([12, 20, 48]),
    prefix=st.sampled_from([(0, 16), (5, 0), (12, 3), (70, 16)]),
    positions=st.sampled_from(["rope", "learned", "none"]),
    mlp_t=st.booleans(),
    size=st.integers(1, 3),
    length=st.sampled_from([1, 7, 16, 130]),
)
def test_it_follows_a_trm(hidden, prefix, positions, mlp_t, size, length):
    model = random_model(
        TRM, hidden_size=hidden, puzzle_emb_ndim=prefix[0], puzzle_emb_len=prefix[1], mlp_t=mlp_t,
        num_puzzle_identifiers=3, pos_encodings=positions, seq_len=length, L_layers=2, H_cycles=1,
    )  # fmt: skip
    check_same_steps(model, TieredHRM(model), size, steps=2)


@pytest.mark.parametrize("changes", [{}, {"kind": TRM}, {"kind": TRM, "mlp_t": True}])
def test_bfloat16_error_on_a_cpu(changes):
    sizes = {"hidden_size": 64, "seq_len": 81, "puzzle_emb_ndim": 64}
    model = random_model(forward_dtype="bfloat16", **sizes, **changes)
    check_error_is_within_twice_the_baselines(model, random_batch(model, 2))


@gpu
@pytest.mark.parametrize(
    ("size", "length", "changes"),
    [
        *((size, length, {}) for size in (1, 8, 32) for length in (64, 128)),
        *((size, 81, {"puzzle_emb_ndim": 512}) for size in (1, 3, 7, 100)),
        (1, 1, {}),
        (70, 30, {}),
        (2, 900, {"puzzle_emb_ndim": 512}),
        (9, 50, {"pos_encodings": "learned", "forward_dtype": "float16"}),
        (40, 81, {"hidden_size": 256, "num_heads": 8}),
        (3, 200, {"hidden_size": 384, "num_heads": 3}),
        (5, 33, {"hidden_size": 72, "num_heads": 3, "vocab_size": 100}),
    ],
)
def test_16_bit_error_on_a_gpu(size, length, changes):
    model = random_model(**PAPER | changes, seq_len=length).cuda()
    check_error_is_within_twice_the_baselines(model, random_batch(model, size))


@gpu
@pytest.mark.parametrize(
    ("size", "length", "changes"),
    [
        *((size, 81, {"mlp_t": mlp_t}) for size in (1, 16, 384) for mlp_t in (False, True)),
        (2, 900, {}),
        (3, 81, {"pos_encodings": "none"}),
        (2, 200, {"mlp_t": True}),
        (30, 9, {"mlp_t": True, "forward_dtype": "float16"}),
        (5, 33, {"mlp_t": True, "hidden_size": 72, "num_heads": 3}),
    ],
)
def test_a_trms_16_bit_error_on_a_gpu(size, length, changes):
    cycles = {"H_cycles": 1, "L_cycles": 1}  # random mlp_t blocks amplify rounding quickly
    model = random_model(TRM, **PAPER_TRM | cycles | changes, seq_len=length).cuda()
    check_error_is_within_twice_the_baselines(model, random_batch(model, size))


@gpu
def test_graphs_follow_new_batches_and_shapes():
    model = random_model(puzzle_emb_ndim=40, num_puzzle_identifiers=3).cuda()
    tiered = TieredHRM(model)
    with torch.inference_mode():
        check_same_steps(model, tiered, 2)
    for size in (*range(1, 11), 2):
        check_same_steps(model, tiered, size, length=9 if size % 2 else 70)


@gpu
@pytest.mark.parametrize(
    ("size", "length", "config"),
    [
        *((*shape, PAPER) for shape in [(1, 64), (1, 128), (8, 64), (32, 128)]),
        *((size, 81, PAPER_TRM | {"kind": TRM, "mlp_t": True}) for size in (1, 32)),
        (2, 200, PAPER_TRM | {"kind": TRM, "mlp_t": True}),
    ],
)
def test_overlapped_kernels_give_the_same_bits_as_serial_ones(size, length, config):
    model = random_model(**config, seq_len=length).cuda()
    batches = [random_batch(model, size) for _ in range(2)]  # alternating exposes a stale read
    serial = TieredHRM(model, tiers=MemoryTierManager(model, hints=False), dependent_launch=False)
    expected, overlapped = [first_step(serial, batch) for batch in batches], TieredHRM(model)
    for repeat in range(200):
        got = first_step(overlapped, batches[repeat % 2])
        assert all(torch.equal(got[key], value) for key, value in expected[repeat % 2].items())


@gpu
def test_it_runs_inside_a_callers_graph_where_a_bad_token_gives_nan():
    model = random_model().cuda()
    tiered, batch = TieredHRM(model), random_batch(model, 2)
    carry = tiered.initial_carry(batch)
    graph, result = capture(lambda: tiered(carry, batch), model.device)
    batch["inputs"].fill_(6)
    expected = first_step(model, batch)["logits"]
    batch["inputs"][0, 3] = 10**9
    graph.replay()
    assert result[1]["logits"][0].isnan().all()
    torch.testing.assert_close(result[1]["logits"][1], expected[1], atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match="outside the vocabulary"):
        tiered(carry, batch)


@pytest.mark.parametrize("device", DEVICES)
def test_results_belong_to_the_caller_and_weights_to_the_tiers(device):
    model = random_model()
    tiered = TieredHRM(model).to(device)
    batch = random_batch(tiered, 2)
    carry, outputs = tiered(tiered.initial_carry(batch), batch)
    before = copy.deepcopy(flat(carry, outputs))
    for weight in model.parameters():
        weight.data.zero_()
    tiered(carry, random_batch(tiered, 2))
    torch.testing.assert_close(flat(carry, outputs), before, atol=0, rtol=0)
    torch.testing.assert_close(first_step(copy.deepcopy(tiered), batch), before, atol=0, rtol=0)
    with pytest.raises(ValueError, match="forward_dtype"):
        tiered.half()


@pytest.mark.parametrize("key", ["lm_head.weight", "H_level.layers.0.mlp.down_proj.weight"])
def test_tiers_that_hold_other_weights_are_refused(key):
    model = random_model()
    manager = MemoryTierManager(model)
    assert TieredHRM(model, tiers=manager).tiers is manager
    model.inner.state_dict()[key][0, 0] += 1
    with pytest.raises(ValueError, match="other weights"):
        TieredHRM(model, tiers=manager)


def test_saving_the_tiered_form_and_an_impossible_shape_are_refused():
    tiered = TieredHRM(random_model())
    with pytest.raises(TypeError, match="save the HRM"):
        tiered.state_dict()
    with pytest.raises(ValueError, match="batch_size=-1"):
        tiered.tiers.usage(-1, 8)


def test_the_tiers_account_for_the_papers_model_by_hand():
    usage = MemoryTierManager(random_model(**PAPER)).usage(8, 64)
    level, state = 26 * 2**20, 8 * 64 * 512 * 2
    sram, dram = usage["sram"], usage["dram"]
    assert (sram.weight_bytes, sram.weight_read_bytes) == (level, 4 * level)
    assert (dram.weight_bytes, dram.weight_read_bytes) == (level + 68 * 512 * 2 + 8, 2 * level)
    assert (sram.transfers_in, sram.transfer_in_bytes) == (4, 4 * state)
    assert (dram.transfers_in, dram.transfer_in_bytes) == (2, 2 * state)
    assert sram.peak_bytes == level + 7 * state


def test_hints_are_set_only_where_the_tier_fits_and_the_kernels_can_use_them(monkeypatch):
    model = random_model(**PAPER)
    manager = MemoryTierManager(model, sram_bytes=50 * 2**20)
    assert manager.cache_policy("L", 1, 64) == "evict_normal"
    monkeypatch.setattr(tiers, "is_hopper", lambda device: True)
    assert [manager.cache_policy(level, 1, 64) for level in "LH"] == ["evict_last", "evict_first"]
    assert manager.fits(32, 64)
    assert not manager.fits(32, 128)
    assert manager.cache_policy("L", 32, 128) == "evict_normal"
    unhinted = MemoryTierManager(model, hints=False, sram_bytes=50 * 2**20)
    assert unhinted.cache_policy("L", 1, 64) == "evict_normal"


def test_a_trm_has_one_tier_of_blocks_which_both_levels_keep_in_l2(monkeypatch):
    monkeypatch.setattr(tiers, "is_hopper", lambda device: True)
    model = random_model(TRM, **PAPER_TRM, H_cycles=3, L_cycles=6, num_puzzle_identifiers=100)
    manager = MemoryTierManager(model, sram_bytes=50 * 2**20)
    assert [manager.cache_policy(level, 1, 81) for level in "LH"] == ["evict_last"] * 2
    sram, dram = manager.usage(1, 81).values()
    assert (sram.weight_bytes, sram.weight_read_bytes) == (13 * 2**20, 21 * 13 * 2**20)
    # Each puzzle has one row in the table. The 15 positions of zeros after it have none.
    assert (dram.weight_bytes, dram.weight_read_bytes) == ((68 + 100) * 512 * 2 + 8, 0)


@pytest.mark.parametrize("changes", [{"mlp_t": True}, {"pos_encodings": "learned"}])
def test_stages_refuse_a_length_that_the_weights_do_not_have(changes):
    with pytest.raises(ValueError, match="seq_len=9"):
        TieredHRM(random_model(TRM, **changes)).stages(1, 10)


def test_the_scratch_of_mlp_t_counts_its_parts_where_it_is_split(monkeypatch):
    pretend_h100_cache(monkeypatch)
    sizes = PAPER | {"L_layers": 1, "seq_len": 81, "puzzle_emb_ndim": 512}
    manager = MemoryTierManager(random_model(TRM, **sizes, mlp_t=True))
    state = 97 * 512 * 2
    assert manager.usage(1, 81)["sram"].scratch_bytes == 2 * state + 4 * 2 * state
    assert manager.usage(16, 81)["sram"].scratch_bytes == 16 * (2 * state + 4 * state)
