import pandas as pd
import pytest
import torch

from labkit import bench, report
from labkit.bench import samplers
from labkit.bench.ablation import lever_grid
from labkit.report import pareto_front
from labkit.report.figures import render_figure


@pytest.fixture
def make(monkeypatch):
    """a halves the time and b quarters it, but together they gain no more than b. c is inexact."""
    clock = [0.0]
    monkeypatch.setattr(samplers, "now_us", lambda: clock[0])

    def make(a, b, c):
        def work():
            clock[0] += (1e5 if b else 2e5 if a else 4e5) / (1 + c)
            return torch.tensor([3.0, 4.0 * (not c)])

        return work

    return make


def by_name(rows):
    return {(row.variant, row.metric): row for row in rows}


def test_the_grid_has_singles_pairs_and_full():
    assert list(lever_grid(list("abcd"), ["c+a+b"])) == [
        "base", *"abcd", "a+b", "a+c", "a+d", "b+c", "b+d", "c+d", "a+b+c", "full",
    ]  # fmt: skip
    assert list(lever_grid(["x", "y"])) == ["base", "x", "y", "x+y"]


def test_effects_interactions_and_accuracy_are_the_known_ones(make):
    rows = bench.ablate(make, ["a", "b", "c"], "cpu", changing=["c"], samples=6)
    wanted = {
        ("a", "speedup"): 2, ("full", "speedup"): 8, ("a+b", "interaction"): 0.5,
        ("a+c", "interaction"): 1, ("c", "cosine"): 0.6, ("c", "norm_ratio"): 0.6,
        ("full", "parity_error"): 0,
    }  # fmt: skip
    assert {key: by_name(rows)[key].value for key in wanted} == pytest.approx(wanted)
    figures = report.ablation_figures(rows, "50% of $x$")
    assert list(figures) == ["step_time", "pareto", "effects"]
    assert [bar.get_width() for bar in figures["effects"].axes[0].patches] == [2, 4, 2]


def test_a_lever_that_changes_the_result_unannounced_is_wrong_and_not_timed(make):
    rows = bench.ablate(make, ["a", "b", "c"], "cpu", samples=2)
    assert {row.variant for row in rows if row.status == "wrong"} == {"c", "a+c", "b+c", "full"}
    assert ("c", "speedup") not in by_name(rows)
    assert render_figure(report.ablation_figures(rows)["step_time"], ("png",))


def test_a_result_in_a_reused_buffer_is_still_checked():
    out = torch.zeros(2)
    rows = bench.ablate(lambda a: lambda: out.fill_(not a), ["a"], "cpu", samples=1)
    assert by_name(rows)["a", "latency"].status == "wrong"


@pytest.mark.parametrize(
    ("levers", "options", "message"),
    [
        (["a"], {"changing": ["z"]}, "unknown lever 'z'"),
        (["a"], {"more": ["a+z"]}, "unknown lever 'z'"),
        (["a"], {"tolerance": 1}, "zeros would pass"),
        (["a", "a"], {}, "different names"),
        ("ab", {}, "a list"),
        (["full"], {}, "cannot be called"),
    ],
)
def test_bad_input_is_named(make, levers, options, message):
    with pytest.raises(ValueError, match=message):
        bench.ablate(make, levers, "cpu", **options)


def test_the_front_holds_what_nothing_faster_matches():
    times = pd.Series({"slow": 9, "fast": 1, "twin": 2, "worse": 3})
    cosines = pd.Series({"slow": 0.999, "fast": 0.9, "twin": 0.900001, "worse": 0.8})
    assert pareto_front(times, cosines) == ["fast", "slow"]


def test_one_that_fails_while_it_is_timed_loses_only_its_own_times():
    def make(a, b):
        calls = iter(range(2 if a and b else 10**9))
        return lambda: torch.ones(1 + 0 * next(calls))

    rows = by_name(bench.ablate(make, ["a", "b"], "cpu", samples=2))
    statuses = {name: row.status for (name, metric), row in rows.items() if metric == "latency"}
    assert statuses == {"base": "ok", "a": "ok", "b": "ok", "a+b": "failed"}


def test_bases_own_error_is_raised(make):
    with pytest.raises(TypeError, match="unexpected keyword argument 'd'"):
        bench.ablate(make, ["a", "b", "d"], "cpu")


def test_both_parts_of_a_complex_result_are_checked():
    z = torch.tensor([1 + 1j])
    rows = bench.ablate(lambda a: z.conj if a else z.clone, ["a"], "cpu", samples=1)
    assert by_name(rows)["a", "latency"].status == "wrong"
