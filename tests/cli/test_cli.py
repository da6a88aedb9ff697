"""The command and plain papermill, on a toy study in a real kernel."""

import json
import os
import signal
import subprocess
import sys
import time

import papermill
import pytest
from support import environment, python, write_notebook

from labkit.cli import main
from labkit.results import read_run
from labkit.study.catalog import read_notebook
from labkit.study.parameters import common_parameters

NAMES = [*common_parameters([]), "batch_sizes", "n", "lr", "tag"]
PARAMETERS = "\n".join(f"{name} = None" for name in NAMES)
STUDY = """
import os, sys, time
from pathlib import Path
from labkit import bench
from labkit.results import Row
from labkit.study import Param, Study

study = Study("toy", globals(), suites=["main"], parameters={
    "batch_sizes": Param(list[int], [1, 2, 3]), "n": Param(int, 1), "lr": Param(float, 0.1),
    "tag": Param(str, "a"),
})

def measure(size):
    fate = os.environ.get("FATE") if size == 2 else None
    if fate == "killed":
        os.kill(os.getpid(), 9)
    if fate == "wrong":
        raise bench.WrongResult("off by 1")
    if fate == "hangs":
        (study.folder / "pid").write_text(str(os.getpid()))
        time.sleep(600)
    yield Row("a", "pid", os.getpid(), note=sys.executable)

study.sweep("main", bench.grid(size=study.parameters.batch_sizes), measure)
study.finish()
"""


@pytest.fixture
def toy(tmp_path):
    return write_notebook(tmp_path / "toy.ipynb", PARAMETERS, STUDY)


def labkit(*arguments, **options):
    return python("-m", "labkit", *arguments, **options)


def test_a_notebook_imports_the_files_beside_it(tmp_path):
    (folder := tmp_path / "mine").mkdir()
    (folder / "kernels.py").write_text("TILE = 16")
    write_notebook(folder / "toy.ipynb", PARAMETERS, "from kernels import TILE", STUDY)
    done = labkit("run", "mine/toy.ipynb", "--out", "out", cwd=tmp_path)
    assert done.returncode == 0, done.stderr


