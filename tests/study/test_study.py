"""A study as a live kernel uses it, with a dictionary for the notebook's globals."""

import cProfile
import errno
import itertools
import json
import os
import pstats
import warnings
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from run_support import contents

from labkit import bench, report
from labkit.errors import Refused, warn
from labkit.report.page import write_page
from labkit.results import Row, read_run
from labkit.results.exports import exports
from labkit.study import Param, Study, watching

POINTS = bench.grid(size=[1, 2, 3])


def start(out, namespace=None, **given):
    namespace = {} if namespace is None else namespace
    namespace.update(out=str(out), device="cpu", **given)
    declared = {"n": Param(int, 1)}
    return Study("toy", namespace, suites=["main", "extra"], parameters=declared, question="Why?")


def draw(size):
    yield Row("a", "draw", torch.rand(()).item() + size)


def test_a_run_stopped_by_the_clock_resumes_to_the_same_results(tmp_path):
    for attempt in (1, 2, 3):
        study = start(tmp_path / "parts", max_seconds=1e-9, suites="main")
        study.sweep("main", POINTS, draw)
        study.save_findings([])
        study.finish()
        run = study.read()
        assert (len(run.results), run.record["finished"]) == (attempt, attempt == 3)
        assert ("incomplete" in (study.folder / "findings.md").read_text()) == (attempt < 3)
    whole = start(tmp_path / "whole")
    whole.sweep("main", POINTS, draw)
    whole.sweep("main", POINTS, draw)  # a cell can be run twice
    assert whole.read().results.equals(run.results)


def test_a_bad_point_is_recorded_and_freed_and_fails_the_run_at_its_end(tmp_path):
    held = []

    def measure(size):
        assert all(reference() is None for reference in held)
        large = torch.zeros(8)
        held.append(weakref.ref(large))
        if size == 1:
            raise RuntimeError("broke")
        if size == 2:
            raise torch.OutOfMemoryError("full")
        yield Row("a", "latency", len(large))

    study = start(tmp_path)
    study.sweep("main", POINTS, measure)
    assert study.read().results["status"].tolist() == ["failed", "out_of_memory", "ok"]
    with pytest.raises(Refused, match=r"size=1.*RuntimeError: broke"):
        study.finish()
    assert read_run(study.folder).record["state"] == "failed"


def test_an_unsupported_point_is_explained_and_is_no_failure(tmp_path):
    def measure(size):
        raise bench.Unsupported("needs <a> GPU")

    study = start(tmp_path, suites="main")
    study.sweep("main", POINTS, measure)
    study.save_findings([])
    study.finish()
    assert "needs &lt;a&gt; GPU" in (study.folder / "findings.md").read_text()
    assert study.read().record["state"] == "finished"


def test_a_parameter_changed_after_the_sweep_cannot_label_its_data(tmp_path):
    namespace = {}
    study = start(tmp_path, namespace, n=1)
    study.sweep("main", POINTS, draw)
    namespace["n"] = 2
    with pytest.raises(Refused, match="n changed"):
        study.save_table("t", pd.DataFrame({"a": [1]}))


def test_changed_code_is_never_mixed_into_a_run(tmp_path):
    study = start(tmp_path)
    study.sweep("main", POINTS[:1], draw)
    with pytest.raises(Refused, match="code of suite main has changed"):
        study.sweep("main", POINTS, lambda size: [Row("a", "draw", size)])


def test_nor_is_it_by_an_attempt_that_leaves_the_changed_suite_out(tmp_path):
    start(tmp_path, suites="main").sweep("main", POINTS, draw)
    study = start(tmp_path, suites="extra")
    study.sweep("main", POINTS, lambda size: [Row("a", "draw", size)])
    with pytest.raises(Refused, match="code of suite main has changed"):
        study.sweep("extra", POINTS, draw)


def test_a_figure_never_lands_beside_another_runs_data(tmp_path):
    first, second = start(tmp_path), start(tmp_path, n=2, overwrite=True)
    first.sweep("main", POINTS, draw)
    second.sweep("main", POINTS, draw)
    with pytest.raises(Refused, match="another run has replaced"):
        first.save_table("t", pd.DataFrame({"a": [1]}))


def test_a_recorded_run_is_copied_not_measured_and_keeps_its_parameters(tmp_path):
    source = start(tmp_path / "a", n=5)
    source.sweep("main", POINTS, draw)
    source.artifact("traces/1.json").write_text("{}")
    study = start(tmp_path / "b", recorded=source.folder)
    study.sweep("extra", POINTS, draw)
    assert study.parameters.n == 5
    assert study.read().results.equals(source.read().results)
    assert study.artifact("traces/1.json").read_text() == "{}"
    with pytest.raises(Refused, match="n was 5 in the recorded run"):
        start(tmp_path / "c", recorded=source.folder, n=6)


