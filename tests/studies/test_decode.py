"""The split-KV study's inputs, peers, contestants and borrowed heuristics."""

import re
from types import SimpleNamespace

import pytest
import split_kv_contestants as mine
import torch
from attention_support import oracle
from hypothesis import given
from hypothesis import strategies as st
from support import CPU, DEVICES, ROOT

from labkit.attention import MODELS, flash_attn_with_kvcache
from labkit.bench import WrongResult
from labkit.bench.decode_workload import DecodeWorkload
from labkit.kernels.split_kv.tiles import Shape
from labkit.study import load_contestants
from labkit_studies.split_kv.checks import drop_unfit, entered
from labkit_studies.split_kv.heuristics import fa2_splits, fa3_splits
from labkit_studies.split_kv.shapes import SHAPE, draw_shapes, parse_shape
from labkit_studies.split_kv.timer import EagerCalls, Timer
from labkit_studies.split_kv.variants import built_in_names, is_contestant


def workload(queries=3, lengths=(32, 32), device=CPU):
    return DecodeWorkload((4, 2, 64), lengths, queries, torch.bfloat16, torch.device(device))


@pytest.mark.parametrize(
    ("batch", "queries", "heads", "keys", "fa2", "fa3"),
    [
        (1, 1, 32, 8192, 32, 12),  # FA3: a ceiling of 15, then 4 of 47 blocks each
        (1, 16, 64, 131072, 4, 15),  # FA2 does not pack several tokens, so it has 64 tiles
        (4, 1, 64, 4096, 7, 4),  # FA2: 224 of 264 slots is 85% of the best, 256
        (27, 1, 64, 4096, 1, 1),
        (1, 1, 64, 512, 4, 1),
    ],
)
def test_flash_attentions_counts_worked_by_hand(batch, queries, heads, keys, fa2, fa3):
    shape = Shape(batch, queries, heads, 8, 128, keys, True, False)
    assert (fa2_splits(shape, 132), fa3_splits(shape, 132)) == (fa2, fa3)


@pytest.mark.parametrize(
    ("sizes", "paged", "count"),  # batch, queries, heads, KV heads, dimension and keys
    [
        ((1, 1, 64, 8, 128, 704), False, 1),  # four blocks of 176 are not split
        ((1, 1, 64, 8, 128, 704), True, 6),  # but on pages there are six of 128
        ((1, 4, 64, 8, 128, 704), False, 6),  # and so there are under a causal mask
        ((1, 1, 14, 2, 64, 3000), False, 14),  # 85% of 16 blocks of 192
        ((1, 4, 14, 2, 64, 3000), False, 21),  # of 24 blocks of 128
        ((1, 4, 71, 1, 64, 32768), False, 52),  # two tiles of 192 queries; 5 of 256 blocks each
        ((1, 1, 8, 1, 96, 3000), False, 18),  # 85% of 21 blocks of 144
        ((1, 1, 8, 1, 192, 3000), False, 23),  # of 27 blocks of 112
        ((1, 1, 8, 1, 192, 3000), True, 28),  # of 32 blocks of 96
        ((1, 1, 8, 4, 256, 1000), False, 12),  # of 13 blocks of 80
        ((1, 1, 6, 3, 256, 1559), False, 18),  # in float32, 17 of 20 blocks is just under 85%
        ((5, 1, 64, 8, 128, 1760), False, 3),  # 400 blocks, so 4 of a row's 10 for each SM
        ((9, 1, 64, 8, 128, 880), False, 2),  # 360 blocks, so 3 of a row's 5
        ((3, 1, 64, 8, 128, 2640), False, 5),  # 360 blocks, so 3 of 15, where float64 gives 4
    ],
)
def test_flash_attention_3s_tiles_worked_from_its_source(sizes, paged, count):
    assert fa3_splits(Shape(*sizes, True, paged), 132) == count


def test_a_seed_draws_the_same_shapes_everywhere():
    shapes = [tuple(shape.values()) for shape in draw_shapes(0, 12, 1024)]
    assert shapes[0] == (15, 5, 64, 34246, 6) and shapes[-1] == (15, 5, 64, 1477, 11)
    assert len({shape[:3] for shape in shapes}) == 11
    assert draw_shapes(1, 12, 1024) != draw_shapes(0, 12, 1024)


