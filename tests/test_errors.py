import math

import numpy as np
import pytest

from labkit.errors import positive_number, suggestion, whole_number


@pytest.mark.parametrize(
    ("word", "known", "ending"),
    [
        ("Btach_Size", ["batch_size", "seq_len"], "did you mean batch_size?"),
        ("llama", ["Llama", "Qwen"], "did you mean Llama?"),
        ("zzz", ["smoke", "quick"], "the choices are smoke, quick"),
    ],
)
def test_a_suggestion_names_the_near_miss_or_every_choice(word, known, ending):
    assert suggestion(word, known) == ending


def test_of_many_names_only_the_nearest_are_listed():
    known = [f"card-{number}" for number in range(100)] + ["h100-sxm", "h100-pcie"]
    ending = suggestion("h100", known)
    assert ending.startswith("the nearest are h100-sxm, h100-pcie")
    assert ending.count(",") < 8


@pytest.mark.parametrize("value", [3, 3.0, np.int64(3)])
def test_a_whole_number_comes_back_as_an_int(value):
    assert type(whole_number("layers", value)) is int
    assert whole_number("layers", value) == 3


@pytest.mark.parametrize("value", [0, -1, 2.5, True, "3", None, math.nan, math.inf, 2**31])
def test_anything_else_is_refused_by_name(value):
    with pytest.raises(ValueError, match=r"layers is .*whole number from 1"):
        whole_number("layers", value)


@pytest.mark.parametrize("value", [0, -1.0, True, "1", None, math.nan, math.inf])
def test_a_positive_number_is_finite_and_above_zero(value):
    assert positive_number("rate", 0.5) == 0.5
    with pytest.raises(ValueError, match=r"rate is .*above 0"):
        positive_number("rate", value)


def test_of_many_names_one_clear_match_is_named_alone():
    others = [f"other_{number}" for number in range(40)]
    assert suggestion("batch_size", ["batch_sizes", *others]) == "did you mean batch_sizes?"
    both = suggestion("batch_size", ["batch_sizes", "largest_batch_size", *others])
    assert both.startswith("the nearest are batch_sizes, largest_batch_size")
