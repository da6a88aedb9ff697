"""A workbook of one's own: `init`, `new`, `measure` and `lab`."""

import json
import os
import threading

import pytest
from run_support import RECORD, contents, write
from support import ROOT, python, write_notebook

from labkit.cli import main
from labkit.paths import STUDIES
from labkit.report import significant
from labkit.results import read_run
from labkit.study import exploring, launch
from labkit.study.catalog import built_in
from labkit.study.parameters import common_parameters
from labkit.widgets.point_form import PointRequest


def test_init_copies_the_workbook_and_replaces_no_edit(tmp_path, capsys, monkeypatch):
    assert main(["init", str(tmp_path)]) == main(["init", str(tmp_path)]) == 0
    for study, file in built_in().items():
        assert (tmp_path / "notebooks" / file.name).read_bytes() == file.read_bytes()
        assert read_run(tmp_path / "figures" / "h100" / study).record["finished"]
    copied = contents(tmp_path / "notebooks" / "labkit_studies")
    assert copied == {k: v for k, v in contents(STUDIES).items() if "__pycache__" not in k}
    monkeypatch.chdir(tmp_path / "notebooks")  # where JupyterLab starts a kernel
    assert exploring.new_out().parent == tmp_path / "runs"
    (tmp_path / "start.ipynb").unlink()
    (tmp_path / "notebooks" / "roofline.ipynb").write_text("edited")
    before = contents(tmp_path)
    assert main(["init", str(tmp_path)]) == 2
    assert "roofline.ipynb exists and differs" in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.parametrize("edited", ["labkit_studies/roofline/__init__.py", "roofline.ipynb"])
def test_a_bare_name_says_that_it_passes_over_an_edited_copy(tmp_path, capsys, monkeypatch, edited):
    ran = []
    monkeypatch.setattr(launch, "execute", lambda notebook, *_: ran.append(notebook.path))
    monkeypatch.chdir(tmp_path)
    assert main(["init", "."]) == main(["run", "roofline"]) == 0
    assert not capsys.readouterr().err

    file = tmp_path / "notebooks" / edited
    file.write_text(file.read_text().replace("study.finish()", "pass") + "\n")
    assert main(["run", "roofline"]) == 0
    assert "to use yours, name notebooks/roofline.ipynb" in capsys.readouterr().err
    assert main(["run", "notebooks/roofline.ipynb"]) == 0
    assert not capsys.readouterr().err
    assert ran[1:] == [built_in()["roofline"], tmp_path / "notebooks" / "roofline.ipynb"]
    assert main(["init", "."]) == 2


def check_cites_the_largest_size(run):
    (row,) = run.rows("speedup", size=32).itertuples()
    assert json.loads((run.folder / "numbers.json").read_text()) == {
        "speedup": significant(row.value),
        "speedup_low": significant(row.low),
        "speedup_high": significant(row.high),
        "speedup_size": "32",
    }
    interval = f"95% interval {significant(row.low)} to {significant(row.high)}"
    assert interval in (run.folder / "findings.md").read_text()


def test_a_new_study_runs_reports_and_goes_into_a_paper(tmp_path):
    assert main(["new", str(tmp_path / "sub" / "mine")]) == 0
    command = ["-m", "labkit", "run", "sub/mine.ipynb", "--preset", "smoke", "--out", "a"]
    done = python(*command, "-p", "sizes", "32,8,16", "--report", cwd=tmp_path)
    assert done.stdout == f"{tmp_path / 'a' / 'report.html'}\n", done.stderr
    executed = json.loads((tmp_path / "a" / "mine.ipynb").read_text())
    shown = {kind for c in executed["cells"] for o in c.get("outputs", []) for kind in o["data"]}
    assert shown == {"image/png", "text/markdown", "text/plain"}  # and no widget
    check_cites_the_largest_size(read_run(tmp_path / "a" / "mine"))

    (out := tmp_path / "paper" / "mine").mkdir(parents=True)
    (out / "exports.json").write_text('["stale.pdf"]')
    (out / "stale.pdf").touch(), (out / "notes.txt").touch()
    command = ["-m", "labkit", "paper", "a", "--notebook", "sub/mine.ipynb", "--out", "paper"]
    assert python(*command, cwd=tmp_path).returncode == 0
    assert not (out / "stale.pdf").exists() and (out / "notes.txt").exists()
    assert (out / "latency.pdf").read_bytes() == (tmp_path / "a/mine/latency.pdf").read_bytes()
    assert r"\MineSpeedup}" in (tmp_path / "paper" / "numbers.tex").read_text()