def test_a_grid_past_the_limit_is_refused_before_it_is_built():
    with pytest.raises(ValueError, match="100000 points"):
        bench.grid(a=range(10**6), b=range(10**6))


def test_an_endless_sweep_is_refused_before_it_starts(tmp_path):
    with pytest.raises(Refused, match="limit of 100000"):
        start(tmp_path).sweep("main", ({"size": n} for n in itertools.count()), draw)
    assert not list(tmp_path.iterdir())


def test_ten_times_the_points_make_ten_times_the_calls(tmp_path, monkeypatch):
    def calls(count):
        study, points = start(tmp_path / str(count)), bench.grid(size=range(count))
        study.read()
        with cProfile.Profile() as profile:
            study.sweep("main", points, draw)
        return pstats.Stats(profile).total_calls

    monkeypatch.setattr(os, "fsync", lambda _: None)
    calls(2)  # the first sweep fills caches
    fixed = calls(1)  # each sweep looks once through the modules that are imported
    assert 9.5 < (calls(1001) - fixed) / (calls(101) - fixed) < 10.5


@pytest.mark.parametrize("writes", range(8))
def test_a_full_disk_leaves_earlier_results_whole(tmp_path, monkeypatch, writes):
    def fsync(_):
        if next(count) >= writes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    study, count = start(tmp_path), itertools.count()
    study.sweep("main", POINTS, draw)
    before = study.read().results
    with monkeypatch.context() as patch, pytest.raises(Refused, match="No space left"):
        patch.setattr(os, "fsync", fsync)
        study.sweep("extra", POINTS, draw)
    assert read_run(study.folder).results.head(3).equals(before)
    assert not list(study.folder.glob(".*"))
    study = start(tmp_path)
    study.sweep("extra", POINTS, draw)
    assert study.read().results["value"].tolist() == 2 * before["value"].tolist()


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (lambda: Row("v", "loss", True), "loss of v is a bool"),
        (lambda: Row("v", "loss", torch.ones(2)), r"a Tensor of shape \[2\]"),
        (lambda: Row("v", "loss", 1, low=float("nan")), "low of loss of v is nan"),
        (lambda: 1.5, "yields Row objects"),
    ],
)
def test_a_row_that_cannot_be_stored_stops_the_sweep_at_its_first_point(tmp_path, row, cause):
    study = start(tmp_path)
    with pytest.raises(Refused, match=f"at size=1, .*{cause}"):
        study.sweep("main", POINTS, lambda size: [row()])
    assert read_run(study.folder).results.empty
    study.sweep("main", bench.grid(size=np.arange(3)), draw)
    assert study.read().results["size"].tolist() == [0, 1, 2]


def test_a_point_or_a_name_that_cannot_be_stored_is_refused_before_any_write(tmp_path):
    with pytest.raises(Refused, match="shape is a tuple"):
        start(tmp_path).sweep("main", bench.grid(shape=[(1, 2)]), draw)
    with pytest.raises(Refused, match="cannot name a study"):
        Study("my study", {"out": tmp_path}, suites=["main"], parameters={})
    assert not list(tmp_path.iterdir())


def test_warnings_are_kept_with_the_run_and_redrawn_with_it(tmp_path):
    def measure(size):
        warn("during a point")
        warnings.warn("a library's", DeprecationWarning, stacklevel=1)
        yield from draw(size)

    study = start(tmp_path / "a")
    warn(f"before {tmp_path}/x.csv")
    study.sweep("main", POINTS, measure)
    study.save_findings(["## Text"])
    warn("late")
    study.finish()
    assert study.read().record["warnings"] == ["before .../x.csv", "during a point", "late"]
    findings = (study.folder / "findings.md").read_text()
    *blocks, measured_on = findings.split("\n\n")
    assert blocks == [
        "# toy: findings",
        "\\## Text",
        "This run is incomplete: points are missing in extra.",
        "## Warnings",
        "- before .../x.csv\n- during a point\n- late",
        "## Measured on",
    ]
    assert measured_on.startswith(f"{study.read().record['device']}; preset quick; labkit ")

    again = start(tmp_path / "b", recorded=study.folder)
    warn("on the laptop that redraws")
    again.save_findings(["## Text"])
    again.finish()
    assert contents(again.folder) == contents(study.folder)
    assert start(tmp_path / "a").read().record["warnings"] == ["during a point"]


def test_only_what_the_notebook_now_draws_stays(tmp_path, capfd):
    for name in ("old", "new"):
        study = start(tmp_path)
        study.sweep("main", POINTS, draw)
        study.save_table(name, pd.DataFrame({"a": [1]}))
        assert exports(study.folder) == [
            "contents.json",
            f"{name}.csv",
            f"{name}.md",
            f"{name}.tex",
        ]
        study.finish()
        (study.folder / "old.tex").write_text("edited")
    assert [path.name for path in study.folder.glob("old.*")] == ["old.tex"]
    assert f"kept {study.folder / 'old.tex'}" in capfd.readouterr().err


