"""What runs only on a GPU: Inductor's code, float16, and the CUDA graphs."""

import pytest
import torch
from equilibrium_support import gradient, toy

from labkit.bench import relative_error
from labkit.equilibrium import Diverged, Step, exact_gradient
from labkit.equilibrium.exact import flat, true_residual

pytestmark = pytest.mark.gpu


def gpu_toy(**options):
    return toy(torch.float32, "cuda", sizes=(64, 2, 32), batch_size=4, **options)


@pytest.mark.parametrize(("name", "twin"), [("cmp", "base"), ("full", "t80+avg")])
def test_compiled_levers_keep_the_gradient(name, twin):
    block, batch = gpu_toy()
    wanted = gradient(block, batch, twin, beta=0.1)
    assert relative_error(gradient(block, batch, name, beta=0.1), wanted) < 0.02


@pytest.mark.parametrize("name", ["tuned", "implicit_tuned"])
def test_the_graphs_follow_new_weights_and_batches_and_recover_from_divergence(name):
    block, batch = gpu_toy()
    step, states = Step(block, name, learning_rate=1e-3), []
    for _ in range(3):
        batch = torch.randint_like(batch, 256)
        outcome = step.gradient(batch, {"free": states.append})
        assert outcome.residual <= 1e-4
        assert true_residual(block, batch, states[-1]) == pytest.approx(outcome.residual, rel=0.05)
        exact = exact_gradient(block, batch)
        assert relative_error(flat(outcome.gradient), flat(exact.gradient)) < 0.05
        assert step(batch).loss > step.loss(batch)
        with torch.no_grad():
            block.down *= 2**30
            with pytest.raises(Diverged):
                step(batch)
            block.down /= 2**30
