"""A user's own functions in the study: how they are called, checked and reported."""

import json
from pathlib import Path

import backends_entrants
import pandas as pd
import pytest
import torch
from backends_entrants import decode_only, fp8_cache, plain
from backends_support import layer_of, named, notebook
from matplotlib.text import Text
from notebook_support import in_fork
from support import CPU

from labkit.attention import flash_attn_with_kvcache
from labkit.attention.backends import Call
from labkit.bench import Timing, Unsupported, WrongResult
from labkit.report import PaperStyle, styled
from labkit.results import Run
from labkit.study import Contestant
from labkit_studies.attention_backends import captions, figures, findings, tables
from labkit_studies.attention_backends.contestants import ContestantAttention, mask_keywords
from labkit_studies.attention_backends.layer_point import LayerPoint
from labkit_studies.attention_backends.results import Results
from labkit_studies.attention_backends.whole_model import (
    ModelPoint,
    build_model,
    contestant_variants,
)
from labkit_studies.attention_backends.words import legend_name

NAMES = ["plain", "fp8_cache", "decode_only"]
pytestmark = pytest.mark.xdist_group("contestants")  # so that they share one run


def entered(function, tolerance=None):
    tolerance = tolerance or getattr(function, "tolerance", None)
    return Contestant(function.__name__, function, tolerance, Path(__file__))


def layer_rows(step, *contestants, backends=("flash", "labkit")):
    return {(x.variant, x.metric): x for x in notebook().layer_rows(step, backends, contestants)}


def model_rows(model, *contestants):
    variants = contestant_variants(contestants) | notebook().VARIANTS
    rows = notebook().whole_model_rows(ModelPoint(model, 2, 16), variants)
    return {(x.variant, x.metric): x for x in rows}


def statuses(rows):
    return {name: x.status for (name, metric), x in rows.items() if metric in ("latency", "tpot")}


def zeros(q, *_, **__):
    return torch.zeros_like(q)


def spoiler(q, k_cache, v_cache, **options):
    out = plain(q, k_cache, v_cache, **options)
    v_cache.zero_()
    return out


@pytest.mark.parametrize("decoding", [False, True])
@pytest.mark.parametrize(("kind", "padding"), [("llama", 0.5), ("mistral", 0.8), ("gemma2", 0)])
def test_padding_windows_scales_and_softcaps_become_labkits_arguments(kind, padding, decoding):
    step = layer_of(kind).step(decoding, 2, 12, padding)
    rows = layer_rows(step, entered(flash_attn_with_kvcache), entered(plain), backends=())
    assert statuses(rows) == {"flash_attn_with_kvcache": "ok", "plain": "ok"}


def test_a_mask_that_the_arguments_cannot_say_is_unsupported():
    with pytest.raises(Unsupported, match="no arguments"):
        mask_keywords(torch.tensor([True, False, True]).view(1, 1, 1, 3))


def test_the_default_tolerance_is_what_the_dtype_allows():
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 4, 64, 64).bfloat16()
    call = Call(16 * q, k, v)  # large scores, as real weights give
    attention = ContestantAttention(entered(plain))
    attention.attend_and_check(call)
    assert attention.worst_error > 0.02  # which a fused kernel may not pass
    with pytest.raises(WrongResult, match=r"fp8_cache\.tolerance"):
        strict = Contestant("fp8_cache", fp8_cache, None, Path(__file__))
        ContestantAttention(strict).attend_and_check(Call(q, k, v))


def test_each_contestant_fails_alone():
    def flat(q, *_, **__):
        return q.flatten(2)

    def no_keywords(q, k_cache, v_cache):
        return q

    faulty = [entered(spoiler), entered(zeros, 0.99), entered(flat), entered(no_keywords)]
    expected = {"spoiler": "wrong", "zeros": "wrong", "flat": "wrong", "no_keywords": "unsupported"}
    step = layer_of().step(True, 2, 16)
    in_layer = layer_rows(step, *faulty, entered(fp8_cache))
    in_model = model_rows(build_model(named(), torch.float32, CPU), *faulty, entered(fp8_cache))
    assert step.cache_layers[0].values[:, :, 0].all()
    for rows in (in_layer, in_model):
        found = {name: status for name, status in statuses(rows).items() if status != "ok"}
        assert {name.removesuffix("_masked"): x for name, x in found.items()} == expected
        assert 1e-3 < rows["fp8_cache", "relative_error"].value < 0.15
        assert rows["labkit", "relative_error"].value < 1e-4
    assert "changes v_cache" in in_layer["spoiler", "latency"].note