def test_overwriting_removes_the_runs_artifacts_and_no_others(tmp_path):
    def measure(size):
        study.artifact("traces").mkdir(exist_ok=True)
        (study.artifact("traces") / f"{size}.json").write_text("{}")
        yield from draw(size)

    study = start(tmp_path)
    study.artifact("setup.txt").write_text("ours")
    study.sweep("main", POINTS[:1], measure)
    study.finish()
    (study.folder / "artifacts" / "traces" / "mine.txt").write_text("mine")
    study = start(tmp_path)
    study.sweep("main", POINTS, measure)
    study.finish()
    start(tmp_path, overwrite=True).read()
    assert contents(study.folder / "artifacts") == {"traces/mine.txt": b"mine"}
    with pytest.raises(ValueError, match="outside the run's folder"):
        start(tmp_path).artifact("../results.csv")


def test_no_absolute_path_is_published_and_inputs_still_identify_the_run(tmp_path, monkeypatch):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "data.txt").write_text(folder)
    declared = {"file": Param(Path), "folders": Param(list[Path]), "model": Param(str)}
    given = {"file": tmp_path / "a/data.txt", "folders": [tmp_path / "a"]}
    given |= {"model": str(tmp_path / "a"), "out": tmp_path / "out", "device": "cpu"}

    def begin(**changes):
        return Study("toy", given | changes, suites=["main"], parameters=declared)

    study = begin()
    study.sweep("main", POINTS, lambda size: (tmp_path / "absent").read_text())
    study.save_findings([f"Read {study.parameters.file}."])
    page = write_page([study.folder], tmp_path / "report.html").read_text()
    assert "file=.../data.txt" in page and "Read .../data.txt" in page
    published = b"".join([page.encode(), *contents(study.folder).values()])
    assert str(tmp_path.parent).encode() not in published

    monkeypatch.chdir(tmp_path)
    begin().read()
    with pytest.raises(Refused, match="file was"):
        begin(file=tmp_path / "b/data.txt").read()
    with pytest.raises(Refused, match="give the whole path again"):
        begin(file=".../data.txt")


def test_a_folder_that_the_run_makes_does_not_block_resuming(tmp_path):
    given = {"out": tmp_path, "device": "cpu", "cache": str(tmp_path / "cache")}
    for _ in range(2):
        study = Study("toy", given, suites=["main"], parameters={"cache": Param(str)})
        assert study.read().record["parameters"]["cache"] == ".../cache"
        (tmp_path / "cache").mkdir(exist_ok=True)


def test_a_cell_that_is_run_again_withdraws_what_it_drew(tmp_path):
    study = start(tmp_path)
    for cell, name in [("first", "stays"), ("second", "old"), ("second", "new")]:
        watching._before_cell(SimpleNamespace(cell_id=cell))
        study.save_table(name, pd.DataFrame({"a": [1]}))
    study.finish()
    assert {path.stem for path in study.folder.glob("*.tex")} == {"stays", "new"}


def line_figure():
    with report.new_figure(report.COLUMN_IN, 1) as (figure, axes):
        axes.plot([1, 2])
    return figure


def test_the_contents_keep_the_notebooks_order_when_its_cells_are_run_again(tmp_path):
    def listed():
        contents = json.loads((study.folder / "contents.json").read_text())
        assert contents["question"] == "Why?" and "contents.json" in exports(study.folder)
        return [f"{item['kind']} {item['name']}" for item in contents["items"]]

    study = start(tmp_path)
    for name in "zaz":
        watching._before_cell(SimpleNamespace(cell_id=name))
        study.save_figure(name, line_figure())
        study.save_table(name, pd.DataFrame({"a": [1]}))
    assert listed() == ["figure z", "table z", "figure a", "table a"]
    watching._before_cell(SimpleNamespace(cell_id="z"))  # and now it draws nothing
    study.finish()
    assert listed() == ["figure a", "table a"]


def test_a_caption_is_shown_under_its_figure_and_saved_beside_it(tmp_path, monkeypatch):
    shown = []
    monkeypatch.setattr("labkit.study.study.display", shown.append)
    study = start(tmp_path)
    study.save_figure("with", line_figure(), f"50% of *{{x}}*, from {tmp_path}/a.csv")
    study.save_figure("without", line_figure())
    assert [type(output).__name__ for output in shown] == ["Image", "Markdown", "Image"]
    assert shown[1].data == r"50% of \*{x}\*, from .../a.csv"
    captions = {file.name: file.read_text() for file in study.folder.glob("*.caption.*")}
    assert captions == {
        "with.caption.txt": "50% of *{x}*, from .../a.csv\n",
        "with.caption.tex": r"\caption{50\% of {*}\{x\}{*}, from .../a.csv}"
        "\n\\label{fig:toy:with}\n",
    }
