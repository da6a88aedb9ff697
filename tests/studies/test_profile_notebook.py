"""The `profile` study, its recorded run, and `labkit profile`."""

import json

import pytest
import torch
from notebook_support import OFFLINE, check_refused, in_fork
from support import CPU, ROOT, python
from trace_support import Program

from labkit.bench import Unsupported, WrongResult
from labkit.cli.profiling import _is_trace
from labkit.cost import Finding
from labkit.report.comparison import compare_folders
from labkit.results import read_run
from labkit_studies.profile import fixes
from labkit_studies.profile.results import Results
from labkit_studies.profile.workloads import Case, prepare

SQUARE = [4096, 4096]
LLAMA = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 32, "vocab_size": 64}
LLAMA |= {"num_attention_heads": 2, "intermediate_size": 48, "max_position_embeddings": 16}


def test_the_command_profiles_a_config_and_leaves_a_run(tmp_path):
    (config := tmp_path / "mine.json").write_text(json.dumps(LLAMA))
    words = ["--phase", "decode", "--length", "8", "--device", "cpu", "--out", tmp_path]
    done = python("-m", "labkit", "profile", config, *words, env=OFFLINE)
    assert done.returncode == 0, done.stderr
    assert "a decode step of mine, with random weights" in done.stdout
    assert "model.layers.*.self_attn" in done.stdout
    run = read_run(tmp_path / "profile")
    assert run.value("latency", "n") >= 20
    operators = Results(run).profiles["decode"].operators
    assert operators["flops"][operators["module"] == "lm_head"].sum() == 2 * 32 * 64
    assert (run.folder / "operators_decode.png").exists()
    assert _is_trace(str(tmp_path / "absent.json.gz")) and not _is_trace("owner/name")


def test_a_slower_trace_fails_the_gate(tmp_path):
    folders = []
    for name, kernel_us in (("a", 200), ("b", 260)):
        trace = Program().call("mm", [SQUARE, SQUARE], kernel_us).save(tmp_path / f"{name}.json")
        assert _is_trace(str(trace))
        folders.append(
            [in_fork("profile", tmp_path / name, trace=trace, suites="workloads").folder]
        )
    assert compare_folders(*folders, 3, (), ()).gate() == 1
    assert compare_folders(*reversed(folders), 3, (), ()).gate() == 0


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"model": "./nowhere"}, "no folder or file"),
        ({"trace": __file__}, "export_chrome_trace"),
        ({"phase": "train"}, "phase applies only to a model"),
        ({"model": "toy-96", "graph": True}, "needs a CUDA device"),
    ],
)
def test_bad_input_is_refused_before_measuring(tmp_path, parameters, message):
    check_refused("profile", tmp_path, message, **parameters)


def test_a_folder_gives_its_own_weights_and_nothing_is_unpickled(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    (tmp_path / "pytorch_model.bin").write_bytes(b"no pickle")
    case = Case(str(tmp_path), "prefill", 1, 4)
    first = prepare(case, torch.float32, CPU, seed=1)
    assert "random weights" in first.description
    first.model.save_pretrained(tmp_path)
    second = prepare(case, torch.float32, CPU, seed=2)
    assert "its own weights" in second.description
    assert torch.equal(first.model.lm_head.weight, second.model.lm_head.weight)
    with pytest.raises(Unsupported, match="16 positions"):
        prepare(case._replace(phase="decode", length=16), torch.float32, CPU, seed=0)


@pytest.mark.parametrize("model", ["toy-vit", "toy-hrm"])
def test_a_model_without_a_cache_trains_and_has_no_decode_step(model):
    workload = prepare(Case(model, "train", 2, 9), torch.float32, CPU, seed=0)
    workload.run()
    assert any(x.grad is not None and x.grad.any() for x in workload.model.parameters())
    with pytest.raises(Unsupported, match="decode"):
        prepare(Case(model, "decode", 2, 9), torch.float32, CPU, seed=0)


def test_a_fix_compiles_the_named_modules_alone_and_is_checked(monkeypatch):
    compiled = []
    monkeypatch.setattr(torch, "compile", lambda forward, **_: compiled.append(forward) or forward)
    before, after = (prepare(Case("toy-96", "prefill", 1, 4), torch.float32, CPU, 0) for _ in "ab")
    finding = Finding("fuse", 1, "", ("model.layers.*.mlp",))
    run = fixes.apply_finding(finding, after, CPU)
    assert [type(forward.__self__).__name__ for forward in compiled] == ["LlamaMLP"] * 2
    assert fixes.check_fix(before.run, run, seed=0) == 0
    with pytest.raises(WrongResult):
        fixes.check_fix(before.run, lambda: 0 * run(), seed=0)


def test_the_recorded_run_bears_out_its_claims():
    results = Results(read_run(ROOT / "figures" / "h100" / "profile"))
    assert len(results.totals) == 7 and (results.totals["attributed_share"] >= 0.98).all()
    assert len(results.fixes) >= 3
    assert (results.fixes["measured"] / results.fixes["predicted"]).between(0.75, 1.25).all()
    for stored in results.profiles.values():
        rows = stored.operators
        under = rows[rows["time_us"] < 0.95 * rows["floor_us"]]
        assert all("fits L2" in note for note in under["note"])
