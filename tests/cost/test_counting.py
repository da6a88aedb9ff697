import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import DEVICES, KERNEL_DEVICE
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

from labkit.bench import peak_memory
from labkit.cost import count
from labkit.kernels.graphs import capture

sdpa = F.scaled_dot_product_attention


@pytest.mark.parametrize("device", [*DEVICES, "meta"])
@pytest.mark.parametrize("backend", [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH])
def test_attention_counts_once_by_query_heads_on_any_backend(device, backend):
    def empty(heads, length):
        return torch.zeros(1, heads, length, 64, device=device, dtype=torch.bfloat16)

    grouped = empty(8, 128), empty(2, 128), empty(2, 128)
    with sdpa_kernel([backend] + [SDPBackend.MATH] * (device == "meta")):
        plain = count(sdpa, empty(12, 64), empty(12, 64), empty(12, 64))
        full, causal = (count(sdpa, *grouped, enable_gqa=True, is_causal=x) for x in (False, True))
    assert (plain.flops, plain.bytes) == (12_582_912, 4 * 12 * 64 * 64 * 2)
    assert (full.flops, causal.flops) == (33_554_432, 16_908_288)
    assert causal.flops + causal.masked_flops == full.flops


def test_a_bottom_right_mask_hides_only_its_corner():
    q, k = torch.zeros(1, 1, 3, 8), torch.zeros(1, 1, 10, 8)
    assert count(sdpa, q, k, k, causal_lower_right(3, 10)).flops == 4 * 8 * (8 + 9 + 10)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_stock_transformer_layer_in_every_grad_mode(mode):
    layer = torch.nn.TransformerEncoderLayer(32, 4, 48, batch_first=True).eval()
    with mode():
        found = count(layer, torch.randn(2, 10, 32))
    assert found.complete
    assert found.flops == 2 * 20 * 32 * (4 * 32 + 2 * 48) + 4 * 2 * 10 * 10 * 32


X, INDEX = torch.ones(100, 8), torch.zeros(3, dtype=torch.int64)


@pytest.mark.parametrize(
    ("work", "flops", "size"),
    [
        (lambda: F.linear(X[:5], X), 2 * 5 * 8 * 100, 4 * (40 + 800 + 500)),
        (lambda: X @ X[0], 1600, 4 * (800 + 8 + 100)),
        (lambda: X.T.reshape(8, 100)[1:].unsqueeze(0), 0, 0),
        (lambda: X + X[0].expand(100, 8), 0, 4 * (800 + 8 + 800)),
        (lambda: F.embedding(INDEX, X), 0, 24 + 2 * 96),
        (lambda: F.embedding_bag(INDEX, X, INDEX[:1]), 0, 24 + 8 + 96 + 32),
        (
            lambda: sdpa(X[None, :2], X.view(4, 25, 8), X.view(4, 25, 8)),
            4 * 4 * 2 * 25 * 8,
            64 + 6400 + 256,
        ),
        (lambda: X.index_copy_(0, INDEX, X.new_empty(3, 8)), 0, 24 + 2 * 96),
        (lambda: torch.empty_like(X).copy_(X), 0, 2 * 3200),
    ],
)
def test_operators_by_hand(work, flops, size):
    found = count(work)
    assert (found.flops, found.bytes) == (flops, size)


def test_a_sparse_product_is_not_counted_as_a_dense_one():
    with pytest.warns(UserWarning, match="incomplete"):
        assert count(torch.mm, X.to_sparse(), X.T).flops == 0


