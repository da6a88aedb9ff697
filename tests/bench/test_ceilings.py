import pytest
import torch
from support import CPU, DEVICES

from labkit import bench
from labkit.bench import ceilings


@pytest.mark.parametrize(("last_cache", "cache"), [(2**17, "cold"), (2**20, "warm")])
def test_a_copy_counts_both_directions_in_decimal_gigabytes(monkeypatch, last_cache, cache):
    time = bench.Timing((1000 / 1024,), "wall", "warm", "")  # a MiB in this is a GiB in 1 ms
    monkeypatch.setattr(ceilings, "time_variants", lambda works, _: dict.fromkeys(works, time))
    monkeypatch.setattr(ceilings, "last_cache_bytes", lambda _: last_cache)
    rows = ceilings.dram_rows(CPU, 2**20)
    assert {row.variant: round(row.value, 1) for row in rows} == {"read": 1073.7, "copy": 2147.5}
    assert {row.cache for row in rows} == {cache}


@pytest.mark.parametrize("device", DEVICES)
def test_the_matmul_probe_leaves_the_tf32_setting_as_it_was(device):
    with ceilings.using_tf32(True):
        assert ceilings.matmul_work("fp32", 128, torch.device(device))().shape == (128, 128)
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
