"""A captured graph is safe from the end of other graphs."""

import gc

import pytest
import torch

from labkit.kernels import capture

pytestmark = pytest.mark.gpu


@pytest.mark.filterwarnings("error")
def test_a_matmul_replays_after_another_graph_has_ended():
    device = torch.device("cuda")
    x = torch.randn(32, 16384, dtype=torch.bfloat16, device=device)  # cuBLAS splits so long a sum
    first, _ = capture(lambda: x @ x.T, device)
    second, product = capture(lambda: x @ x.T, device)
    del first
    torch.cuda.empty_cache()
    bystanders = [torch.zeros(2**25, dtype=torch.uint8, device=device) for _ in range(4)]
    second.replay()
    torch.testing.assert_close(product, x @ x.T)
    assert not any(each.any() for each in bystanders)


def test_the_collector_is_paused_for_the_capture_alone():
    ones = torch.ones(4, device="cuda")
    states = []

    def work():
        states.append(gc.isenabled())
        return ones + 1

    capture(work, ones.device)
    assert states == [True, False] and gc.isenabled()