@torch.library.custom_op("labkit_test::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


def triton_sum(x):
    pytest.importorskip("triton")
    from user_kernel import first_kernel

    first_kernel[(1,)](x)


@pytest.mark.parametrize(
    ("work", "name"), [(double, "labkit_test::double"), (triton_sum, "first_kernel")]
)
def test_a_kernel_without_a_formula_is_never_a_silent_zero(work, name):
    x = torch.ones(4096, dtype=torch.int32, device=KERNEL_DEVICE)
    with pytest.warns(UserWarning, match=f"incomplete.*{name}"):
        assert count(work, x).missing == {name}
    found = count(work, x, formulas={name: lambda x, *_, **__: (len(x), x.nbytes)})
    assert (found.complete, found.flops, found.bytes) == (True, 4096, 16384)


@pytest.mark.parametrize("observe", [count, lambda work: peak_memory(work, torch.device("cpu"))])
@pytest.mark.parametrize("warm", [False, True])
def test_observing_a_compiled_function_leaves_it_compiled(observe, warm):
    graph_calls, x = [], torch.ones(8, 8)

    def backend(graph, inputs):
        return lambda *given: graph_calls.append(1) or graph(*given)

    torch.compiler.reset()
    compiled = torch.compile(lambda: (x @ x).sin(), backend=backend)
    if warm:
        compiled()
    observe(compiled)
    graph_calls.clear()
    compiled()
    assert graph_calls == [1]
    assert count(compiled).flops == 2 * 8**3


@pytest.mark.gpu
def test_a_graphs_replay_makes_the_count_incomplete():
    x = torch.ones(8, 8, device="cuda")
    graph, _ = capture(lambda: x @ x, x.device)
    with pytest.warns(UserWarning, match="CUDA graph"):
        assert not count(lambda: graph.replay()).complete


def trained(work):
    return count(lambda: work().sum().backward())


@pytest.mark.parametrize("groups", [1, 4, 32])
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_a_convolution_with_both_gradients_takes_three_forward_passes(kind, groups):
    layer = kind(32, 32, 3, padding=1, groups=groups)
    x = torch.randn(2, 32, 8, 8, requires_grad=True)
    assert trained(lambda: layer(x)).flops == 221_184 * 32 // groups
    assert trained(lambda: layer(x.detach())).flops == 147_456 * 32 // groups


@pytest.mark.parametrize("device", [*DEVICES, "meta"])
def test_causal_attention_is_halved_in_its_backward_pass_too(device):
    length = 128 if device == "cpu" else 2048
    q, k, v = (torch.zeros(1, 8, length, 64, device=device, requires_grad=True) for _ in range(3))
    found = trained(lambda: sdpa(q, k, v, is_causal=True))
    assert found.complete
    assert found.flops == (3 * 16_908_288 if device == "cpu" else 12_891_193_344)
    assert found.by_operator["attention_backward"][1] == 8 * q.nbytes


def test_a_checkpoint_counts_its_forward_pass_twice():
    q = torch.zeros(1, 2, 16, 16, requires_grad=True)
    once = count(sdpa, q, q, q).flops
    found = trained(lambda: checkpoint(lambda: sdpa(q, q, q), use_reentrant=False))
    assert found.flops == 4 * once


@pytest.mark.parametrize("device", [*DEVICES, "meta"])
def test_multi_head_attention_does_not_depend_on_the_device(device):
    layer, x = nn.MultiheadAttention(64, 8, device=device), torch.zeros(512, 1, 64, device=device)
    mask = torch.zeros(512, 512, device=device)
    found = count(layer, x, x, x, attn_mask=mask, is_causal=True, need_weights=False)
    assert found.flops == 50_397_184
    assert found.bytes == pytest.approx(2.16e6, rel=0.01)


def test_work_in_other_threads_is_never_a_silent_zero():
    x = torch.ones(256, 256)

    def in_a_new_thread():
        thread = threading.Thread(target=lambda: x @ x)
        thread.start()
        thread.join()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        for work in (in_a_new_thread, lambda: pool.submit(torch.mm, x, x).result()):
            with pytest.warns(UserWarning, match="threads"):
                assert not count(work).complete


def test_vmap_multiplies_attention_and_a_complex_product_is_four_real_ones():
    q = torch.zeros(3, 1, 2, 16, 16)
    assert count(torch.vmap(sdpa), q, q, q).flops == 98_304
    a, b = (torch.ones(shape, dtype=torch.complex64) for shape in ((8, 16), (16, 4)))
    assert count(torch.matmul, a, b).flops == 4096


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    "write",
    [
        lambda cache, at: cache.__setitem__((slice(None), slice(None), at), 0.0),
        lambda cache, at: cache.index_fill_(2, at, 0.0),
        lambda cache, at: cache.scatter_(2, at[:, None].expand(2, 4, 512, 16), 0.0),
    ],
)
def test_a_scatter_counts_all_that_it_writes(write, device):
    cache, at = torch.ones(2, 4, 1024, 16, device=device), torch.arange(512, device=device)
    assert 262_144 <= count(write, cache, at).bytes < 270_000


