"""`labkit.race`: the run folder that it leaves, and the commands that read it."""

import functools
import json
import sys
import time

import pytest
import torch
from support import ROOT, python

import labkit
from labkit import bench, race
from labkit.bench import timing
from labkit.errors import LabkitWarning, Refused
from labkit.report.comparison import compare_folders
from labkit.report.page import write_page
from labkit.results import read_run
from labkit.results.exports import exports
from labkit.study import context, import_path
from labkit.study.catalog import find_runs, notebook_of
from labkit.study.shell import run_cells

PAIR = {"torch": lambda x: 2 * x, "mine": lambda x: x + x}


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timing, "_LONGEST_WARM_UP_US", 0)
    monkeypatch.setattr(context, "figure_formats", ("png",))
    monkeypatch.setattr(import_path, "_is_set", False)  # which running cells sets


def run_race(functions=PAIR, out="runs/norm", **options):
    points = bench.grid(size=[16, 64])
    return race(functions, lambda size: torch.randn(size), points, out=out, samples=6, **options)


def text(run, name):
    return (run.folder / name).read_text()


def test_a_race_is_an_ordinary_run_that_redraws_without_its_functions(tmp_path, capsys):
    def slow(x):
        time.sleep(0.002)
        return 2 * x

    state = torch.get_rng_state()
    run = run_race({"slow": slow, **PAIR, "zeros": torch.zeros_like}, flops=lambda size: size)
    assert torch.equal(state, torch.get_rng_state())
    assert run.folder == tmp_path / "runs" / "norm" and run.record["finished"]
    assert str(tmp_path) not in text(run, "run.json")
    assert set(run.rows("latency")["variant"]) == {"slow", "torch", "mine"}
    assert run.value("speedup", variant="mine", size=16) > 5
    rate = run.value("flop_rate", variant="mine", size=64)
    assert rate == pytest.approx(64e-6 / run.value("latency", variant="mine", size=64))
    assert 0 < run.value("share_of_roof", variant="mine", size=64) < 1

    printed = capsys.readouterr().out
    assert "latency of zeros" in printed and "wrong, output has an error of 1," in printed
    answer = text(run, "findings.md").split("\n\n")[1]
    assert "the fastest of the others" in answer and "slow " not in answer.partition(":")[0]
    assert "zeros gives a wrong result at both points" in text(run, "findings.md")
    assert "float32" in text(run, "latency.caption.txt")
    assert "wall time, with warm caches" in text(run, "latency.caption.txt")
    assert "zeros gives a wrong result" in text(run, "share_of_roof.caption.txt")
    assert r"\NormMineSpeedup}" in text(run, "numbers.tex")
    items = json.loads(text(run, "contents.json"))["items"]
    assert [item["name"] for item in items] == ["latency", "share_of_roof", "summary"]
    assert "data:image/png" in write_page([run.folder], tmp_path / "page.html").read_text()

    notebook = notebook_of(run.folder)
    assert notebook.study == "norm"
    run_cells(notebook.cells, {"recorded": str(run.folder), "out": "again"})
    for name in exports(run.folder):
        assert (tmp_path / "again" / "norm" / name).read_bytes() == (run.folder / name).read_bytes()


def test_racing_again_measures_afresh_and_keeps_the_earlier_race(tmp_path):
    scale = [2]
    functions = {"torch": PAIR["torch"], "mine": lambda x: scale[0] * x}
    functions["mine"].tolerance = 0.01
    first = run_race(functions)
    assert first.record["tolerances"] == {"mine": 0.01}
    (first.folder / "summary.tex").write_text("edited")
    (first.folder / "notes.txt").write_text("mine")
    scale[0] = 3  # which no fingerprint of the source could see
    second = run_race(functions)
    assert second.rows("latency", variant="mine").empty
    assert "wrong" in text(second, "summary.tex") and text(second, "notes.txt") == "mine"
    earlier = read_run(first.folder / "earlier" / "1")
    assert earlier.results.equals(first.results) and text(earlier, "summary.tex") == "edited"
    assert find_runs(tmp_path / "runs") == [second.folder]
    assert "broke" in set(compare_folders([earlier.folder], [second.folder], 3).rows["verdict"])


