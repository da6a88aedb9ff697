"""Faults that have hurt users of other attention code, each on its smallest input."""

import functools
from math import log, nan

import pytest
import torch
from attention_support import INF, assert_lse, assert_values, check_call, ints, normal, ramp

from labkit.attention import flash_attn_with_kvcache

pytestmark = pytest.mark.usefixtures("path")


@pytest.fixture(params=[0, 1, 3, 8])
def attend(request):
    return functools.partial(
        flash_attn_with_kvcache, num_splits=request.param, return_softmax_lse=True
    )


def expect(results, out, lse=None):
    assert_values(results[0], out)
    if lse is not None:
        assert_lse(results[1], lse)


def scores(query, keys, dtype=torch.float16):
    """Key j scores `query * keys[j]`."""
    q, k, v = ramp(dtype=dtype)
    q[..., 0], k[:] = query, 0
    k[0, : len(keys), 0, 0] = torch.tensor(keys, dtype=dtype)
    return {"q": q, "k_cache": k, "v_cache": v, "cache_seqlens": len(keys), "softmax_scale": 1}


def test_an_empty_split_has_no_weight():
    attend = functools.partial(flash_attn_with_kvcache, *ramp(capacity=2048), num_splits=16)
    expect(attend(cache_seqlens=ints(3), return_softmax_lse=True), 2, log(3))
    windowed = attend(cache_seqlens=ints(1000), window_size=(3, 0), return_softmax_lse=True)
    expect(windowed, 998.5, log(4))


def test_a_row_without_keys_is_written_as_zero(attend):
    inputs = ramp(batch=3)
    torch.full_like(inputs[0], nan)  # freed at once, for the result to land in
    expect(attend(*inputs, cache_seqlens=ints(0, 5, 0)), [0, 3, 0], [INF, log(5), INF])
    inputs = ramp(queries=4)
    torch.full_like(inputs[0], nan)
    found = attend(*inputs, cache_seqlens=ints(2), causal=True)
    expect(found, [0, 0, 1, 1.5], [INF, INF, 0, log(2)])


@pytest.mark.parametrize("garbage", [nan, INF, 65504])
def test_dead_slots_do_not_leak(attend, garbage):
    q, k, v = ramp(batch=2)
    for cache in (k, v):
        cache[0, 1:] = cache[1, 70:] = garbage
    expect(attend(q, k, v, cache_seqlens=ints(1, 70)), [1, 35.5])
    k[1, :6] = v[1, :6] = garbage
    expect(attend(q, k, v, cache_seqlens=ints(1, 70), cache_leftpad=ints(0, 6)), [1, 38.5])


@pytest.mark.parametrize(
    ("rows", "slots", "name"), [(5, 2**19, "cache_batch_idx"), (8200, 256, "block_table")]
)
@pytest.mark.parametrize("num_splits", [0, 1, 3])
def test_offsets_do_not_wrap_at_two_to_the_31(rows, slots, name, num_splits):
    cache = torch.empty(rows, slots, 8, 128, dtype=torch.float16)  # untouched, so not resident
    cache[-1, :7] = torch.arange(1, 8).view(7, 1, 1)
    q, new = ramp(heads=8, dim=128)[0], torch.full_like(cache[:1, :1], 8)
    where = {name: ints(rows - 1) if name == "cache_batch_idx" else ints([rows - 1])}
    out = flash_attn_with_kvcache(
        q, cache, cache, new, new, cache_seqlens=ints(7), num_splits=num_splits, **where
    )
    assert_values(out, 4.5)
    assert_values(cache[-1, 7], 8)


def test_very_low_scores_are_not_taken_for_masked_ones(attend):
    expect(attend(**scores(256, [-512] * 3)), 2, -131070.90)
    expect(attend(**scores(2.0**60, [-(2.0**60)], torch.bfloat16)), 1)


def test_huge_scores_do_not_overflow(attend):
    expect(attend(**scores(256, [255] * 200 + [256] + [255] * 99)), 201, 65536)
    huge = (torch.full_like(x, 133120) for x in ramp(dtype=torch.bfloat16))
    expect(attend(*huge, cache_seqlens=ints(1)), 133120)


def test_equal_huge_scores_keep_their_weights_across_splits(attend):
    expect(attend(**scores(2.0**15, [2.0**15] * 300)), 150.5)


def test_softcap_saturates(attend):
    expect(attend(**scores(100, [100, 50, -100]), softcap=50), 1.5, 50.693)