def test_list_gives_each_study_and_its_question(capsys):
    assert main(["list"]) == 0
    assert "hrm_tiering          Does keeping HRM's fast module" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run hrm_teiring", "unknown study hrm_teiring; did you mean hrm_tiering?"),
        ("run hrm_tiering -p batch_size 64", "did you mean batch_sizes"),
        ("run hrm_tiering -p batch-sizes 64", "did you mean batch_sizes"),
        ("run -y {batch_size:\t64}", "-y"),
        ("run -p batch_sizes 1 8 32", "-p batch_sizes 1,8,32"),
        ("run -p hf_token hunter2", "unknown parameter hf_token"),
        ("run -f absent.yaml", "absent.yaml: No such file"),
        ("run absent.ipynb", "absent.ipynb: No such file"),
        ("draw absent", "does not exist"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(tmp_path, capsys, arguments, message):
    assert main([*arguments.split(" "), "--out", str(tmp_path / "out")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert "hunter2" not in line
    assert not list(tmp_path.iterdir())


def test_the_source_notebook_is_never_overwritten(toy, capsys):
    before = toy.read_bytes()
    assert main(["run", str(toy), "--out", str(toy.parent), "--overwrite"]) == 2
    assert "would overwrite" in capsys.readouterr().err
    assert toy.read_bytes() == before


def test_a_run_uses_this_python_literal_paths_and_the_documented_precedence(tmp_path):
    toy = write_notebook(tmp_path / "toy.ipynb", PARAMETERS, STUDY, kernel="colleague")
    other = tmp_path / "jupyter" / "kernels" / "python3"
    other.mkdir(parents=True)
    spec = {"argv": ["false"], "language": "python", "display_name": "other"}
    (other / "kernel.json").write_text(json.dumps(spec))
    (tmp_path / "p.yaml").write_text("n: 010\nlr: 5\ntag: file")
    (tmp_path / "empty.yaml").touch()
    done = labkit(
        "run", toy, "-p", "tag", "1.10", "-y", "{lr: 1e-3, tag: y}", "-f", "p.yaml",
        "-f", "empty.yaml", "--out", "new/{run}",
        cwd=tmp_path, env={"JUPYTER_PATH": str(other.parents[1])},
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    run = read_run(tmp_path / "new" / "{run}" / "toy")
    assert [run.record["parameters"][name] for name in ("n", "lr", "tag")] == [10, 0.001, "1.10"]
    assert set(run.results["note"]) == {sys.executable}
    for told in ("empty.yaml is empty", "n=10 lr=0.001", "0/3", "size=1", "3/3", str(run.folder)):
        assert told in done.stderr
    assert not {"\r", "\x1b"} & set(done.stderr)


def test_a_value_refused_inside_the_notebook_gets_one_line(toy, tmp_path):
    done = labkit("run", toy, "-p", "n", "1.5", "--out", tmp_path / "out")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "n='1.5'" in done.stderr
    assert not (tmp_path / "out").exists()


def test_a_killed_kernel_keeps_its_points_and_resumes(toy, tmp_path):
    command = ("run", toy, "--out", tmp_path / "out")
    done = labkit(*command, env={"FATE": "killed"})
    assert done.returncode == 1
    assert "the kernel died at suite=main size=2" in done.stderr
    before = read_run(tmp_path / "out" / "toy")
    assert (before.record["state"], before.record["finished"]) == ("failed", False)
    assert labkit(*command).returncode == 0
    after = read_run(before.folder)
    first, second, third = after.results["value"]
    assert before.results["value"].item() == first != second == third
    assert after.record["finished"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_marks_the_run_and_leaves_no_kernel(toy, tmp_path, number):
    command = [sys.executable, "-m", "labkit", "run", toy, "--out", tmp_path / "out"]
    pid = tmp_path / "out" / "toy" / "pid"
    with subprocess.Popen(command, env=environment({"FATE": "hangs"})) as process:
        while not (pid.exists() and pid.read_text()):
            assert process.poll() is None
            time.sleep(0.1)
        process.send_signal(number)
        assert process.wait(60) == 128 + number
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid.read_text()), 0)
    run = read_run(pid.parent)
    assert (run.record["state"], run.record["point"]["size"]) == ("interrupted", 2)
    assert len(run.results) == 1


def test_a_wrong_point_fails_the_run_after_the_others_are_measured(toy, tmp_path):
    done = labkit("run", toy, "--out", tmp_path / "out", env={"FATE": "wrong"})
    assert done.returncode == 1
    assert "off by 1" in done.stderr
    assert read_run(tmp_path / "out" / "toy").results["status"].tolist() == ["ok", "wrong", "ok"]
    assert main(["draw", str(tmp_path / "out" / "toy")]) == 2  # not built in: nothing is guessed


@pytest.mark.parametrize(
    ("tagged", "given", "message"),
    [
        (True, ["batch_size", "64"], "did you mean batch_sizes?"),
        (True, ["tag", "1.10"], "use -r"),
        (False, ["n", "2"], "exactly one cell tagged"),
    ],
)
def test_plain_papermill_is_checked_too(tmp_path, tagged, given, message):
    toy = write_notebook(tmp_path / "toy.ipynb", PARAMETERS, STUDY, tagged=tagged)
    out = tmp_path / "out"
    done = python("-m", "papermill", toy, tmp_path / "o.ipynb", "-p", "out", out, "-p", *given)
    assert done.returncode
    assert message in done.stderr
    assert not out.exists()


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("sys.exit(0)", "it called sys.exit(0)"),
        ("%nonsense", "`%nonsense` not found"),
        ("%%capture\n1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_notebook_that_stops_early_fails_and_names_its_cell(tmp_path, cell, cause):
    cells = PARAMETERS, STUDY.replace("study.finish()", ""), cell, "study.finish()"
    toy = write_notebook(tmp_path / "toy.ipynb", *cells)
    done = labkit("run", toy, "--out", tmp_path / "out")
    assert done.returncode == 1
    assert f"code cell 3 (`{cell.split()[0]}`)" in done.stderr and cause in done.stderr
    assert read_run(tmp_path / "out" / "toy").record["state"] == "failed"

    done = labkit("paper", tmp_path / "out", "--notebook", toy, "--out", tmp_path / "paper")
    assert done.returncode == 1
    assert f"code cell 3 (`{cell.split()[0]}`)" in done.stderr and cause in done.stderr
    assert not (tmp_path / "paper").exists()


def test_plain_papermill_fails_too_where_a_cell_exits(tmp_path):
    toy = write_notebook(tmp_path / "toy.ipynb", PARAMETERS, STUDY, "sys.exit()", "study.finish()")
    done = python("-m", "papermill", toy, tmp_path / "o.ipynb", "-p", "out", tmp_path)
    assert done.returncode and "it called sys.exit()" in done.stderr


def test_a_wrong_point_fails_a_notebook_that_never_calls_finish(tmp_path):
    toy = write_notebook(tmp_path / "copy.ipynb", PARAMETERS, STUDY.replace("study.finish()", ""))
    done = labkit("run", toy, "--out", tmp_path / "out", env={"FATE": "wrong"})
    assert done.returncode == 1 and "off by 1" in done.stderr
    assert read_run(tmp_path / "out" / "toy").record["state"] == "failed"


WARNING = STUDY.replace(
    "    fate =", "    warnings.warn('clocks not steady', RuntimeWarning)\n    fate ="
)
WARNING = "import warnings" + WARNING.replace(
    "study.finish", "study.save_findings([])\nstudy.finish"
)


@pytest.mark.parametrize("command", [["run"], ["measure", "main"]], ids=lambda words: words[0])
def test_a_studys_warning_reaches_the_terminal_and_the_run(tmp_path, command):
    toy = write_notebook(tmp_path / "toy.ipynb", PARAMETERS, WARNING)
    done = labkit(command[0], toy, *command[1:], "--out", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("clocks not steady") == 1
    run = read_run(tmp_path / "out" / "toy")
    assert run.record["warnings"] == ["clocks not steady"]
    assert command != ["run"] or "- clocks not steady" in (run.folder / "findings.md").read_text()


def test_an_executed_copy_keeps_its_values_and_its_edits(tmp_path):
    toy = write_notebook(tmp_path / "toy.ipynb", PARAMETERS, STUDY, "study.folder")
    (long := tmp_path / ("t" * 105)).mkdir()
    first = ("run", toy, "-p", "n", "7", "-p", "tag", "in /usr/bin", "--out", tmp_path / "a")
    done = labkit(*first, "--overwrite", env={"TMPDIR": str(long)})
    assert done.returncode == 0, done.stderr
    executed = tmp_path / "a" / "toy.ipynb"
    assert str(tmp_path) not in executed.read_text()

    assert labkit("run", executed, "-p", "lr", "2", "--out", tmp_path / "b").returncode == 0
    parameters = read_run(tmp_path / "b" / "toy").record["parameters"]
    assert [parameters[name] for name in ("n", "lr", "tag")] == [7, 2, "in /usr/bin"]
    assert "overwrite = True" not in read_notebook(executed).text

    executed.write_text(edited := executed.read_text().replace("off by 1", "my note"))
    assert f"kept {executed}" in labkit(*first).stderr
    assert executed.read_text() == edited and (tmp_path / "a" / "toy.2.ipynb").exists()


def test_what_plain_papermill_injected_becomes_the_default(toy, tmp_path):
    copy = tmp_path / "copy.ipynb"
    papermill.execute_notebook(toy, copy, {"n": 7, "out": "elsewhere"}, prepare_only=True)
    (parameters, _), _ = read_notebook(copy).cells
    exec(parameters, values := {})
    assert (values["n"], values["out"]) == (7, None)
