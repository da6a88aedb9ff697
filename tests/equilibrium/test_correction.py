import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from labkit.equilibrium import Block
from labkit.equilibrium.block import Force
from labkit.equilibrium.correction import asymmetry


@settings(max_examples=12)
@given(st.integers(0, 2**31), *[st.integers(1, 3)] * 3, st.booleans())
def test_the_correction_is_the_jacobians_asymmetry(seed, batch, length, heads, fused):
    torch.manual_seed(seed)
    weights = Block(4 * heads, heads, length).double().weights()
    w = {name: value + 0.3 * torch.randn_like(value) for name, value in weights.items()}
    z, v = torch.randn(2, batch, length, 4 * heads, dtype=torch.float64)
    jacobian = torch.func.jacrev(lambda z: Force(heads, 1.0)(w, z, 0 * v))(z).view(z.numel(), -1)
    wanted = (jacobian - jacobian.T) @ v.flatten()
    torch.testing.assert_close(asymmetry(Force(heads, 1.0, fused), w, z, v).flatten(), wanted)
