"""A layer's steps, its backends, and the rows that they give."""

from dataclasses import replace

import pytest
import torch
import transformers
from backends_support import layer_of, named, notebook
from support import CPU, DEVICES
from transformers_support import model_of

from labkit.attention.backends import EXPANDED, GROUPED, SDPA, Call, refusal, sdpa_form
from labkit.bench import Unsupported, WrongResult, memory, time_variants
from labkit.decoder import find_architecture
from labkit.hardware import find_device
from labkit_studies.attention_backends.forms import able_forms
from labkit_studies.attention_backends.layer import build_layer
from labkit_studies.attention_backends.layer_point import LayerPoint
from labkit_studies.attention_backends.models import find_model
from labkit_studies.attention_backends.parity import check, with_loud_edges
from labkit_studies.attention_backends.proof import kernel_that_ran
from labkit_studies.attention_backends.whole_model import ModelPoint, build_model
from labkit_studies.attention_backends.work import flops_and_bytes

MATH, CUDA = sdpa_form("math", GROUPED).attend, torch.device("cuda")


def rows_of(step, *backends):
    return {(x.variant, x.metric): x for x in notebook().layer_rows(step, backends)}


def whole_model_rows(model, batch_size, context):
    point = ModelPoint(model, batch_size, context)
    return list(notebook().whole_model_rows(point, notebook().VARIANTS))


@pytest.mark.parametrize("kind", ["llama", "gemma2", "qwen3"])
@torch.no_grad()
def test_the_layer_computes_what_it_does_inside_the_model(tmp_path, kind):
    model = model_of(kind, "eager")
    model.save_pretrained(tmp_path)
    step = build_layer(find_model(str(tmp_path)), None, torch.float32, CPU).step(False, 2, 9)
    attention, seen = model.model.layers[0].self_attn, []
    swap = lambda _, args, kwargs: (args, kwargs | {"hidden_states": step.kwargs["hidden_states"]})  # noqa: E731
    attention.register_forward_pre_hook(swap, with_kwargs=True)
    attention.register_forward_hook(lambda *given: seen.append(given[2][0]))
    model(torch.ones(2, 9, dtype=torch.long))
    call = step.attention_call()
    step.rewind()
    torch.testing.assert_close(step(able_forms("labkit", call)[0].attend)[0], seen[0])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "keys"), [("llama", 129), ("mistral", 4)])
def test_the_cache_does_not_grow_between_timings(device, kind, keys):
    step, results = layer_of(kind, torch.device(device)).step(True, 1, 129), []
    call = step.attention_call()
    assert (call.k.shape[2], call.mask) == (keys, None)

    def work(form):
        return lambda: results.append(step(form.attend)[0])

    variants = {name: work(able_forms(name, call)[0]) for name in ("math", "flash", "labkit")}
    time_variants(variants, call.q.device, reset=step.rewind, samples=20)
    assert len(results) >= 9
    for result in results:
        torch.testing.assert_close(
            result, results[0], atol=0.02 if call.q.is_cuda else 1e-5, rtol=0
        )
    assert step.cache_layers[0].cumulative_length == keys


@pytest.mark.parametrize("decoding", [False, True])
@pytest.mark.parametrize("kind", ["llama", "mistral", "bloom"])
def test_padding_and_windows_reach_the_backends(kind, decoding):
    layer = layer_of(kind, **{"sliding_window": 9} if kind == "mistral" else {})
    assert layer.source == ("bare_sdpa" if kind == "bloom" else "random_weights")
    call, out = layer.step(decoding, 2, 12, padding=0.5).watched(MATH)
    assert call.mask[:, 0, -1].sum(1).tolist() == [6, 9 if kind == "mistral" else 12]
    assert check(call, out) < 1e-5


def test_the_first_attention_layer_of_a_hybrid_is_found():
    layer = layer_of("lfm2", layer_types=["conv", "full_attention"])
    assert (layer.source, layer.name, layer.layers) == ("random_weights", "Lfm2Attention 1", 1)
    with pytest.raises(Unsupported, match="state besides"):
        build_model(named("lfm2", layer_types=["conv", "full_attention"]), torch.float32, CPU)


def test_a_layer_that_fails_gives_bare_attention_and_the_reason(monkeypatch):
    def broken(*_):
        raise RuntimeError("no rotary today")

    monkeypatch.setattr(transformers.models.llama.modeling_llama, "apply_rotary_pos_emb", broken)
    layer = layer_of()
    assert (layer.source, layer.why) == ("bare_sdpa", "the layer failed: no rotary today")
    assert rows_of(layer.step(True, 1, 8), "flash")["flash", "latency"].status == "ok"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_check_rejects_zeros_and_one_wrong_token(dtype):
    call = Call(*torch.randn(3, 2, 2, 40, 16, dtype=dtype), None)
    out = MATH(call)
    assert check(call, out) < 5e-3
    for wrong in (0 * out, torch.cat([out[:, :-1], out[:, -2:-1]], 1)):
        with pytest.raises(WrongResult):
            check(call, wrong)


