"""Graphs, compilation, synchronisation, memory and repeatability."""

import functools
import inspect
import math
import shutil

import pytest
import torch
import torch._dynamo.testing
from attention_support import assert_values, check_call, ints, normal, ramp
from support import DEVICES

from labkit.attention import flash_attn_with_kvcache
from labkit.bench import peak_memory
from labkit.kernels.graphs import capture

SPLITS = pytest.mark.parametrize("num_splits", [0, 1, 3, 8])


@pytest.fixture
def cuda():
    with torch.device("cuda"):
        yield torch.device("cuda")


def appending(batch=2, capacity=64):
    angles = torch.rand(capacity, 16)
    k, v = torch.randn(2, batch, 1, 2, 64).half()
    return {"k": k, "v": v, "rotary_cos": angles.cos().half(), "rotary_sin": angles.sin().half()}


def test_the_positional_order_is_flash_attention_2s():
    parameters = inspect.signature(flash_attn_with_kvcache).parameters.values()
    assert " ".join(p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD) == (
        "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad "
        "block_table softmax_scale causal window_size softcap rotary_interleaved alibi_slopes "
        "num_splits return_softmax_lse"
    )


@pytest.mark.gpu
@SPLITS
def test_a_graph_follows_the_lengths(cuda, num_splits):
    inputs, lengths = ramp(batch=2, capacity=1024), ints(1, 1)
    graph, out = capture(
        lambda: flash_attn_with_kvcache(*inputs, cache_seqlens=lengths, num_splits=num_splits), cuda
    )
    for now, expected in [((1000, 7), [500.5, 4]), ((0, 300), [0, 150.5])]:
        lengths.copy_(ints(*now))
        graph.replay()
        assert_values(out, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("capacity", [256, 2**17])
def test_graphed_steps_that_feed_each_other_equal_synchronised_ones(cuda, capacity):
    """Each kernel may start early, so each must wait for the queries, keys and lengths."""
    q, k_cache, v_cache = normal(4, 1, 8, 2, 64, capacity)
    first, new = ints(capacity - 30, 0, 70, 200), appending(4, capacity)

    def steps(pause):
        x, lengths, caches = q, first.clone(), (k_cache.clone(), v_cache.clone())
        for _ in range(12):
            for _ in range(2):
                new["k"] = new["v"] = x[:, :, :2]
                x = flash_attn_with_kvcache(x, *caches, **new, cache_seqlens=lengths)
                pause()
            x = flash_attn_with_kvcache(x, *caches, cache_seqlens=lengths) + q
            lengths += 1
        return x

    expected = steps(torch.cuda.synchronize)
    graph, out = capture(lambda: steps(lambda: None), cuda)
    for _ in range(20):
        graph.replay()
        assert torch.equal(out, expected)


@pytest.mark.gpu
def test_graphs_can_share_a_pool(cuda):
    inputs, lengths = ramp(capacity=1024), {n: ints(n) for n in (600, 40, 9)}

    def attend(length):
        return flash_attn_with_kvcache(*inputs, cache_seqlens=lengths[length], num_splits=4)

    attend(9)
    pool, graphs, outs, used = torch.cuda.graph_pool_handle(), {}, {}, set()
    for length in (600, 40):
        graphs[length] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs[length], pool=pool):
            torch.full((2**18,), math.nan)
            outs[length] = attend(length)
    for _ in range(100):
        graphs[40].replay()
        assert_values(outs[40], 20.5)
        assert_values(attend(9), 5)
        graphs[600].replay()
        assert_values(outs[600], 300.5)
        used.add(torch.cuda.memory_allocated())
    assert len(used) == 1
    del graphs, outs
    assert_values(attend(9), 5)