@pytest.mark.parametrize("most_mib", [1, 1024])
def test_drawn_shapes_are_real_and_within_their_limits(most_mib):
    for shape in draw_shapes(3, 50, most_mib):
        heads, kv_heads, dim, context, batch = shape.values()
        assert (heads, kv_heads, dim) in MODELS.values()
        assert 512 <= context <= 131072 and 1 <= batch <= 64
        assert 4 * kv_heads * dim * context * batch <= most_mib * 2**20


def test_without_a_limit_contexts_and_batches_are_log_uniform():
    shapes = draw_shapes(0, 2000, 2**20)
    for column, middle in (("context", 8192), ("batch_size", 8)):
        assert 0.45 < sum(shape[column] < middle for shape in shapes) / len(shapes) < 0.55


@given(st.lists(st.integers(1, 10**8), min_size=5, max_size=5), st.sampled_from(["/", " / "]))
def test_a_shape_reads_back(sizes, separator):
    assert parse_shape(separator.join(map(str, sizes))) == dict(zip(SHAPE, sizes, strict=True))


@pytest.mark.parametrize("text", ["", "64/8/128/4096", "64/8/128/4k/1", "64/0/128/4096/1"])
def test_a_malformed_shape_is_shown_the_form(text):
    with pytest.raises(ValueError, match="heads/kv_heads/head_dim/context/batch_size"):
        parse_shape(text)


@pytest.mark.parametrize("device", DEVICES)
def test_every_way_to_call_labkit_gives_one_result(device):
    work = workload(device=device)
    expected = oracle(*(x.cpu() for x in work.gathered[0]), causal=True)[0]
    for calls in (work.picked(), work.plain(), work.paged(5), work.roomy(100)):
        assert work.check(calls[0]()) < 0.01
        torch.testing.assert_close(calls[0]().cpu().double(), expected, atol=0.02, rtol=0)
    assert work.bytes == 2 * (2 * 64 * 2 * 64 + 2 * 2 * 3 * 4 * 64)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("cache", "size", "needed"),
    [
        ({"fp8": True}, 2 * 40 * 2 * 64 + 2 * 2 * (2 * 3 * 4 * 64), ["k_descale", "v_descale"]),
        ({"latent": 512}, 2 * (2 * 40 * 576 + 2 * 3 * 4 * (576 + 512)), ["qv"]),
    ],
)
def test_an_fp8_or_latent_cache_is_checked_with_its_own_arguments(cache, size, needed, device):
    work = DecodeWorkload((4, 1, 64), [40, 40], 3, torch.bfloat16, torch.device(device), **cache)
    assert work.bytes == size
    for calls in (work.picked(), work.plain(), work.paged(5), work.roomy(100)):
        assert work.check(calls[0]()) < 0.004
    call = work.plain()[0]
    for name in needed:
        with pytest.raises(WrongResult):
            work.check(call(**{name: 2 * call.keywords[name]}))
    variants, rows = try_out(work, mine.plain)
    assert list(variants) == ["labkit"] and rows["plain"].status == "unsupported"


def test_the_checks_reject_zeros_nans_and_a_missing_mask():
    work = workload()
    right = work.picked()[0]()
    for wrong in (0 * right, right * torch.nan, oracle(*work.gathered[0])[0]):
        with pytest.raises(WrongResult):
            work.check(wrong)
        with pytest.raises(WrongResult):
            work.check_split(wrong, right)


def test_the_check_sees_a_few_keys_missing_from_a_long_row_among_short_ones():
    work = workload(1, [32768] + [64] * 15)
    assert work.check(work.picked()[0]()) < 0.003
    work.lengths[0][0] -= 64
    with pytest.raises(WrongResult):
        work.check(work.picked()[0]())


def try_out(work, *functions):
    """Enter `functions` ahead of labkit. Return the variants that are left, and each one's row."""
    contestants = [SimpleNamespace(name=each.__name__, function=each) for each in functions]
    variants = entered(contestants, work.picked()) | {"labkit": work.picked()}
    return variants, {row.variant: row for row in drop_unfit(work, variants)}


