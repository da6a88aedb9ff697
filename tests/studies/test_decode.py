"""The split-KV study's inputs, peers, contestants and borrowed heuristics."""

import re
import sys
from types import SimpleNamespace

import pytest
import split_kv_contestants as mine
import torch
from attention_support import oracle
from hypothesis import given
from hypothesis import strategies as st
from support import CPU, DEVICES, ROOT

from labkit.attention import flash_attn_with_kvcache
from labkit.bench import Unsupported, WrongResult
from labkit.bench.decode_workload import DecodeWorkload
from labkit.kernels.split_kv.plans import Shape
from labkit.study import load_contestants
from labkit_studies.split_kv import peers as decode_peers
from labkit_studies.split_kv.checks import drop_unfit, entered
from labkit_studies.split_kv.heuristics import fa2_splits, fa3_splits
from labkit_studies.split_kv.peers import fastest_form, sdpa_form
from labkit_studies.split_kv.shapes import SHAPE, parse_shape
from labkit_studies.split_kv.timer import EagerCalls, Timer
from labkit_studies.split_kv.variants import CONTROLS, built_in_names, is_contestant


def workload(queries=3, lengths=(32, 32), device=CPU):
    return DecodeWorkload((4, 2, 64), lengths, queries, torch.bfloat16, torch.device(device))


@pytest.mark.parametrize(
    ("batch", "queries", "heads", "keys", "fa2", "fa3"),
    [
        (1, 1, 32, 8192, 32, 13),  # FA3: a ceiling of 15, then 5 of 64 blocks each
        (1, 16, 64, 131072, 4, 15),  # FA2 does not pack several tokens, so it has 64 tiles
        (4, 1, 64, 4096, 7, 4),  # FA2: 224 of 264 slots is 85% of the best, 256
        (27, 1, 64, 4096, 1, 1),
        (1, 1, 64, 512, 4, 1),
    ],
)
def test_flash_attentions_counts_worked_by_hand(batch, queries, heads, keys, fa2, fa3):
    shape = Shape(batch, queries, heads, 8, 128, keys, True, False)
    assert (fa2_splits(shape, 132), fa3_splits(shape, 132)) == (fa2, fa3)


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


@pytest.mark.parametrize("head_major", [False, True])
@pytest.mark.parametrize(
    ("peer", "grouping"),
    [
        ("sdpa_flash", "enable_gqa"),
        ("sdpa_flash", "groups as tokens"),
        ("sdpa_cudnn", "enable_gqa"),
        ("sdpa_cudnn", "groups as tokens"),
        ("flash_unmasked", "groups as tokens"),
        ("cudnn_unmasked", "tokens as heads"),
    ],
)
def test_each_sdpa_form_computes_what_it_claims(peer, grouping, head_major):
    work = workload()
    form = sdpa_form(peer, work, grouping, head_major)
    assert work.check(form.restore(form.bare_calls[0]()), causal=peer not in CONTROLS) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 4])
@pytest.mark.parametrize(("peer", "word"), [("sdpa_flash", "flash"), ("sdpa_cudnn", "cudnn")])
def test_an_sdpa_peer_runs_its_own_kernel(peer, word, queries):
    form, _ = fastest_form(peer, workload(queries, (256, 256), "cuda"))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        form.calls[0]()
    backends = {e.name for e in profile.events() if e.name.startswith("aten::_scaled_dot_product")}
    assert backends == {f"aten::_scaled_dot_product_{word}_attention"}


def test_a_peer_that_cannot_run_says_why(monkeypatch):
    with pytest.raises(Unsupported, match="NVIDIA GPU"):
        fastest_form("sdpa_cudnn", workload())
    with pytest.raises(Unsupported, match="enable_gqa: "):
        work = workload()
        decode_peers._fastest("", work, [sdpa_form("sdpa_cudnn", work, "enable_gqa", False)])
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    with pytest.raises(Unsupported, match="flash_attn is not installed"):
        list(decode_peers.library_forms("flash_attn", workload()))


class FakeFlashInfer:
    """Its two wrappers, as documented: flat tokens, cut into rows by what `plan` was given."""

    def __init__(self, scratch, layout, use_tensor_cores=False):
        self.paged = use_tensor_cores

    def plan(self, first, second, *rest, causal=False, **types):
        self.plan, self.causal = (first.tolist(), second.tolist()), causal

    def run(self, q, k, v=None):
        starts, other = self.plan
        outs = []
        for b in range(len(starts) - 1):
            if self.paged:
                row = q[b : b + 1], *(x[other[starts[b] : starts[b + 1]]].flatten(0, 1) for x in k)
            else:
                row = q[starts[b] : starts[b + 1]], *(x[other[b] : other[b + 1]] for x in (k, v))
            outs.append(oracle(*(x[None] for x in row), causal=self.causal)[0][0])
        return torch.cat(outs)


@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize("peer", ["flash_attn", "flash_attn_3", "flashinfer"])
def test_a_library_that_imports_is_called_rightly(monkeypatch, peer, queries):
    library = SimpleNamespace(
        flash_attn_with_kvcache=lambda *inputs, causal: oracle(*inputs, causal=causal)[0],
        BatchPrefillWithRaggedKVCacheWrapper=FakeFlashInfer,
        BatchDecodeWithPagedKVCacheWrapper=FakeFlashInfer,
    )
    for name in ("flash_attn", "flash_attn_interface", "flashinfer"):
        monkeypatch.setitem(sys.modules, name, library)
    work = workload(queries)
    forms = list(decode_peers.library_forms(peer, work))
    assert len(forms) == 1 + (peer == "flashinfer" and queries == 1)
    assert decode_peers._fastest(peer, work, forms)[1] < 1e-5