def test_an_explorer_measures_a_point_off_the_grid_with_the_notebooks_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(exploring, "new_out", lambda: tmp_path / "runs" / "one")
    assert main(["new", "mine"]) == 0
    notebook = tmp_path / "mine.ipynb"
    notebook.write_text(
        notebook.read_text().replace("import torch", "import torch, labkit_studies")
    )
    (studies := tmp_path / "labkit_studies").mkdir()
    (studies / "__init__.py").write_text("open('imported', 'w').close()")
    explorer = exploring.explorer("mine", None, tmp_path / "none", "latency", None, {})
    assert "first run will appear here" in explorer.screen.text.value
    write(tmp_path / "on_screen", record=RECORD | {"study": "mine"})
    request = PointRequest(read_run(tmp_path / "on_screen"), "square", {"size": "7"}, "smoke")
    lines = []
    run = read_run(explorer.form._measure(request, lines.append, threading.Event()))
    assert run.results["size"].tolist() == [7] * 3 and any("1/1" in line for line in lines)
    assert (tmp_path / "imported").exists()
    explorer.refresh.click()
    assert explorer.view.run.folder == run.folder


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("my study", "cannot name"),
        ('a"b', "cannot name"),
        ("Roofline", "built-in"),
        ("x", "exists"),
    ],
)
def test_new_refuses(tmp_path, capsys, name, message):
    (tmp_path / "x.ipynb").write_text("mine")
    assert main(["new", str(tmp_path / name)]) == 2
    assert message in capsys.readouterr().err
    assert contents(tmp_path) == {"x.ipynb": b"mine"}


def test_lab_binds_to_loopback_and_leaves_the_token_alone(tmp_path, monkeypatch):
    started = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(os, "execv", lambda _, words: started.extend(words))
    passed_on = ["--no-browser", "--port", "8888", "-y", "--ServerApp.base_url=/a"]
    main(["lab", *passed_on])
    assert "--ServerApp.ip=127.0.0.1" in started and started[-5:] == passed_on
    assert "token" not in " ".join(started).lower()
    assert os.path.samefile(".", ROOT)
    assert main(["lab", "--dir", str(tmp_path)]) == 2


@pytest.mark.parametrize("command", ["paper", "report", "compare", "plot", "draw"])
@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [("run.json", '"format": 1', '"format": 2', "format 2"), ("results.csv", "1.5", "x", "value")],
)
def test_a_newer_or_damaged_run_is_refused_by_name_and_left_untouched(
    tmp_path, capfd, command, name, old, new, message
):
    record = {"study": "roofline", "preset": "smoke", "parameters": {}, "device": "cpu"}
    write(folder := tmp_path / "theirs", record=record)
    (folder / name).write_text((folder / name).read_text().replace(old, new))
    before = contents(tmp_path)
    more = {"compare": [str(folder)], "plot": ["--metric", "latency"]}.get(command, [])
    assert main([command, str(folder), *more, "--out", str(tmp_path / "out")]) == 2
    said = capfd.readouterr().err
    assert message in said and str(folder) in said
    assert contents(tmp_path) == before


def test_a_point_cannot_claim_another_source_and_a_refused_one_erases_nothing(tmp_path, capfd):
    names = "\n".join(f"{name} = None" for name in common_parameters([]))
    code = (
        "from labkit.results import Row\nfrom labkit.study import Study\n"
        "study = Study('toy', globals(), suites=['main'], parameters={})\n"
        "study.sweep('main', [{'source': 'random', 'k': 1}], lambda source, k: [Row('a', 'k', k)])"
    )
    command = ["measure", str(write_notebook(tmp_path / "toy.ipynb", names, code)), "main", "k=3"]
    write(earlier := tmp_path / "a" / "toy")
    before, command = contents(earlier), [*command, "--out", str(tmp_path / "a"), "--overwrite"]
    assert main([*command, "source=real"]) == 2
    assert "here that is random" in capfd.readouterr().err
    assert contents(earlier) == before
    assert main([*command, "source=Random"]) == 0
    assert read_run(earlier).results[["source", "value"]].values.tolist() == [["random", 3]]
    write(tmp_path / "run", [{"source": "real", "k": 1}])
    explorer = exploring.explorer("toy", tmp_path / "run", tmp_path / "none", None, None, {})
    assert list(explorer.form.fields) == ["k"]