@pytest.mark.gpu
def test_nothing_synchronises_unless_bounds_are_checked(cuda):
    given = appending() | {"cache_seqlens": ints(3, 40), "cache_batch_idx": ints(1, 0)}
    attend = functools.partial(flash_attn_with_kvcache, *normal(2, 1, 4, 2, 64, 64), **given)
    attend()
    torch.cuda.set_sync_debug_mode("error")
    try:
        attend()
        attend(cache_seqlens=7)
        with pytest.raises(RuntimeError, match="synchronizing"):
            attend(check_bounds=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with pytest.raises(RuntimeError, match=r"check_bounds .* CUDA graph"):
        capture(lambda: attend(check_bounds=True), cuda)


@pytest.mark.gpu
@SPLITS
def test_lengths_do_not_recompile(cuda, num_splits, monkeypatch):
    from labkit.kernels import launcher

    monkeypatch.setattr(launcher, "_loaded", compiled := {})
    q, k, v = ramp()
    attend = functools.partial(flash_attn_with_kvcache, q, num_splits=num_splits)
    attend(k, v, cache_seqlens=1), attend(k, v, cache_seqlens=ints(1))
    warm = len(compiled)
    for length in range(1, 301):
        for form in (length, ints(length)):
            assert_values(attend(k, v, cache_seqlens=form), (length + 1) / 2)
    assert 0 < warm == len(compiled)
    for length in range(1, 301):
        assert_values(attend(k[:, :length].clone(), v[:, :length].clone()), (length + 1) / 2)
    assert len(compiled) <= warm + 4


@pytest.mark.gpu
@pytest.mark.parametrize(("queries", "dim"), [(1, 128), (4, 64), (8, 128), (16, 128), (16, 256)])
@pytest.mark.parametrize("page", [0, 16, 5])
def test_long_ragged_rows_are_right_and_the_same_bits_every_time(cuda, queries, dim, page):
    q, k, v = normal(6, queries, 16, 2, dim, 40_000, torch.bfloat16)
    given = {"cache_seqlens": ints(40_000, 1, 5000, 0, 77, 13_333), "causal": True}
    if page:
        k, v = (x.view(-1, page, 2, dim) for x in (k, v))
        given["block_table"] = torch.randperm(len(k)).int().view(6, -1)
    first = check_call(q, k, v, **given)
    assert all(torch.equal(flash_attn_with_kvcache(q, k, v, **given), first) for _ in range(10))


@pytest.mark.parametrize("device", DEVICES)
def test_the_workspace_does_not_grow_with_the_context(device):
    with torch.device(device):
        q, k, v = normal(2, 1, 8, 2, 64, 2**20 if device == "cuda" else 2**15)
        peaks = [
            peak_memory(
                functools.partial(
                    flash_attn_with_kvcache, q, k[:, :n], v[:, :n], cache_seqlens=ints(n, n)
                ),
                torch.device(device),
            ).above_baseline_bytes
            for n in (k.shape[1] // 2, k.shape[1])
        ]
    assert 0 < peaks[0] == peaks[1] < k.nbytes


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dynamic", [None, True])
def test_it_compiles_as_one_graph_and_appends_in_place(device, dynamic):
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"  # a CPU's needs a C++ compiler
    counter = torch._dynamo.testing.CompileCounterWithBackend(backend)
    compiled = torch.compile(
        flash_attn_with_kvcache, fullgraph=True, dynamic=dynamic, backend=counter
    )
    with torch.device(device):
        inputs = normal(2, 1, 4, 2, 64, 64)
        given = appending() | {"window_size": (30, 0), "softcap": 20.0, "softmax_scale": 0.1}
        given["alibi_slopes"] = torch.rand(4)
        for length in [ints(3, 40), ints(50, 9), 5, 6, 7, 8, 9]:
            check_call(*inputs, call=compiled, **given, cache_seqlens=length)
    assert counter.frame_count <= 3


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.slow), *DEVICES[1:]])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("cut_inside", [False, True])
def test_inductor_appends_to_caches_that_are_views_of_one_tensor(device, dynamic, cut_inside):
    if device == "cpu" and not shutil.which("g++"):
        pytest.skip("Inductor needs a C++ compiler")
    q, store = (
        torch.randn(3, 1, 4, 16).half().to(device),
        torch.randn(2, 2, 5, 4000, 2, 16).half().to(device),
    )
    middle = -1 if device == "cuda" else 0  # out of range, which a CPU would refuse
    k, v, lengths = q[:, :, :2].clone(), q[:, :, 2:].clone(), ints(3, middle, 5).to(device)

    def step(*given):
        caches = (given[0][1, 0], given[0][1, 1]) if cut_inside else given
        return flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths)

    expected_store = store.clone()
    given, copy = ([x] if cut_inside else x[1].unbind() for x in (store, expected_store))
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic)
    with torch.compiler.config.patch(force_disable_caches=True):
        out = compiled(*given)
    torch.testing.assert_close(out, step(*copy), rtol=0, atol=0, equal_nan=True)
    assert out.isnan().flatten(1).any(1).tolist() == [False, middle < 0, False]
    assert torch.equal(store, expected_store)
    if device == "cuda" and not (dynamic and cut_inside):
        peak = peak_memory(lambda: compiled(*given), torch.device(device))
        assert peak.above_baseline_bytes < store[1, 0].nbytes / 2


def test_a_compiled_call_checks_bounds_before_it_appends():
    q, k, v = normal(2, 1, 4, 2, 64, 64)
    before = k.clone()
    compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    with pytest.raises(IndexError, match="row 1: cache_seqlens is 64"):
        compiled(q, k, v, **appending(), cache_seqlens=ints(3, 64))
    assert torch.equal(k, before)


def test_there_is_no_backward_pass_and_autocast_changes_nothing():
    q, k, v = normal(dtype=torch.float32)
    with torch.autocast("cpu"):
        out = flash_attn_with_kvcache(q.requires_grad_(), k, v)
    assert not out.requires_grad
    assert torch.equal(out, flash_attn_with_kvcache(q, k, v))
