import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from labkit.hardware.levels import find_levels

SIZES = 2 ** np.arange(14, 30, 0.25)


@given(st.integers(0, 99), st.integers(16, 18), st.integers(22, 26))
def test_steps_are_found_through_noise_and_a_spike(seed, first, second):
    random = np.random.default_rng(seed)
    times = np.select([2**first >= SIZES, 2**second >= SIZES], [22, 145], 350)
    times = times * random.uniform(0.97, 1.03, len(SIZES))
    times[random.integers(22, 28)] *= 3
    levels = find_levels(zip(SIZES, times, strict=True))
    assert [level.latency for level in levels] == pytest.approx([22, 145, 350], rel=0.03)
    assert [level.size for level in levels[:2]] == pytest.approx([2**first, 2**second], rel=0.2)
    assert levels[2].size is None


def test_a_slope_has_no_level():
    assert find_levels(zip(SIZES, SIZES**0.5, strict=True)) == find_levels([]) == []