def test_grouped_experts_count_only_the_weights_that_get_a_row():
    x, experts = torch.ones(16, 32).bfloat16(), torch.ones(4, 32, 64).bfloat16()
    ends = torch.tensor([0, 10, 10, 16], dtype=torch.int32)
    found = count(torch._grouped_mm, x, experts, ends)
    assert found.flops == 2 * 16 * 32 * 64
    assert found.bytes == x.nbytes + experts.nbytes // 2 + ends.nbytes + 16 * 64 * 2


@pytest.mark.parametrize("device", [*DEVICES, "meta"])
def test_an_lstm(device):
    layer, x = nn.LSTM(12, 16, device=device), torch.zeros(10, 1, 12, device=device)
    assert count(layer, x).flops == 35_840


def jagged():
    return torch.nested.nested_tensor([torch.ones(3, 8), torch.ones(5, 8)], layout=torch.jagged)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "work",
    [
        lambda: flex_attention(*[torch.ones(1, 2, 16, 16)] * 3),
        lambda: F.linear(jagged(), X),
        lambda: sdpa(*[jagged().unflatten(-1, (1, 8)).transpose(1, 2)] * 3),
        lambda: torch.cdist(X, X),
        lambda: torch.cdist(X[:3], X[:3]),
        lambda: F.bilinear(X, X, torch.ones(2, 8, 8)),
        lambda: torch.linalg.inv(torch.eye(8)),
    ],
)
def test_an_unusual_product_is_counted_or_missing(work):
    found = count(work)
    assert found.flops > 0 or found.missing


def test_each_operation_has_its_module_phase_and_shapes():
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Sequential(nn.Linear(16, 4, bias=False)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        model(X).sum().backward()
        optimizer.step()

    operations = count(step).operations
    products = [(x.module, x.phase, x.shapes, x.flops) for x in operations if x.flops]
    assert products == [
        ("0", "forward", "[16] [100, 8] [8, 16]", 25_600),
        ("2.0", "forward", "[100, 16] [16, 4]", 12_800),
        ("2.0", "backward", "[4, 100] [100, 16]", 12_800),
        ("2.0", "backward", "[100, 4] [4, 16]", 12_800),
        ("0", "backward", "[16, 100] [100, 8]", 25_600),
    ]
    updates = [x for x in operations if x.phase == "optimizer"]
    assert sum(x.bytes for x in updates) == 3 * sum(x.nbytes for x in model.parameters())
    assert not nn.modules.module._global_forward_hooks


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("device", [*DEVICES, "meta"])
def test_a_checkpointed_layer_counts_alike_on_every_device(device, reentrant):
    class Layer(nn.Linear):
        def forward(self, x):
            h = super().forward(x)
            return F.scaled_dot_product_attention(h, h, h, is_causal=True).sin()

    model = nn.Sequential(Layer(16, 16, device=device), Layer(16, 16, device=device))
    x = torch.zeros(1, 2, 32, 16, device=device, requires_grad=True)
    once = count(model, x).flops
    found = trained(lambda: checkpoint(model, x, use_reentrant=reentrant))
    assert found.flops == 4 * once
    for name in "01":
        assert sum(x.flops for x in found.operations if x.module == name) == 2 * once


def test_attention_under_autocast_counts_its_casts_and_then_its_narrow_tensors():
    q, k, v = (torch.zeros(1, 2, 16, 16) for _ in range(3))
    with torch.autocast("cpu"):
        found = count(sdpa, q, k, v)
    assert found.by_operator["attention"][1] == 4 * q.nbytes // 2
    assert found.by_operator["_to_copy"][1] == 3 * 1.5 * q.nbytes


def test_only_the_input_that_is_read_counts_and_it_counts_once():
    x, image = torch.ones(1024), torch.ones(1, 1, 16, 16)
    assert count(lambda: x.unfold(0, 512, 1).sum(-1)).bytes == 4 * (1024 + 513)
    assert count(F.conv2d, image, torch.ones(1, 1, 1, 1), stride=4).bytes == 4 * (16 + 1 + 16)
