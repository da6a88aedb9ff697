"""`labkit measure`, which runs a notebook's cells in its own process."""

import json
import multiprocessing
import shlex
import threading
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import pytest
from IPython import get_ipython
from run_support import RECORD, write
from support import write_notebook

from labkit.cli import main
from labkit.paths import WORKBOOK
from labkit.report.point_summary import point_summary
from labkit.report.view import View
from labkit.results import read_run
from labkit.results.exports import exports
from labkit.study import context, exploring
from labkit.study.catalog import built_in, find_notebook
from labkit.study.one_point import measure_one
from labkit.study.parameters import common_parameters
from labkit.study.reading import recorded_run
from labkit.widgets.point_form import PointForm, PointRequest

PARAMETERS = "\n".join(f"{name} = None" for name in common_parameters([]))
TOY_RUN = SimpleNamespace(record={"study": "toy"})
STUDY = """
import os, signal, time
from labkit import bench
from labkit.results import Row
from labkit.study import Study

study = Study("toy", globals(), suites=["main", "unwritten"], parameters={})
study.save_numbers({"drawn": 1})

def measure(size, kind):
    if size == 13:
        raise bench.WrongResult("off by 1")
    if size == 14:
        os.kill(os.getpid(), signal.SIGKILL)
    if size == 15:
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(60)
    yield Row("a", "double", 2 * size, "B")

study.sweep("main", bench.grid(size=[1, 2], kind=["x", "y"]), measure)
"""


@pytest.fixture
def measure(tmp_path):
    last = "assert study.parameters.suites != ['main'], 'a cell after the sweep ran'"
    toy = write_notebook(tmp_path / "toy.ipynb", PARAMETERS, STUDY, last)
    options = ["--out", str(tmp_path / "out"), "-p", "device", "cpu"]
    yield lambda *words: main(["measure", str(toy), *words, *options])
    assert context.executor is None and get_ipython() is None


def test_points_add_up_in_one_folder_and_nothing_is_drawn(measure, tmp_path, capfd):
    folder = tmp_path / "out" / "toy"
    assert measure("main", "size=7") == 0
    assert capfd.readouterr().out == f"a double: 14.0 B\n{folder}\n"
    assert measure("MAIN", "kind=y") == 0
    run = read_run(folder)
    assert run.results[["size", "kind"]].values.tolist() == [[7, "x"], [1, "y"]]
    assert run.record["state"] == "finished" and exports(folder) == []


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["main", "size=13"], 1, "wrong: off by 1"),
        (["main", "sise=3"], 2, "did you mean size?"),
        (["main", "-p", "recorded", "x"], 2, "recorded names a run to draw"),
        (["unwritten"], 2, "has no sweep of unwritten"),
        (["main", "size=15"], 143, "interrupted at suite=main size=15 kind=x; to resume"),
    ],
)
def test_the_exit_status_says_what_went_wrong(measure, capfd, words, status, message):
    assert measure(*words) == status
    assert message in capfd.readouterr().err


def test_the_explorer_says_that_a_point_killed_its_process(tmp_path, monkeypatch):
    write_notebook(tmp_path / "toy.ipynb", PARAMETERS, STUDY)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(exploring, "new_out", lambda: tmp_path / "out")
    request = PointRequest(TOY_RUN, "main", {"size": "14"}, "smoke")
    with pytest.raises(ValueError, match="the measuring process died: Killed"):
        exploring._measure("toy", request, print, threading.Event())


def test_the_explorer_measures_no_other_study_than_its_own():
    with pytest.raises(ValueError, match="is of toy, and this notebook measures roofline"):
        exploring._measure("roofline", PointRequest(TOY_RUN, "main", {}, None), print, None)


def test_a_notebook_saved_to_draw_a_run_still_measures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(exploring, "home", lambda: tmp_path)
    write(recorded := tmp_path / "figures" / "h100" / "toy")
    saved = f"{PARAMETERS}\nrecorded = 'figures/h100/toy'\ndevice = 'cpu'"
    write_notebook(tmp_path / "toy.ipynb", saved, STUDY)
    assert main(["measure", "toy.ipynb", "main", "size=7", "--out=one"]) == 0
    assert list(read_run(tmp_path / "one" / "toy").results["value"]) == [14]

    exploring.explorer("toy", recorded, tmp_path / "own", None, None, {}).export.click()
    command = (tmp_path / "runs/exports/toy-1/commands.txt").read_text().splitlines()[-1]
    assert main([*shlex.split(command)[1:], "--out=all"]) == 0
    assert list(read_run(tmp_path / "all" / "toy").results["value"]) == [2, 2, 4, 4]


def test_the_summary_names_the_value_the_model_and_what_differs(tmp_path):
    def run(name, point, **parameters):
        write(tmp_path / name, [point], record=RECORD | {"parameters": parameters})
        return read_run(tmp_path / name)

    earlier = View(run("earlier", {"size": 1}, heads=32, model="large", layers=2), "latency")
    here = run("here", {"size": 3}, heads=4, model="small", layers=2, sizes=[1], model_hash="f")
    assert point_summary(here, earlier) == [
        "latency: a 1.50 µs.",
        "The point is size=3, in preset smoke, with model=small, heads=4, layers=2.",
        "What was on screen differs: it had size=1, model=large, heads=32.",
    ]
    other_layout = run("other", {"heads": 9}, heads=4, model="small")
    assert "small" not in " ".join(point_summary(other_layout, earlier))


def recorded_suites():
    for study in built_in():
        if run := recorded_run(WORKBOOK, study):
            for suite in json.loads((run / "run.json").read_text())["suites"]:
                yield study, suite


@pytest.mark.slow
@pytest.mark.parametrize(("study", "suite"), list(recorded_suites()))
def test_the_form_as_it_opens_measures_every_suite_on_a_cpu(study, suite, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    earlier = read_run(recorded_run(WORKBOOK, study))
    metric = earlier.results.query("suite == @suite")["metric"].iloc[0]
    requests = []
    form = PointForm(lambda request, *_: requests.append(request), None, "smoke")
    form.offer(view := View(earlier, metric, suite))
    form.start.click()
    form.thread.join()

    parameters = {"preset": requests[0].preset, "device": "cpu"}
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["labkit.study.study", "labkit.cost"])
    with ProcessPoolExecutor(1, processes) as pool:
        arguments = (find_notebook(study), parameters, tmp_path, suite, requests[0].point)
        pool.submit(measure_one, *arguments).result()
    run = read_run(tmp_path / study)
    assert set(run.results.query("suite == @suite")["status"]) & {"ok", "unsupported"}
    assert "in preset smoke" in " ".join(point_summary(run, view))
