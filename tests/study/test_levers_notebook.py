import pytest
from support import python

from labkit.equilibrium import load_block
from labkit.equilibrium.step import PHASES
from labkit.results import read_run


def run_study(out, *arguments):
    options = ["--preset", "smoke", "-p", "device", "cpu", "--out", out]
    return python("-m", "labkit", "run", "speed_levers", *options, *arguments)


def test_it_trains_a_block_and_its_derived_numbers_follow_from_its_times(tmp_path):
    done = run_study(tmp_path)
    assert done.returncode == 0, done.stderr
    run = read_run(tmp_path / "speed_levers")
    figures = {"step_time", "pareto", "effects", "convergence", "memory"}
    assert {path.stem for path in run.folder.glob("*.png")} == figures
    assert load_block(run.folder / "artifacts" / "block.safetensors").recipe["steps"] == 2

    rows = run.results.query("suite == 'step'").set_index(["variant", "metric"])
    value = rows["value"]
    speedups = value.xs("speedup", level="metric")
    assert speedups["hf"] == pytest.approx(value["base", "latency"] / value["hf", "latency"])
    alone = speedups["hf"] * speedups["t80"]
    assert value["hf+t80", "interaction"] == pytest.approx(speedups["hf+t80"] / alone)
    phases = sum(value["base", f"{phase}_time"] for phase in PHASES)
    assert 0.5 * value["base", "latency"] < phases <= value["base", "latency"]
    assert value["base", "cosine"] < value["t80", "cosine"] < value["tuned", "cosine"]
    assert value["t80", "nudged_steps_taken"] == 2 * value["base", "nudged_steps_taken"]
    assert rows.loc[("cmp", "latency"), "status"] == "unsupported"


def test_it_refuses_before_training(tmp_path):
    done = run_study(tmp_path / "out", "-p", "configurations", "hf+fast")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    assert "unknown lever 'fast'" in done.stderr
    assert not (tmp_path / "out").exists()
