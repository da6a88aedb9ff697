"""A user's functions, as the parameter `contestants` names them."""

import inspect
import sys
from pathlib import Path

import pytest
import torch
from support import KERNEL_DEVICE

from labkit.errors import Refused
from labkit.results import Row
from labkit.study import Param, Study, fingerprint, import_path, load_contestants, track_contestants

TRITON = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(x, y):
    at = tl.arange(0, 4)
    tl.store(y + at, 2 * tl.load(x + at))

def fn(x):
    y = torch.empty_like(x)
    kernel[(1,)](x, y)
    return y
"""


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    load_contestants(None)


def write(name, text="def fn(): return 1"):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_a_function_comes_with_its_name_tolerance_and_source(tmp_path):
    write("my.py", "def fn(): return 1\nfn.tolerance = 0.02\ndef other(): return 2")
    fn, other = load_contestants(["my.py:fn", "my.py:other", f"{tmp_path}/my.py:fn"])
    assert (fn.name, fn.function(), fn.tolerance, fn.file) == ("fn", 1, 0.02, tmp_path / "my.py")
    assert other.tolerance is None and other.function.__globals__ is fn.function.__globals__
    assert inspect.getsource(other.function).startswith("def other")


def test_a_triton_kernel_runs_even_from_a_file_named_like_the_library():
    pytest.importorskip("triton")
    write("triton.py", TRITON)
    (found,) = load_contestants(["triton.py:fn"])
    assert found.function(torch.ones(4, device=KERNEL_DEVICE)).tolist() == [2] * 4


def test_names_grow_until_they_differ():
    for name in ("a/k.py", "b/k.py", "my.py"):
        write(name, "def fn(): pass\ndef sdpa(): pass\ndef all(): pass")
    texts = ["a/k.py:fn", "b/k.py:fn", "my.py:fn", "my.py:sdpa", "my.py:all"]
    names = [each.name for each in load_contestants(texts, reserved=["SDPA"])]
    assert names == ["a_k_fn", "b_k_fn", "my_fn", "my_sdpa", "my_all"]
    write("c/a/k.py")
    with pytest.raises(Refused, match="named like another variant"):
        load_contestants(["a/k.py:fn", "c/a/k.py:fn"])


@pytest.mark.parametrize(
    ("text", "source", "message"),
    [
        ("my.py", "", "FILE.py:FUNCTION"),
        ("mine.py:fn", "", "there is no file .*mine.py"),
        ("my.py:fun", "def fn(): pass", "has no function fun; did you mean fn"),
        ("my.py:fn", "fn = 3", "is of type int"),
        ("my.py:fn", "\ndef fn(:", "SyntaxError.*line 2"),
        ("my.py:fn", "\nimport absent_module", "line 2 raised ModuleNotFoundError"),
        ("my.py:fn", "raise SystemExit(0)", "line 1 raised SystemExit"),
        *[
            ("my.py:fn", f"def fn(): pass\nfn.tolerance = {value}", "the tolerance of fn is")
            for value in ("1", "-0.1", "float('nan')", "'0.1'", "False", "(0.1, 0.1)")
        ],
    ],
)
def test_bad_input_is_refused_by_name(text, source, message):
    write("my.py", source)
    with pytest.raises(Refused, match=message):
        load_contestants([text])


@pytest.mark.parametrize(
    ("source", "package"),
    [
        ("from beside import K\ndef fn(): return K", False),
        ("def fn():\n    import beside\n    return beside.K", False),
        ("from . import beside\ndef fn(): return beside.K", True),
    ],
)
def test_an_edit_to_a_file_beside_it_is_loaded_and_changes_the_hash(source, package):
    write("kernels_of_mine/my.py", source)
    if package:
        write("kernels_of_mine/__init__.py", "")
    hashes = []
    for value in (1, 22, 1):
        write("kernels_of_mine/beside.py", f"K = {value}")
        (found,) = load_contestants(["kernels_of_mine/my.py:fn"])
        assert found.function() == value
        fingerprint.note_loaded()  # as after each cell
        hashes.append(found.source_hash)
    assert hashes[0] == hashes[2] != hashes[1]


def test_a_cuda_file_that_it_names_is_in_the_hash():
    write("my.py", "SOURCES = ['kernel.cu']\ndef fn(): pass")
    hashes = set()
    for text in ("// one", "// two"):
        write("kernel.cu", text)
        hashes.add(load_contestants(["my.py:fn"])[0].source_hash)
    assert len(hashes) == 2


def test_another_module_never_stands_in_for_the_one_beside_it():
    for folder in "ab":
        write(f"{folder}/my.py", "from beside import K\ndef fn(): return K")
        write(f"{folder}/beside.py", f"K = {folder!r}")
    assert [load_contestants([f"{x}/my.py:fn"])[0].function() for x in "ab"] == ["a", "b"]
    with pytest.raises(Refused, match=r"the name beside is taken by .*a/beside\.py"):
        load_contestants(["a/my.py:fn", "b/my.py:fn"])
    load_contestants([])
    assert "beside" not in sys.modules and str(Path("a").absolute()) not in sys.path


def test_a_path_starts_where_the_command_was_typed_or_at_the_workbooks_root(tmp_path, monkeypatch):
    for name in ("start.ipynb", "my.py", "notebooks/own.py", "elsewhere/own.py"):
        write(name)
    monkeypatch.chdir("notebooks")
    found = load_contestants(["my.py:fn", "own.py:fn"])
    assert [each.file.parent for each in found] == [tmp_path, tmp_path / "notebooks"]
    monkeypatch.setenv("PWD", str(tmp_path / "elsewhere"))
    monkeypatch.setattr(import_path, "_papermill_command", lambda: ["papermill", "--cwd", "."])
    assert load_contestants(["own.py:fn"])[0].file.parent == tmp_path / "elsewhere"


def test_a_run_resumes_only_with_the_source_that_it_measured(tmp_path):
    def measure_with(text, before_the_sweep=lambda: None):
        given = {"contestants": text, "out": "out", "device": "cpu"}
        study = Study("s", given, suites=["a"], parameters={"contestants": Param(list[str])})
        contestants = load_contestants(study.parameters.contestants)
        track_contestants(study, contestants)
        before_the_sweep()
        study.sweep("a", [{}], lambda: [Row(x.name, "value", x.function()) for x in contestants])
        return study.read()

    write("my.py")
    run = measure_with(f"{tmp_path}/my.py:fn", lambda: write("my.py", "def fn(): return 2"))
    assert run.value("value") == 1 and str(tmp_path) not in (run.folder / "run.json").read_text()
    with pytest.raises(Refused, match=r"holds another run \(contestants was"):
        measure_with("my.py:fn")
    write("my.py")
    assert measure_with("my.py:fn").record["id"] == run.record["id"]