def test_plain_attention_passes_by_default_and_a_lossy_one_only_by_its_own_tolerance():
    def untold(*inputs, **options):
        return mine.lossy(*inputs, **options)

    work = workload(1, [2048] * 2)
    variants, rows = try_out(work, mine.plain, mine.lossy, untold)
    assert list(variants) == ["plain", "lossy", "labkit"]
    assert 0.02 < rows["lossy"].value < 0.1 and rows["untold"].status == "wrong"
    with pytest.raises(WrongResult):  # labkit's own limit is tighter
        work.check(variants["plain"][0]())


@pytest.mark.parametrize(
    ("result", "tolerance", "status"),
    [
        (torch.zeros_like, 0.99, "wrong"),
        (torch.zeros_like, 1, "unsupported"),
        (lambda q: q[:1], None, "wrong"),
        (lambda q: (q, q), None, "wrong"),
        (lambda q: q.no_such_method(), None, "unsupported"),
    ],
)
def test_an_unfit_contestant_is_dropped_alone(result, tolerance, status):
    def unfit(q, *caches, **options):
        return result(q)

    unfit.tolerance = tolerance
    variants, rows = try_out(workload(), unfit)
    assert list(variants) == ["labkit"] and rows["unfit"].status == status


def test_a_contestant_that_changes_its_inputs_changes_only_its_own():
    def erases(q, k, v, **options):
        result = mine.plain(q, k, v, **options)
        v.zero_()
        return result

    work = workload()
    variants, rows = try_out(work, erases, mine.plain)
    assert "changes its inputs" in rows["erases"].note and not rows["plain"].note
    Timer(CPU, torch.bfloat16, 1, None).time(work, variants)
    assert work.check(work.picked()[0]()) < 0.01


def test_a_contestant_that_is_right_only_once_is_wrong():
    total = torch.zeros(())

    def accumulates(*inputs, **options):
        return total.add_(1) * mine.plain(*inputs, **options)

    variants, rows = try_out(workload(), accumulates)
    assert list(variants) == ["labkit"] and rows["accumulates"].status == "wrong"
    assert "in a later call" in rows["accumulates"].note


@pytest.mark.parametrize("name", ["packed_7", "unpacked_999", "pages_3"])
def test_a_function_named_like_a_count_that_is_not_swept_is_still_a_contestant(tmp_path, name):
    (tmp_path / "my.py").write_text(f"def {name}(): ...")
    texts = [f"{tmp_path / 'my.py'}:{name}"]
    (contestant,) = load_contestants(texts, built_in_names(texts))
    assert is_contestant(contestant.name)


@pytest.mark.parametrize(("queries", "lengths"), [(1, (48, 8)), (4, (32, 32))])
def test_the_manuals_contestant_is_right_on_the_grid_and_on_ragged_rows(queries, lengths):
    page = (ROOT / "docs" / "studies" / "split_kv.md").read_text()
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    work = workload(queries, lengths)
    assert list(try_out(work, names["attend"])[0]) == ["attend", "labkit"]
    if len(set(lengths)) == 1:
        assert work.check(names["attend"](*work.gathered[0], causal=True), tolerance=0.016) > 0


@pytest.mark.gpu
def test_on_a_gpu_a_contestant_is_timed_in_a_graph_unless_it_waits_for_the_gpu():
    def waits(*inputs, cache_seqlens, **options):
        assert cache_seqlens.max().item()
        return flash_attn_with_kvcache(*inputs, cache_seqlens=cache_seqlens, **options)

    work = workload(1, [4096] * 2, "cuda")
    variants, rows = try_out(work, mine.plain, waits)
    assert [name for name in variants if isinstance(variants[name], EagerCalls)] == ["waits"]
    assert "timed eagerly" in rows["waits"].note
    times = Timer(work.device, torch.bfloat16, 6, None).time(work, variants)
    assert times["labkit"].median_us < min(times["plain"].median_us, times["waits"].median_us)


@pytest.mark.gpu
def test_no_copy_comes_round_before_sixteen_l2s_are_read():
    work = DecodeWorkload((64, 8, 128), [4096] * 4, 1, torch.bfloat16, torch.device("cuda"))
    l2 = torch.cuda.get_device_properties().L2_cache_size
    assert len(torch.cat(work.rows).unique()) * work.bytes / 4 >= 16 * l2
