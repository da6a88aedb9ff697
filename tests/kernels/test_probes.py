import pytest
import torch
from support import KERNEL_DEVICE

pytest.importorskip("triton")

from labkit.bench.probes import random_cycle
from labkit.kernels import probes


def test_the_chase_goes_on_from_where_it_stopped():
    table = random_cycle(128 * 50, seed=1).to(KERNEL_DEVICE)
    cursor = table.new_zeros(1)
    for total in (7, 14):
        probes.chase(table, cursor, 7)
        assert cursor.item() == probes.chase_reference(table, 0, total) != 0


def test_the_smallest_kernel_stores_one_word():
    words = torch.zeros(2, device=KERNEL_DEVICE)
    probes.smallest(words)
    assert words.tolist() == [1, 0]


@pytest.mark.parametrize("passes", [1, 3])
def test_the_stream_reads_every_word_once_a_pass(passes):
    data = torch.randint(1, 99, (6 * probes.STREAM_BLOCK,), dtype=torch.int32, device=KERNEL_DEVICE)
    sums = data.new_zeros(2, dtype=torch.int64)
    probes.stream(data, sums, passes)
    assert sums.sum().item() == probes.stream_reference(data, passes)
    probes.shared_stream(data, sums, passes)
    assert sums.tolist() == [probes.stream_reference(data, passes)] * 2
    with pytest.raises(ValueError, match="multiple"):
        probes.stream(data[1:], sums, passes)
