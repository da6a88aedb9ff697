import nbformat
import pytest
from support import python

from labkit.results import read_run
from labkit.study.catalog import built_in


def run_study(out, *arguments, study="split_kv"):
    options = ["--preset", "smoke", "-p", "device", "cpu", "--out", out]
    return python("-m", "labkit", "run", study, *options, *arguments)


def test_it_runs_and_its_derived_numbers_follow_from_its_times(tmp_path):
    done = run_study(tmp_path, "-p", "peak_gb_s", "100", "-p", "model", "smollm2-135m")
    assert done.returncode == 0, done.stderr
    run = read_run(tmp_path / "split_kv")
    assert run.record["finished"]
    figures = {"peers", "splits_q1", "splits_q4", "speedup", "bandwidth", "heuristics"}
    assert {path.stem for path in run.folder.glob("*.png")} == figures | {"ragged", "paged"}

    def at(suite):
        rows = run.results.query(f"suite == '{suite}' and context == 96 and query_len == 4")
        return rows.set_index(["variant", "metric"])["value"]

    grid, splits, paged = at("grid"), at("splits"), at("paged")
    ours, size = grid["labkit"], 2 * 2 * 2 * 64 * (96 * 3 + 4 * 9)
    assert ours["bytes"] == size
    assert ours["bandwidth"] == pytest.approx(size / ours["latency"] / 1e3)
    assert ours["peak_share"] == pytest.approx(ours["bandwidth"] / 100)
    assert ours["speedup"] == pytest.approx(grid["sdpa_flash", "latency"] / ours["latency"])
    time = splits.xs("latency", level="metric")
    assert splits["labkit", "efficiency"] == pytest.approx(time["best"] / time["labkit"])
    assert (
        splits.xs("sweep_latency", level="metric").idxmin()
        == f"packed_{splits['best', 'splits']:g}"
    )
    cost = paged["pages_16", "latency"] / paged["labkit", "latency"]
    assert paged["pages_16", "paging_cost"] == pytest.approx(cost)
    assert set(run.results.query("variant == 'sdpa_cudnn'")["status"]) == {"unsupported"}


BROKEN_AT_THREE = """
from labkit.study import decode_workload
real = decode_workload.flash_attn_with_kvcache
decode_workload.flash_attn_with_kvcache = lambda *a, **k: real(*a, **k) * (k.get("num_splits") != 3)
"""


def test_a_wrong_split_count_is_not_timed_and_fails_the_run(tmp_path):
    notebook = nbformat.read(built_in()["split_kv"], 4)
    next(c for c in notebook.cells if "import Workload" in c.source).source += BROKEN_AT_THREE
    nbformat.write(notebook, tmp_path / "split_kv.ipynb")
    done = run_study(tmp_path / "a", "-p", "suites", "held_out", study=tmp_path / "split_kv.ipynb")
    assert done.returncode == 1, done.stderr
    rows = read_run(tmp_path / "a" / "split_kv").results.query("metric == 'sweep_latency'")
    assert dict(zip(rows["variant"], rows["status"], strict=True)) == {
        "packed_1": "ok",
        "packed_3": "wrong",
    }


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("kv_heads", "5", "kv_heads must divide heads"), ("query_lens", "64", "none can be shorter")],
)
def test_it_refuses_before_measuring(tmp_path, name, value, message):
    done = run_study(tmp_path / "out", "-p", name, value)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    assert message in done.stderr
    assert not (tmp_path / "out").exists()
