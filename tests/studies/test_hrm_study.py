"""The tiering study: its parity check, its hit rates, and its suites for the papers' models."""

import functools
from dataclasses import replace

import pytest
import torch
from notebook_support import in_fork
from support import CPU, PAPER, first_step, flat, pretend_h100_cache, random_batch, random_model

from labkit import bench
from labkit.cost import count
from labkit.hardware import is_hopper
from labkit.hrm import TRM, TieredHRM, compiled_step
from labkit.kernels.graphs import capture
from labkit.kernels.hrm import TorchOps
from labkit_studies.hrm_tiering import findings, models, papers
from labkit_studies.hrm_tiering import hit_rate as hrm_hit_rate
from labkit_studies.hrm_tiering.parity import check_variant
from labkit_studies.hrm_tiering.residency import residency_steps, size_rows
from labkit_studies.hrm_tiering.results import Results
from labkit_studies.hrm_tiering.variants import build_variant

DEEP = {"hidden_size": 128, "H_layers": 4, "L_layers": 4, "H_cycles": 4, "L_cycles": 8}


def checked(staged=False, **changes):
    model = random_model(forward_dtype="bfloat16", **changes)
    return check_variant("tiered", model, random_batch(model, 2), CPU, staged=staged)


def spoil(monkeypatch, key, change):
    real = TieredHRM.stages

    def spoilt(self, *shape):
        stages = real(self, *shape)

        def finish(*levels):
            states, outputs = stages.finish(*levels)
            return states, outputs | {key: change(outputs[key])}

        return replace(stages, finish=finish)

    monkeypatch.setattr(TieredHRM, "stages", spoilt)


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("key", ["logits", "q_halt_logits", "q_continue_logits"])
@pytest.mark.parametrize("change", [torch.zeros_like, lambda x: x * torch.nan, lambda x: 1.2 * x])
def test_a_wrong_output_is_never_timed(monkeypatch, staged, key, change):
    assert 0 < checked(staged).error < 0.05
    spoil(monkeypatch, key, change)
    with pytest.raises(bench.WrongResult, match="off by"):
        checked(staged)


def test_where_cycles_amplify_rounding_parity_is_checked_at_one(monkeypatch):
    result = checked(**DEEP)
    assert result.note.startswith("at 1×1 cycles")
    assert result.error < 0.05
    assert result.variant.model.config.L_cycles == 8
    spoil(monkeypatch, "logits", torch.zeros_like)
    with pytest.raises(bench.WrongResult, match="logits is off by 1"):
        checked(**DEEP)


@pytest.mark.parametrize(("split", "share"), [(False, 0), (True, 1)])
def test_the_simulated_l_level_fits_50_mib_but_not_one_half_of_it(monkeypatch, split, share):
    pretend_h100_cache(monkeypatch, split)
    model = random_model(**PAPER, seq_len=64)
    reads = hrm_hit_rate.simulate_reads(build_variant("tiered", model, random_batch(model, 1), CPU))
    rows = hrm_hit_rate.hit_rate_rows("tiered", reads, model.config, "SIMULATED", "")
    values = {row.metric: row.value for row in rows}
    assert values["dram_over_weights_l"] == pytest.approx(share, abs=0.1)
    assert values["dram_read_l"] == pytest.approx(values["dram_over_weights_l"] * 26 * 2**20)


def test_counters_of_one_cycle_give_bytes_per_level_call(monkeypatch):
    sectors, dram = hrm_hit_rate._L2_SECTORS, hrm_hit_rate._DRAM_BYTES
    one_cycle = {"1.9.x.L": {sectors: 25, dram: 200}, "1.9.x.H": {sectors: 10, dram: 160}}
    monkeypatch.setattr(hrm_hit_rate, "read_counters", lambda *args, **options: one_cycle)
    config = random_model(H_cycles=3, L_cycles=2).config
    reads = hrm_hit_rate.count_reads(config, [(1, 9, "x")], torch.device("cuda"))[1, 9, "x"]
    values = {
        r.metric: r.value for r in hrm_hit_rate.hit_rate_rows("x", reads, config, "MEASURED", "")
    }
    assert (values["dram_read_l"], values["dram_read_h"]) == (100, 160)
    assert (values["sram_hit_rate_l"], values["sram_hit_rate_h"]) == (0.75, 0.5)