def test_two_races_are_compared_whatever_their_folders_are_called():
    before, after = (run_race({"mine": PAIR["mine"]}, out).folder for out in ("old", "new"))
    rows = compare_folders([before], [after], 3).rows
    assert rows[rows["metric"] == "latency"]["ratio"].notna().tolist() == [True, True]


def test_a_module_that_was_edited_since_its_import_is_refused(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    file = tmp_path / "edited_kernel.py"
    file.write_text("def f(x): raise NotImplementedError")
    import edited_kernel

    monkeypatch.setitem(sys.modules, "edited_kernel", sys.modules.pop("edited_kernel"))
    run = run_race({"mine": edited_kernel.f})
    assert "No function was timed" in text(run, "findings.md")
    file.write_text("def f(x): return x")
    with pytest.raises(Refused, match=r"edited_kernel\.py changed after it was imported"):
        run_race({"mine": edited_kernel.f})


def test_any_keyword_dtype_and_shape_can_be_swept_into_any_folder():
    def make_inputs(N, dtype, shape, causal):
        if dtype == torch.float64 and N == 8:
            raise bench.Unsupported("too large")
        return {"x": torch.randn(N, *shape, dtype=dtype)}

    points = bench.grid(N=[2, 8], dtype=[torch.float32, torch.float64], shape=[(2, 3)])
    points = [point | {"causal": point["N"] == 2} for point in points]
    run = race({"a & b": PAIR["mine"]}, make_inputs, points, out="my race", samples=2)
    assert run.record["study"] == "my_race" and run.folder.name == "my race"
    assert text(run, "summary.csv").startswith("N,dtype,causal,Function,")
    assert "| True |" in text(run, "summary.md")
    assert "shape = 2×3" in text(run, "latency.caption.txt")
    assert len(run.rows("latency")) == 3 and "too large" in text(run, "findings.md")


def test_a_figure_that_cannot_be_drawn_does_not_lose_the_race():
    with pytest.warns(LabkitWarning) as caught:
        run = run_race({"核": PAIR["mine"]})
    assert any("the figure latency is left out" in str(each.message) for each in caught)
    assert len(run.rows("latency")) == 2 and "summary.md" in exports(run.folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"functions": [torch.exp]}, "give the functions by name"),
        ({"functions": {"all": torch.exp}}, "'all' cannot name a function"),
        ({"functions": {"mine": torch.ones(1)}}, "mine is of type Tensor"),
        ({"make_inputs": lambda size: None}, "make_inputs returned None"),
        ({"make_inputs": lambda size: torch.ones(size, device="meta")}, "'meta' is not known"),
        ({"points": []}, "one or more points"),
        ({"points": {"size": [4]}}, "one or more points"),
        ({"tolerance": 1}, "an output of zeros has an error of 1"),
        ({"flops": lambda size: -size}, "flops is -4"),
        ({"cache": "hot"}, "cold or warm"),
        ({"samples": 0}, "samples is 0"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, options, message):
    given = {"functions": PAIR, "make_inputs": lambda size: torch.ones(size), "out": "runs/x"}
    with pytest.raises(ValueError, match=message):
        race(**{**given, "points": [{"size": 4}], **options})
    assert not list(tmp_path.iterdir())


def test_a_folder_that_holds_something_else_is_left_alone(tmp_path):
    run = run_race({"mine": lambda x: 1 / 0})
    record = {name: value for name, value in run.record.items() if name != "made_by"}
    (run.folder / "run.json").write_text(json.dumps(record))
    with pytest.raises(Refused, match="holds a run of the study norm"):
        run_race()
    with pytest.raises(ValueError, match="holds files"):
        run_race(out="runs")
    assert read_run(run.folder).record == record


def test_the_guides_example_runs_and_takes_at_most_twelve_lines(monkeypatch):
    page = (ROOT / "docs" / "guides" / "racing.md").read_text()
    code = page.partition("```py\n")[2].partition("```")[0]
    assert len(code.splitlines()) <= 12
    monkeypatch.setitem(vars(labkit), "race", functools.partial(race, samples=2))
    exec(code, names := {})
    assert len(names["run"].rows("latency")) == 9
    assert r"\NormRsqrtSpeedup}" in text(names["run"], "numbers.tex")


def test_the_name_is_exported_without_torch():
    assert labkit.race is race and "race" in labkit.__all__
    code = "import sys, labkit; assert not hasattr(labkit, 'rase') and 'torch' not in sys.modules"
    assert python("-c", code).returncode == 0
