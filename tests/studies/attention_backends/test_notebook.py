import pytest
from notebook_support import by_command, check_refused, in_fork
from transformers_support import model_of

from labkit.errors import Refused

STUDY = "attention_backends"


@pytest.mark.slow
def test_a_folders_model_is_measured_and_redrawn(tmp_path):
    model_of(implementation="eager").save_pretrained(tmp_path / "my_$model")
    found = by_command(STUDY, tmp_path / "a", model=tmp_path / "my_$model", padding=0.25)
    layer = found.results.query("suite in ('prefill', 'decode')")
    assert set(layer["source"]) == {"real_weights"}
    assert layer["note"].str.contains("real weights (5 tensors from its folder)", regex=False).all()
    timed = layer.query("metric == 'latency' and status == 'ok'").groupby("suite")["variant"]
    assert timed.agg(set).to_dict() == {
        "prefill": {"math", "flash"},
        "decode": {"math", "flash", "labkit"},
    }
    sizes = found.results.query("metric == 'cache_bytes' and context == 64")
    sizes = sizes.set_index("variant")["value"]
    assert sizes["grouped"] == sizes["all"] == sizes["multi_head"] / 2 == 2 * sizes["multi_query"]
    figures = {f"{name}_batch_1" for name in ("comparison", "scaling", "phases", "roofline")}
    assert {x.stem for x in found.folder.glob("*.pdf")} == figures | {"kv_cache", "whole_model"}
    assert " for prefill and " in (found.folder / "findings.md").read_text()
    (tmp_path / "my_$model" / "config.json").unlink()
    again = in_fork(STUDY, tmp_path / "b", recorded=found.folder)
    for path in [*found.folder.glob("*.md"), *found.folder.glob("*.tex")]:
        assert (again.folder / path.name).read_text() == path.read_text()


def test_a_layer_with_a_softcap_gets_no_sdpa_recommended_and_no_other_model_resumes(tmp_path):
    model_of("gemma2", "eager").save_pretrained(tmp_path / "capped")
    in_fork(STUDY, tmp_path, model=tmp_path / "capped", suites="prefill,decode", contexts=8)
    findings = (tmp_path / "attention_backends" / "findings.md").read_text()
    assert "use labkit for prefill and decode" in findings
    assert "different computation" in findings and "window of 4" in findings
    model_of("gemma2", "eager", initializer_range=0.2).save_pretrained(tmp_path / "capped")
    with pytest.raises(Refused, match="model_hash"):
        in_fork(STUDY, tmp_path, model=tmp_path / "capped", contexts=8)


def test_a_length_past_the_limit_is_refused_before_measuring(tmp_path):
    check_refused(STUDY, tmp_path, "8192 positions", model="SmolLM2-360M", contexts="128,16384")