def test_the_probes_alone_are_drawn(tmp_path):
    run = in_fork("hrm_tiering", tmp_path, suites="probes")
    assert [path.stem for path in run.folder.glob("*.png")] == ["memory_analysis"]
    assert "From DRAM, a dependent load takes" in (run.folder / "findings.md").read_text()


def test_the_full_grids_are_the_papers_and_six_shapes_that_a_seed_draws():
    found = {tuple(point.values()) for point in models.paper_points("full")}
    short = {(name, 81, size) for name in ("hrm", "trm", "trm_mlp") for size in (1, 16, 384)}
    assert found == short | {(name, 900, size) for name in ("hrm", "trm") for size in (1, 16, 64)}
    with torch.device("meta"):
        configs = [models.paper_model(name, 81, "full", 0).config for name in models.MODELS]
    assert [(c.positions, c.blocks_per_step) for c in configs] == [(82, 24), (97, 42), (97, 42)]
    assert models.drawn_points("full", 1) == models.drawn_points("full", 1)
    assert models.drawn_points("full", 1) != models.drawn_points("full", 2)
    for seed in range(50):
        drawn = models.drawn_points("full", seed)
        assert [point["model"] for point in drawn] == 2 * list(models.MODELS)
        assert len({point["seq_len"] for point in drawn} - {64, 81, 128, 900}) == 6
        assert all(point["seq_len"] * point["batch_size"] <= 65536 for point in drawn)


@pytest.mark.parametrize("mlp_t", [False, True])
@torch.no_grad()
def test_a_trms_peer_compiles_one_cycle_once_and_gives_the_models_results(mlp_t):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    model = random_model(TRM, H_cycles=3, L_cycles=1, puzzle_emb_ndim=32, mlp_t=mlp_t)
    torch.compiler.reset()
    compiler = functools.partial(torch.compile, backend=backend, fullgraph=True, dynamic=False)
    step, batch = compiled_step(model, compiler), random_batch(model, 2)
    got = flat(*step(model.initial_carry(batch), batch))
    torch.testing.assert_close(got, first_step(model, batch))
    assert len(graphs) == 3


def test_each_evicted_call_reads_its_own_copy_on_every_step(monkeypatch):
    model = random_model(TRM, forward_dtype="bfloat16")
    steps = residency_steps(model, random_batch(model, 2), CPU)
    real, addresses = TorchOps.layer, []

    def layer(self, h, weights, policy):
        addresses.append(weights.down.data_ptr())
        return real(self, h, weights, policy)

    monkeypatch.setattr(TorchOps, "layer", layer)
    for name in ("evicted", "evicted", "resident"):
        steps[name]()
    assert addresses[:6] == addresses[6:12]
    assert (len(set(addresses[:6])), len(set(addresses[12:])), len(addresses)) == (6, 1, 18)


@pytest.mark.parametrize("mlp_t", [False, True])
def test_a_trms_simulated_weights_stay_in_l2_for_both_levels(monkeypatch, mlp_t):
    pretend_h100_cache(monkeypatch)
    model = random_model(TRM, **PAPER | {"L_layers": 2}, seq_len=64, mlp_t=mlp_t)
    reads = hrm_hit_rate.simulate_reads(build_variant("tiered", model, random_batch(model, 1), CPU))
    assert reads["L"].missed == reads["H"].missed == 0
    assert reads["H"].read == pytest.approx(2 * 2 * model.config.block_bytes, rel=0.1)