@pytest.mark.parametrize("kept", [slice(1, None), slice(-1)])
def test_one_key_missing_from_a_long_context_is_caught(kept):
    q, (k, v) = torch.randn(1, 8, 1, 64).bfloat16(), torch.randn(2, 1, 2, 2**15, 64).bfloat16()
    call = with_loud_edges(Call(q, k, v, None))
    assert check(call, MATH(call)) < 5e-3
    with pytest.raises(WrongResult):
        check(call, MATH(Call(q, k[:, :, kept], call.v[:, :, kept], None)))


def test_flex_runs_on_a_cpu():
    rows = rows_of(layer_of().step(False, 2, 24, padding=0.5), "flex")
    assert (rows["flex", "latency"].status, rows["flex", "peak_memory"].status) == (
        "ok",
        "unsupported",
    )


def test_a_sliding_layer_names_its_window_and_a_latent_cache_has_its_own_size():
    assert layer_of("mistral").name == "MistralAttention 0 with a window of 4 tokens"
    sizes = {"kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 32, "v_head_dim": 24}
    layer = layer_of("deepseek_v3", **sizes, head_dim=8, num_key_value_heads=4)
    assert (layer.head_bytes, layer.token_bytes) == (4 * (40 + 24), 4 * (16 + 8))


def test_a_whole_model_that_lets_no_backend_be_chosen_is_unsupported():
    with pytest.raises(Unsupported, match="BloomAttention"):
        whole_model_rows(build_model(named("bloom"), torch.float32, CPU), 1, 8)


def test_a_fallback_never_carries_the_requested_name(monkeypatch):
    step = layer_of().step(True, 1, 8)
    rows = rows_of(step, "flash", "cudnn", "labkit")
    assert "flash_attention_for_cpu" in rows["flash", "latency"].note
    assert "torch path" in rows["labkit", "latency"].note
    assert (rows["cudnn", "latency"].status, rows["cudnn", "latency"].value) == (
        "unsupported",
        None,
    )
    monkeypatch.setitem(SDPA, "cudnn", SDPA["math"])
    row = rows_of(step, "cudnn")["cudnn", "latency"]
    assert (row.status, row.note) == ("wrong", "cudnn was asked for, and math ran")


def test_without_its_softcap_a_backend_has_another_name():
    rows = rows_of(layer_of("gemma2").step(True, 1, 8), "flash", "labkit")
    assert rows["flash", "latency"].status == "unsupported"
    assert "different computation" in rows["flash_uncapped", "latency"].note
    assert rows["labkit", "latency"].status == "ok"
    assert not any(metric == "attention_speedup" for _, metric in rows)


def test_running_out_of_memory_loses_that_backend_only(monkeypatch):
    step = layer_of().step(False, 1, 256)
    monkeypatch.setattr(memory, "_free_host_bytes", lambda: 2**20)
    rows = rows_of(step, "math", "flash")
    assert [rows[name, "latency"].status for name in ("math", "flash")] == ["out_of_memory", "ok"]


def test_backends_that_do_not_fit_together_are_timed_without_the_largest(monkeypatch):
    time_layer = LayerPoint._time_layer

    def full_with_math(self, attends, **options):
        if "math" in attends:
            raise torch.OutOfMemoryError
        return time_layer(self, attends, **options)

    monkeypatch.setattr(LayerPoint, "_time_layer", full_with_math)
    rows = rows_of(layer_of().step(False, 1, 256), "flash", "math")
    assert [rows[name, "latency"].status for name in ("math", "flash")] == ["out_of_memory", "ok"]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "layouts"),
    [(32, 4, [32, 4, 1]), (32, 32, [32, 8, 1]), (12, 1, [12, 3, 1]), (71, 1, [71, 1])],
)
def test_the_grouped_layout_is_the_models_own_or_has_groups_of_four(heads, kv_heads, layouts):
    assert list(notebook().kv_head_layouts(heads, kv_heads).values()) == layouts


def test_the_prediction_crosses_over_where_its_prose_says():
    llama, h100 = find_architecture("Llama-3.2-1B"), find_device("h100-sxm")
    for phase, context in (("prefill", 5119), ("decode", 10240)):
        times = notebook().least_times_us(llama, h100, context)
        assert times[phase, "attention"] == pytest.approx(times[phase, "projections"])