@pytest.mark.parametrize(("heads", "kv_heads"), [(28, 4), (34, 2)])
@pytest.mark.parametrize("pack_gqa", [True, False])
def test_each_query_head_reads_its_own_kv_head(attend, heads, kv_heads, pack_gqa):
    q, k, v = ramp(heads=heads, kv_heads=kv_heads)
    v[:] = torch.arange(1, kv_heads + 1)[:, None]
    expected = [h // (heads // kv_heads) + 1 for h in range(heads)]
    expect(attend(q, k, v, cache_seqlens=ints(100), pack_gqa=pack_gqa), expected)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "queries"), [(28, 4, 1), (24, 8, 1), (40, 8, 1), (34, 2, 1), (34, 2, 3)]
)
def test_groups_that_are_no_power_of_two(attend, heads, kv_heads, queries):
    inputs = normal(1, queries, heads, kv_heads)
    check_call(*inputs, call=attend, cache_seqlens=ints(100), causal=True)


@pytest.mark.parametrize("heads", [33, 3])
def test_heads_that_do_not_divide_are_refused_before_the_append(attend, heads):
    q, k, v = ramp(heads=heads, kv_heads=2)
    before, new = torch.stack([k, v]), torch.full_like(k[:, :1], 7)
    with pytest.raises(ValueError, match=rf"q has {heads} heads.*k_cache's 2"):
        attend(q, k, v, new, new, cache_seqlens=ints(1))
    assert torch.equal(torch.stack([k, v]), before)


@pytest.mark.parametrize(("dim", "out", "lse"), [(96, 1.7729, 1.4824), (80, 1.7536, 1.4009)])
def test_a_head_dimension_that_is_no_power_of_two(attend, dim, out, lse):
    q, k, v = ramp(heads=2, kv_heads=2, dim=dim)
    q[:], k[:, 0], k[:, 1] = 1, 0, 1 / 8
    found = attend(q, k, v, cache_seqlens=ints(2))
    assert found[0].shape == q.shape
    expect(found, out, [lse] * 2)


def test_strided_caches_are_updated_in_place(attend):
    stores = [x.transpose(1, 2).contiguous() for x in ramp(batch=2, kv_heads=2)[1:]]
    caches, before = [x.transpose(1, 2) for x in stores], torch.stack(stores)
    fused, lengths = torch.zeros(2, 1, 8, 64, dtype=torch.float16), ints(5, 9)
    q, k, v = fused.split([4, 2, 2], 2)
    v[0], v[1] = 12, 25
    expect(attend(q, *caches, k, v, cache_seqlens=lengths), [4.5, 7])
    changed = (torch.stack(stores) != before).any(0).any(1).any(-1)
    assert changed.nonzero().tolist() == [[0, 5], [1, 9]]
    assert lengths.tolist() == [5, 9]
    for x in (*stores, fused):
        x.normal_()
    check_call(q, *caches, call=attend, k=k, v=v, cache_seqlens=lengths)


@pytest.mark.parametrize("num_splits", [0, 1, 2, 3, 8])
def test_pages_are_followed_in_every_split(num_splits):
    q, k, v = ramp(batch=6, capacity=256)
    v[:] = torch.arange(1, 7).view(6, 1, 1, 1)
    for cache in (k, v):
        cache[3] = cache[1, 44:] = cache[0, 88:] = nan
    given = {"cache_seqlens": ints(300, 600), "block_table": ints([4, 1, 3], [2, 5, 0])}
    found = flash_attn_with_kvcache(
        q[:2], k, v, **given, num_splits=num_splits, return_softmax_lse=True
    )
    expect(found, [4.56, 3.9867], [log(300), log(600)])


def test_a_page_is_not_read_outside_the_window(attend):
    q, k, v = ramp(capacity=64)
    v[:, :60] = nan
    expect(attend(q, k, v, block_table=ints([0]), window_size=(3, 0)), 62.5)


@pytest.mark.parametrize("num_splits", [0, 1, 3, 8])
def test_the_capacity_does_not_matter(num_splits):
    q, k, v = normal(heads=8, kv_heads=2, capacity=8192)
    results = [
        check_call(
            q, k[:, :size].clone(), v[:, :size].clone(), cache_seqlens=length, num_splits=num_splits
        )
        for size, length in [(300, ints(300)), (512, ints(300)), (8192, ints(300)), (300, None)]
    ]
    assert num_splits == 0 or all(torch.equal(out, results[0]) for out in results)


def test_the_causal_mask_is_aligned_bottom_right(attend):
    expect(attend(*ramp(queries=2), cache_seqlens=ints(5), causal=True), [2.5, 3])