@pytest.mark.parametrize("mlp_t", [False, True])
def test_the_bound_counts_the_steps_flops(mlp_t):
    model = random_model(TRM, puzzle_emb_ndim=32, mlp_t=mlp_t)
    counted = count(build_variant("eager", model, random_batch(model, 3), CPU).step).flops
    rows = {row.metric: row.value for row in size_rows(model, 3, CPU)}
    assert rows["flops"] == pytest.approx(counted, rel=1e-3)


@pytest.fixture(scope="module")
def trm_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("trm")
    return in_fork("hrm_tiering", out, model="trm_mlp", batch_sizes="1", L_cycles=1, H_cycles=2)


def test_every_suite_runs_with_a_trm_on_the_ladder(trm_run):
    assert set(trm_run.results["status"]) == {"ok", "unsupported"}
    assert set(trm_run.rows("speedup", suite="paper_shapes")["model"]) == set(models.MODELS)
    assert len(trm_run.rows("speedup", suite="unseen_shapes")) == 1
    assert trm_run.value("barriers", model="trm") == 2 * 5
    assert (trm_run.folder / "paper_speedups.png").exists()
    text = (trm_run.folder / "findings.md").read_text()
    assert "2 layers and 2×1 cycles of TRM-MLP" in text
    assert "cannot tell what L2 residency buys a TRM" in text
    (on_chip,) = trm_run.results.query("variant == 'on_chip'").itertuples()
    assert (on_chip.model, on_chip.status) == ("trm", "unsupported")
    assert "would favour the L level" not in text


def as_on_an_h100(run, gain=1.0, latency=1000, copies_over_l2=5, footprints=0.3):
    rows = run.results.query("suite == 'residency'").copy()
    changes = {"residency_gain": gain, "latency": latency, "barriers": 200, "flops": 98 * 791e6}
    for metric, value in changes.items():
        for column in ("value", "low", "high"):
            rows.loc[rows["metric"] == metric, column] = value
    rows.loc[rows["metric"] == "weights_over_l2", "value"] = [0.25, copies_over_l2] * 2
    rows.loc[rows["metric"] == "footprint_over_l2", "value"] = footprints
    parameters = run.record["parameters"] | {"device": "cuda:0"}
    record = run.record | {"device": "NVIDIA H100 80GB HBM3", "parameters": parameters}
    return replace(run, results=rows, record=record)


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ({}, "in L2 makes no measurable difference"),
        ({"gain": 1.2}, "speeds the step up at every shape"),
        ({"gain": 1.2, "copies_over_l2": 1}, "cannot tell"),
        ({"gain": [1.2, 1], "footprints": [0.3, 5]}, "worth 1.200×. That leaves out 1 of 2"),
        ({}, "at most 2.50× for TRM and"),  # 1000 us over 200 x 1.51 + 98
        ({}, "above 1.3× for TRM and TRM-MLP"),
        ({"latency": 500}, "No bound is above 1.3×"),
    ],
)
def test_the_findings_on_residency_report_either_answer(trm_run, changes, verdict):
    run = as_on_an_h100(trm_run, **changes)
    assert verdict in " ".join(findings.sentences(Results(run), papers.sentences(run)))


@pytest.mark.gpu
def test_the_kernel_on_the_chip_passes_the_ladders_check():
    model, device = models.paper_model("trm", 81, "full", 0), torch.device("cuda")
    if not is_hopper(device):
        pytest.skip("this kernel is for Hopper")
    assert 0 < check_variant("on_chip", model, random_batch(model, 1), device).error < 0.05


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["trm", "trm_mlp"])
def test_a_trms_peer_and_both_residency_steps_replay_from_a_graph(name):
    model, device = models.paper_model(name, 81, "quick", 0), torch.device("cuda")
    batch = random_batch(model, 2)
    steps = residency_steps(model, batch, device)
    steps["compiled"] = check_variant("compiled", model, batch, device).variant.step
    for step in steps.values():
        graph, (_, outputs) = capture(step, device)
        graph.replay()
        assert bench.relative_error(outputs["logits"], step()[1]["logits"]) < 1e-3