def test_a_faster_contestant_is_nobodys_peer(monkeypatch):
    def made_up(self, attends, **_):
        microseconds = {"plain": 1.0, "labkit": 2.0, "flash": 8.0}
        return {x: Timing((microseconds.get(x, 1.0),), "wall", "warm", "") for x in attends}

    monkeypatch.setattr(LayerPoint, "_time_attention", made_up)
    rows = layer_rows(layer_of().step(True, 1, 8), entered(plain))
    found = {name: (x.value, x.note) for (name, m), x in rows.items() if m == "attention_speedup"}
    assert found["labkit"] == (4, "over flash")
    assert found["plain"] == (2, "over labkit")


def test_a_shape_that_only_labkit_cannot_run_stops_no_other():
    step = layer_of(head_dim=320).step(True, 1, 8)
    found = statuses(layer_rows(step, entered(decode_only)))
    assert found == {"flash": "ok", "labkit": "unsupported", "decode_only": "ok"}


def test_a_name_that_is_anothers_with_a_mask_is_refused():
    with pytest.raises(ValueError, match="plain_masked"):
        contestant_variants([entered(plain), Contestant("plain_masked", plain, None, Path())])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    contestants = ",".join(f"{backends_entrants.__file__}:{name}" for name in NAMES)
    out = tmp_path_factory.mktemp("run")
    return in_fork("attention_backends", out, contestants=contestants, dtype="bfloat16")


def results_of(run, rows=None):
    rows = run.results if rows is None else rows
    return Results(Run(run.folder, run.record, rows), notebook().BACKENDS)


def texts_in_figures(results):
    drawn = [figures.comparison, figures.scaling, figures.prefill_against_decode, figures.roofline]
    for figure, caption in [*(draw(results, 1) for draw in drawn), figures.whole_model(results)]:
        yield " ".join([caption, *(text.get_text() for text in figure.findobj(Text))])


def test_contestants_are_in_every_table_finding_and_macro(run):
    for file in run.folder.glob("*.md"):
        expected = NAMES[:2] if file.stem.startswith("prefill") else NAMES
        assert all(name in file.read_text() for name in expected), file.name
    numbers = json.loads((run.folder / "numbers.json").read_text())
    for ending in ("decode_attention_speedup", "speedup_over_sdpa_best", "speedup_over_labkit"):
        assert all(f"{name}_{ending}" in numbers for name in NAMES)
    assert float(numbers["plain_decode_error"]) < 0.02 < float(numbers["fp8_cache_decode_error"])
    refused = run.results.query("variant == 'decode_only' and suite == 'prefill'")
    assert set(refused["status"]) == {"unsupported"}
    assert "contestants" in run.record["files"]


def test_contestants_change_none_of_labkits_numbers(run):
    others = run.results[~run.results["variant"].str.startswith(tuple(NAMES))]
    without = findings.numbers(results_of(run, others))
    assert "decode_attention_speedup" in without
    assert without.items() < findings.numbers(results_of(run)).items()


def test_figures_show_each_contestants_error_and_a_variant_that_has_only_its_times(run):
    added = run.results.query("variant == 'labkit' and metric in ('latency', 'tpot')")
    rows = pd.concat([run.results, added.assign(variant="by_hand")], ignore_index=True)
    results = results_of(run, rows)
    texts = list(texts_in_figures(results))
    assert all(f"{name} (error " in text for name in NAMES for text in texts)
    shown = ["by_hand" in text for text in texts]
    assert shown == [True, True, True, False, True]  # a roofline needs its FLOPs
    assert "by_hand" in tables.layer(results, "decode")[0]
    assert "With by_hand, the layer's decode takes" in " ".join(findings.paragraphs(results))


def test_a_style_renames_and_drops_series(run):
    with styled(PaperStyle(rename={"plain": "Ours", "labkit": "Base"}, drop=("fp8_cache", "math"))):
        results = results_of(run)
        for text in texts_in_figures(results):
            assert "Ours" in text
            assert not any(name in text for name in ("plain", "fp8_cache", "SDPA math", "labkit"))
        assert "fp8_cache is" in " ".join(findings.paragraphs(results))


