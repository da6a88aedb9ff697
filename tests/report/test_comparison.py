import math

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from run_support import RECORD, contents, write

from labkit.cli import main
from labkit.report.comparison import compare_folders
from labkit.results import Row, writer


def near(value, metric="latency", unit="us", spread=0.01, variant="a", **more):
    low, high = value * (1 - spread), value * (1 + spread)
    return Row(variant, metric, value, unit, low=low, high=high, **more)


def pair(folder, old, new, **record):
    write(folder / "a" / "toy", [{"size": 1}], lambda _: old)
    write(folder / "b" / "toy", [{"size": 1}], lambda _: new, record=RECORD | record)
    return [folder / "a" / "toy"], [folder / "b" / "toy"]


def absent(status, variant="a", metric="latency"):
    return Row(variant, metric, status=status, note="why")


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        (near(100), near(110), "worse"),
        (near(100), near(90), "better"),
        (near(100), near(104), "same"),  # not surely past the tolerance
        (near(100), near(130, spread=0.25), "same"),
        (near(100, "bandwidth", "GB/s"), near(90, "bandwidth", "GB/s"), "worse"),
        (near(2, "speedup", "x"), near(3, "speedup", "x"), "better"),
        (near(0.9, "accuracy", "fraction"), near(0.8, "accuracy", "fraction"), "worse"),
        (Row("a", "peak_memory", 100, "B"), Row("a", "peak_memory", 200, "B"), "worse"),
        (near(4, "splits", ""), near(8, "splits", ""), "changed"),
        (near(100, label="ESTIMATED"), near(200, label="ESTIMATED"), "changed"),
        (near(100), near(1, unit="ms"), "changed"),
        (Row("a", "latency", 100, "us"), Row("a", "latency", 200, "us"), "no interval"),
        (near(100), absent("wrong"), "broke"),
        (near(100), absent("out_of_memory"), "broke"),
        (near(100), absent("unsupported"), "broke"),
        (near(2, "speedup_over_sdpa", "x"), near(1, "speedup_over_sdpa", "x"), "worse"),
        (near(2, "test_loss", "nats"), near(3, "test_loss", "nats"), "worse"),
        (absent("failed"), absent("failed"), "same"),
    ],
)
def test_verdicts(tmp_path, old, new, verdict):
    found = compare_folders(*pair(tmp_path, [old], [new]), 3)
    assert found.rows["verdict"].tolist() == [verdict]
    assert found.regressions == (verdict in ("worse", "broke"))
    assert f"1 {verdict}" in found.text()


@given(*[st.floats(1e-3, 1e6)] * 2, *[st.floats(0, 0.5)] * 2)
def test_the_interval_holds_the_ratio_and_decides(tmp_path_factory, a, b, spread_a, spread_b):
    runs = pair(
        tmp_path_factory.mktemp("x"), [near(a, spread=spread_a)], [near(b, spread=spread_b)]
    )
    there, back = (compare_folders(*x, 0).rows.iloc[0] for x in (runs, runs[::-1]))
    assert there.low <= there.ratio == b / a <= there.high
    assert math.isclose(there.low * back.high, 1)
    assert (there.verdict == "worse") == (there.low > 1) == (back.verdict == "better")


def test_the_command_names_what_differs_and_fails_only_when_asked(tmp_path, capsys):
    steady = near(5, variant="=b")
    pair(tmp_path, [near(100), steady], [near(150), steady], device="another")
    command = ["compare", str(tmp_path / "a"), str(tmp_path / "b")]
    assert main([*command, "--out", str(tmp_path / "all.csv")]) == 0
    printed = capsys.readouterr().out
    assert "device was cpu, and is now another" in printed
    assert "size=1 a latency: 100 to 150 us, 1.500× (1.470 to 1.530)" in printed
    saved = pd.read_csv(tmp_path / "all.csv")
    assert saved[["variant", "verdict"]].values.tolist() == [["a", "worse"], ["'=b", "same"]]
    command.append("--fail-on-regression")
    assert main(command) == 1
    assert main([*command, "--tolerance", "50"]) == main([*command, "--variant", "=b"]) == 0
    assert main([*command, "--metric", "latncy"]) == main([*command, "--tolerance", "nan"]) == 2


def test_a_point_that_crashed_is_a_regression_under_any_filter(tmp_path):
    runs = pair(tmp_path, [near(100)], [absent("failed", "all", "point")])
    assert compare_folders(*runs, 3, ["latency"], ["a"]).regressions == 1


def test_runs_with_nothing_in_common_do_not_pass(tmp_path):
    with pytest.raises(ValueError, match="no point in common"):
        compare_folders(*pair(tmp_path / "x", [near(1)], [near(1, variant="b")]), 3)
    with pytest.raises(ValueError, match="no study is in both"):
        compare_folders(*pair(tmp_path / "y", [near(1)], [near(1)], study="other"), 3)


def test_the_gate_does_not_pass_what_it_could_not_judge(tmp_path, capsys):
    old, new = ([near(1), Row("a", "energy", joules, "J")] for joules in (1, 2))
    (a,), (b,) = pair(tmp_path, old, new)
    command = ["compare", str(a), str(b), "--fail-on-regression"]
    assert main(command) == 0
    assert "energy: B/A is 2.000" in capsys.readouterr().out
    assert main([*command, "--metric", "energy"]) == 2
    assert "no row has an interval" in capsys.readouterr().err
    writer.mark(b, "interrupted")
    assert main(command) == 2
    assert f"{b} is unfinished" in capsys.readouterr().err


def test_out_replaces_only_a_comparison(tmp_path):
    (a,), (b,) = pair(tmp_path, [near(1)], [near(1)])
    command, before = ["compare", str(a), str(b), "--out"], contents(tmp_path)
    assert main([*command, str(a / "results.csv")]) == main([*command, str(a)]) == 2
    assert contents(tmp_path) == before
    assert [main([*command, str(tmp_path / "all.csv")]) for _ in range(2)] == [0, 0]
