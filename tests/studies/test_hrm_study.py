"""The tiering study: its parity check, its hit rates, and a run that has no batch sizes."""

from dataclasses import replace

import pytest
import torch
from notebook_support import in_fork
from support import CPU, PAPER, pretend_h100_cache, random_batch, random_model

from labkit import bench
from labkit.hrm import TieredHRM
from labkit_studies.hrm_tiering import hit_rate as hrm_hit_rate
from labkit_studies.hrm_tiering.parity import check_variant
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
