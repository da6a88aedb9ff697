import pytest

from labkit.report.numbers import render_macros, shown_numbers


def test_a_macro_is_letters_and_its_text_stays_text():
    numbers = {"p99 ms": -1.2345, "share": "50% of a_b", "count": 4096, "absent": float("nan")}
    assert render_macros({"split_kv": shown_numbers(numbers)}).splitlines() == [
        r"\newcommand{\SplitKvPNineNineMs}{\ensuremath{-}1.23}",
        r"\newcommand{\SplitKvShare}{50\% of a\_b}",
        r"\newcommand{\SplitKvCount}{4096}",
    ]


def test_a_tiny_number_is_a_power_of_ten():
    macros = render_macros({"a": shown_numbers({"b": -2.59e-7, "c": "lr=1e-05"})}).splitlines()
    assert macros[0] == r"\newcommand{\AB}{\ensuremath{-}\ensuremath{2.59\times10^{-7}}}"
    assert macros[1] == r"\newcommand{\AC}{lr=1e-05}"


def test_two_numbers_never_share_a_macro():
    with pytest.raises(ValueError, match="no macro name of its own"):
        render_macros({"a": {"b_c": "1"}, "a_b": {"c": "2"}})