def test_flops_and_bytes_worked_by_hand():
    q, k = torch.empty(1, 4, 8, 16).half(), torch.empty(1, 2, 8, 16).half()
    prefill, decode = Call(q, k, k, None), Call(q[:, :, :1], k, k, None)
    flash, pair = sdpa_form("flash", GROUPED), 4 * 4 * 16
    assert flops_and_bytes(flash, prefill) == (36 * pair, 2 * 1024 + 2 * 512)
    assert flops_and_bytes(flash, decode) == (8 * pair, 2 * 128 + 2 * 512)
    assert flops_and_bytes(replace(flash, name=EXPANDED), decode)[1] == 2 * 128 + 5 * 1024
    half = replace(decode, mask=torch.arange(8).view(1, 1, 1, 8) >= 4)
    assert flops_and_bytes(flash, half) == (8 * pair, 2 * 128 + 2 * 512 + 8)
    assert flops_and_bytes(replace(flash, backend="labkit"), half) == (4 * pair, 2 * 128 + 512)
    flops, size = flops_and_bytes(replace(flash, backend="math"), prefill)
    assert flops == 64 * pair and size > 4 * (4 * 64 * 4)  # the scores pass four times or more


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2"])
def test_the_whole_model_is_checked_and_timed(device, kind):
    dtype = torch.float32 if device == "cpu" else torch.float16
    model = build_model(named(kind), dtype, torch.device(device))
    rows = {(x.variant, x.metric): x for x in whole_model_rows(model, 2, 16)}
    statuses = {name: row.status for (name, metric), row in rows.items() if metric == "tpot"}
    peers = "unsupported" if kind == "gemma2" else "ok"
    assert statuses == dict.fromkeys(["labkit", "labkit_masked"], "ok") | dict.fromkeys(
        ["sdpa", "sdpa_best", "sdpa_masked"], peers
    )
    if kind == "llama":
        ratio = rows["sdpa_best", "tpot"].value / rows["labkit", "tpot"].value
        assert rows["labkit", "speedup"].value == pytest.approx(ratio)
        assert rows["all", "cache_bytes"].value == 2 * 2 * 2 * 2 * 16 * 64 * dtype.itemsize


def test_a_whole_model_with_wrong_attention_is_not_timed(monkeypatch):
    monkeypatch.setattr("labkit.attention.interface.split_kv", lambda q, *_: 0 * q.transpose(1, 2))
    rows = whole_model_rows(build_model(named(), torch.float32, CPU), 1, 16)
    assert {x.variant for x in rows if x.status == "wrong"} == {"labkit", "labkit_masked"}


@pytest.mark.gpu
def test_what_cuda_refuses_has_torchs_reason():
    layer = layer_of(device=CUDA)
    call, padded = (layer.step(False, 2, 9, x).attention_call() for x in (0, 0.67))
    with pytest.raises(Unsupported, match="attn_mask"):
        able_forms("flash", padded)
    with pytest.raises(Unsupported, match="dtype"):
        able_forms("flash", Call(call.q.float(), call.k.float(), call.v.float(), None))
    if reason := refusal(sdpa_form("efficient", GROUPED).attend, call):
        assert "num_heads" in reason
        assert [form.name for form in able_forms("efficient", call)] == [EXPANDED]


@pytest.mark.gpu
@pytest.mark.parametrize(("decoding", "padding"), [(False, 0.3), (True, 0.3), (True, 0)])
def test_each_backend_runs_its_own_kernel(decoding, padding):
    step = layer_of(device=CUDA).step(decoding, 2, 256, padding)
    kernels = {"efficient": "fmha", "cudnn": "cudnn", "flex": "triton_tem"}
    kernels |= {"labkit": "attend"} if decoding else {}
    kernels |= {} if padding else {"flash": "flash_fwd"}
    rows = rows_of(step, *kernels)
    for name, start in kernels.items():
        assert rows[name, "latency"].status == "ok", rows[name, "latency"].note
        assert rows[name, "latency"].note.startswith(start)


@pytest.mark.gpu
@pytest.mark.parametrize("layer", [0, 1])
def test_a_prefill_with_a_softcap_runs_on_labkit_and_flex(layer):
    step = layer_of("gemma2", CUDA, layer, sliding_window=100).step(False, 2, 300)
    rows = rows_of(step, "cudnn", "flex", "labkit")
    timed = {name for (name, metric), row in rows.items() if metric == "latency" and row.value}
    assert timed == {"cudnn_uncapped", "flex", "labkit"}


@pytest.mark.gpu
@pytest.mark.parametrize("padding", [0, 20])
@torch.no_grad()
def test_on_hopper_a_prefill_uses_cudnn(padding):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    with CUDA:
        model, tokens = model_of(dtype=torch.bfloat16), torch.ones(2, 256, dtype=torch.long)
        mask = torch.arange(256) >= torch.tensor([[padding], [0]])
    assert kernel_that_ran("cudnn", lambda: model(tokens, mask), CUDA).startswith("cudnn")