def test_a_wrong_contestant_says_so_beside_each_speed_and_error(run):
    def unmasked(q, k_cache, v_cache, causal):
        return plain(q, k_cache, v_cache)

    failure = layer_rows(layer_of().step(False, 1, 16), entered(unmasked))["unmasked", "latency"]
    rows = run.results.query("variant != 'plain' or suite != 'prefill' or metric == 'latency'")
    rows = rows.copy()
    failed = (rows["variant"] == "plain") & (rows["suite"] == "prefill")
    rows.loc[failed, ["value", "status", "note"]] = [float("nan"), failure.status, failure.note]
    results = results_of(run, rows)
    errors = tables.errors(results)[0].set_index("Variant").loc["plain"]
    assert float(errors["Prefill"]) > 0.5 and errors["Wrong at"] == "3 of 7"
    numbers = findings.numbers(results)
    assert numbers["plain_prefill_error"] > 0.5 and numbers["plain_points_wrong"] == 3
    texts = [
        legend_name(results, "plain", "decode"),
        legend_name(results, "plain_masked", "whole_model"),
        captions.scaling(results, 1),
        captions.whole_model(results, [1]),
        tables.layer(results, "decode")[1],
        tables.whole_model_speedup(results)[1],
        next(text for text in findings.paragraphs(results) if "plain" in text),
    ]
    assert all("wrong at 3 of 7 points" in text for text in texts)


def test_the_least_bytes_leave_out_the_padding():
    step = layer_of().step(True, 2, 16, padding=0.5)
    call, rows = step.attention_call(), layer_rows(step)
    assert rows["needed", "bytes"].value == 2 * call.q.nbytes + 0.75 * 2 * call.k.nbytes
    assert rows["needed", "bytes"].value < rows["flash", "bytes"].value


def test_a_caption_gives_a_contestant_that_wins(run):
    rows = run.results.copy()
    ratios = rows["metric"] == "attention_speedup"
    rows.loc[ratios & (rows["variant"] == "decode_only"), "value"] = 2.0
    caption = captions.comparison(results_of(run, rows), 1)
    assert "In decode attention, of the built-in backends, " in caption
    assert "decode_only is 2.00× as fast as the best built-in backend" in caption


def test_a_result_that_is_left_from_the_capture_is_no_replay(monkeypatch):
    def replay(work, check, reset, device):
        captured = work()
        reset()
        check(work())
        with pytest.raises(WrongResult):
            check(captured)
        return True

    monkeypatch.setattr(f"{ContestantAttention.__module__}.replays_correctly", replay)
    call = layer_of().step(True, 2, 16).attention_call()
    queries = call.q.clone()
    assert ContestantAttention(entered(plain)).replays(call)
    assert torch.equal(call.q, queries)


@pytest.mark.gpu
def test_contestants_are_timed_in_cuda_graphs():
    def waits(q, *args, **options):
        q.sum().item()
        return plain(q, *args, **options)

    def strays(q, *args, **options):
        """Its last kernel is on the default stream, so a graph leaves it out."""
        result = plain(q, *args, **options)
        out = torch.zeros_like(result)
        with torch.cuda.stream(torch.cuda.default_stream()):
            out.add_(result)
        return out

    cuda = torch.device("cuda")
    contestants = [entered(x) for x in (plain, fp8_cache, flash_attn_with_kvcache, waits, strays)]
    for decoding in (False, True):
        step = layer_of(device=cuda).step(decoding, 2, 256, padding=0.3)
        rows = layer_rows(step, *contestants, backends=("cudnn", "labkit"))
        assert set(statuses(rows).values()) == {"ok"}
        eager = {x.name for x in contestants if "no CUDA graph" in rows[x.name, "latency"].note}
        assert eager == {"waits", "strays"}
    rows = model_rows(build_model(named(), torch.float16, cuda), *contestants)
    found = {name: status for name, status in statuses(rows).items() if status != "ok"}
    assert found == dict.fromkeys(
        ["waits", "waits_masked", "strays", "strays_masked"], "unsupported"
    )
    assert "current stream" in rows["strays", "tpot"].note
    assert rows["plain", "speedup"].clock == "device"
