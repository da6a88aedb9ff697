import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT

from labkit.errors import Refused, suggestion
from labkit.study import Param
from labkit.study.parameters import (
    common_parameters,
    parse_parameters,
    read_parameter_file,
    resolve,
)

DECLARED = common_parameters(["main", "extra"]) | {
    "batch_sizes": Param(list[int], [1, 8], full=[32]),
    "n": Param(int, 10),
    "flag": Param(bool, True),
    "lr": Param(float, 0.1),
    "tag": Param(str, "a"),
}


@pytest.mark.parametrize(
    ("name", "typed", "expected"),
    [
        ("batch_sizes", "1,8,32", [1, 8, 32]),
        ("batch_sizes", "[1, 8]", [1, 8]),
        ("batch_sizes", 8, [8]),
        ("batch_sizes", ["1e3", 2.0], [1000, 2]),
        ("n", 1e3, 1000),
        ("n", "010", 10),
        ("seed", 0, 0),
        *(("flag", word, False) for word in ("false", "No", 0, "FALSE", False)),
        *(("flag", word, True) for word in ("true", "YES", "1", True)),
        ("lr", "1e-3", 0.001),
        ("tag", "1.10", "1.10"),
        ("preset", "Smoke", "smoke"),
        ("suites", "EXTRA, main", ["extra", "main"]),
        ("out", "runs/{run}", Path.cwd() / "runs" / "{run}"),
    ],
)
def test_values_take_their_declared_type(name, typed, expected):
    assert repr(resolve(DECLARED, {name: typed})[name]) == repr(expected)


@pytest.mark.parametrize(
    ("name", "typed", "advice"),
    [
        *(("batch_sizes", text, "comma") for text in ("1,,8", "", [], "[]")),
        ("batch_sizes", "1,x", "'x' is not a whole number"),
        ("batch_sizes", "[1+1]", "not a whole number"),
        ("batch_sizes", "1,0", "at least 1"),
        *(("n", value, "whole number") for value in (1.5, float("nan"), True, "1e99", [1])),
        ("n", 0, "at least 1"),
        ("flag", "maybe", "true or false"),
        ("tag", 1.1, "use -r"),
        *(("lr", value, "finite") for value in ("nan", float("inf"), "1e999")),
        ("lr", "1e-999", "above 0"),
        ("preset", "quik", "did you mean quick"),
    ],
)
def test_a_bad_value_is_refused_with_its_name_its_value_and_the_fix(name, typed, advice):
    with pytest.raises(Refused, match=re.escape(f"{name}={typed!r}") + f".*{advice}"):
        resolve(DECLARED, {name: typed})


def test_a_given_value_beats_the_preset():
    assert resolve(DECLARED, {})["batch_sizes"] == [1, 8]
    assert resolve(DECLARED, {"preset": "full"})["batch_sizes"] == [32]
    assert resolve(DECLARED, {"preset": "full", "batch_sizes": 2})["batch_sizes"] == [2]


@given(st.lists(st.integers(1, 2**62), min_size=1, unique=True))
def test_every_spelling_of_a_list_agrees(sizes):
    block = "".join(f"\n  - {size}" for size in sizes)
    in_yaml = [parse_parameters(f"x: {text}", "-y")["x"] for text in (sizes, block)]
    for typed in (sizes, str(sizes), ",".join(map(str, sizes)), *in_yaml):
        assert resolve(DECLARED, {"batch_sizes": typed})["batch_sizes"] == sizes


@given(name=st.sampled_from(sorted(DECLARED)), text=st.text() | st.text("[]:,-&*!{}0e.a~' \n"))
def test_any_text_is_read_or_refused_in_one_line(name, text):
    for read in (lambda: {name: text}, lambda: parse_parameters(f"{name}: {text}", "-y")):
        try:
            assert resolve(DECLARED, read()).keys() == DECLARED.keys()
        except Refused as refusal:
            assert "\n" not in str(refusal)


@pytest.mark.parametrize("text", ["010", "1.10", "no", "off", "1:30"])
def test_yaml_keeps_the_spelling(text):
    assert parse_parameters(f"tag: {text}", "-y") == {"tag": text}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_in_any_usual_encoding_with_crlf(tmp_path, encoding):
    (tmp_path / "p.yaml").write_bytes("n: 3\r\ntag: é\r\n".encode(encoding))
    assert read_parameter_file(tmp_path / "p.yaml") == {"n": "3", "tag": "é"}


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (b"PK\x03\x04\0\0", "is not text"),
        (b"- 1\n- 2", "holds a list"),
        (b"n: 1\nn: 2", "line 2: n is given twice"),
        (b"n: {a: 1}", "no nesting"),
        (b"n: [1, null]", "an item of n is empty"),
        (b"n: &n [*n]", "not valid YAML"),
        (b"n: [1", "not valid YAML"),
        (b"n: \x07", "not valid YAML"),
        pytest.param(b"#" * (2**20 + 1), "1 MiB limit", id="large"),
        (None, "No such file"),
    ],
)
def test_a_bad_file_gets_one_line_that_names_it(tmp_path, content, fault):
    if content is not None:
        (tmp_path / "p.yaml").write_bytes(content)
    with pytest.raises(Refused, match=rf"\A.*p\.yaml.*{fault}.*\Z"):
        read_parameter_file(tmp_path / "p.yaml")


def test_a_name_in_the_wrong_case_suggests_that_name():
    assert suggestion("h_layers", ["L_layers", "H_layers"]) == "did you mean H_layers?"


def test_a_recorded_run_is_found_here_or_else_among_labkits_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    typed = "figures/h100/split_kv"
    recorded = common_parameters([])["recorded"]
    assert recorded.resolve("recorded", typed) == ROOT / typed
    (tmp_path / typed).mkdir(parents=True)
    assert recorded.resolve("recorded", typed) == tmp_path / typed
