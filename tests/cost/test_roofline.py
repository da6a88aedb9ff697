import math

import pytest
import torch

from labkit.cost import Roofline
from labkit.hardware import find_device
from labkit.hardware.device import using_tf32

H100 = Roofline(find_device("NVIDIA H100 80GB HBM3"), torch.bfloat16, l2_gb_s=7000, launch_us=1)


def test_both_regimes_by_hand():
    low, high = H100.analyze("a", 1e11, 1e9), H100.analyze("b", 1e12, 1e9)
    assert (low.intensity, low.regime, high.regime) == (100, "memory-bound", "compute-bound")
    assert (low.ridge, low.attainable_tflops) == pytest.approx((295.34, 335), rel=1e-4)
    assert low.headroom_pct == pytest.approx(100 * (1 - 335 / 989.4))
    assert (high.attainable_tflops, high.headroom_pct) == (989.4, 0)
    assert H100.analyze("c", 1, 0).intensity == math.inf


def test_a_short_kernel_is_bound_by_its_launches():
    found = H100.analyze("a", 10, 10, seconds=4e-6, launches=2)
    assert (found.limit, found.floor_us, found.share_of_roof) == ("launch", 2, 0.5)


def test_cache_hits_are_flagged_and_not_clamped():
    cold, warm = (
        H100.analyze("a", 0, 6.7e6, seconds=1e-6, launches=0, in_l2=x) for x in (False, True)
    )
    assert (cold.share_of_roof, cold.achieved_gb_s) == pytest.approx((2, 6700))
    assert "a cache served" in cold.warning
    assert warm.share_of_roof < 1 and not warm.warning


@pytest.mark.parametrize(("setting", "peak", "name"), [(False, 19.5, "fp32"), (True, 156, "tf32")])
def test_float32_follows_the_tf32_setting_and_records_it(setting, peak, name):
    with using_tf32(setting):
        found = Roofline("a100-sxm4-80gb", torch.float32).analyze("a", 1e9, 1)
    assert (found.attainable_tflops, found.precision) == (peak, name)


@pytest.mark.parametrize(
    ("key", "dtype"),
    [("t4", torch.bfloat16), ("v100-sxm2-16gb", torch.bfloat16), ("h100-sxm", torch.float64),
     ("a100-sxm4-80gb", torch.float8_e4m3fn)],
)  # fmt: skip
def test_a_dtype_that_the_device_lacks_is_named(key, dtype):
    with pytest.raises(ValueError, match=f"{key} has no native peak for {dtype}"):
        Roofline(key, dtype)


@pytest.mark.parametrize("name", ["flops", "bytes", "seconds"])
@pytest.mark.parametrize("value", [-1, math.nan, math.inf, "1"])
def test_a_bad_count_is_named(name, value):
    with pytest.raises(ValueError, match=f"{name} of mine is"):
        H100.analyze("mine", **{"flops": 1, "bytes": 1, name: value})
