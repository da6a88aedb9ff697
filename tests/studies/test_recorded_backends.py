"""The recorded H100 run of attention_backends: its findings are fair, and follow from its rows."""

import json
import re
from statistics import geometric_mean

import pytest
from support import ROOT

from labkit.attention import MODELS, TUNED
from labkit.attention.backends import BACKENDS
from labkit.report import PaperStyle, styled
from labkit.results import Run, read_run
from labkit_studies.attention_backends import captions, findings
from labkit_studies.attention_backends.results import Results

FOLDER = ROOT / "figures" / "h100" / "attention_backends"


@pytest.mark.parametrize("file", ["findings.md", "whole_model.md"])
def test_the_ratio_over_stock_sdpa_names_its_version(file):
    version = read_run(FOLDER).record["versions"]["transformers"]
    assert f"stock SDPA of transformers {version}" in (FOLDER / file).read_text()


def test_the_findings_give_the_fair_peers_first():
    text = (FOLDER / "findings.md").read_text()
    peers = ("the best SDPA (", "the best SDPA with a mask", "the stock SDPA of transformers")
    places = [text.index(f"as fast as {peer}") for peer in peers]
    assert places == sorted(places)


def test_decode_is_quoted_by_its_mean_and_said_to_be_tuned_on():
    run = read_run(FOLDER)
    rows = run.results.query("suite == 'decode' and metric == 'attention_speedup'")
    mean = f"{geometric_mean(rows[rows.variant == 'labkit'].value):.2f}"
    assert json.loads((FOLDER / "numbers.json").read_text())["decode_attention_speedup"] == mean
    assert MODELS[run.record["parameters"]["model"]] in TUNED
    assert "tuned on this head layout" in (FOLDER / "findings.md").read_text()


def test_the_answer_comes_first_and_names_the_strongest_peer():
    answer = (FOLDER / "findings.md").read_text().split("\n\n")[1]
    assert "use SDPA cuDNN for prefill and labkit for decode" in answer
    assert "as fast as the best other backend, SDPA cuDNN" in answer


@pytest.fixture(scope="module")
def results():
    return Results(read_run(FOLDER), BACKENDS)


def captions_of(results):
    of_a_layer = (captions.comparison, captions.scaling, captions.roofline)
    texts = [write(results, size) for write in of_a_layer for size in (1, 8)]
    return [*texts, captions.whole_model(results, [1, 8])]


def test_the_faster_backend_is_nearer_the_roof(results):
    times = results.wide("decode", "attention_latency", 1).loc[32768]
    points = [results.roofline_point("decode", 1, name, 32768) for name in times.index]
    least_times = [time * x.rate / x.bound for time, x in zip(times, points, strict=True)]
    assert least_times == pytest.approx([least_times[0]] * 6)
    assert least_times[0] == pytest.approx(2 * 32768 * 8 * 64 * 2 / results.roof.gb_s / 1e3, 0.01)


def test_each_ratio_over_stock_sdpa_says_that_its_version_copies(results):
    texts = [x for x in findings.paragraphs(results) if re.search(r"(as|over) the stock SDPA", x)]
    assert len(texts) == 2
    assert all("5.17 copies the KV heads at each step, and 5.27 no longer" in x for x in texts)


def test_captions_are_short(results):
    assert max(len(text.split()) for text in captions_of(results)) <= 90


def test_captions_follow_the_style(results):
    with styled(PaperStyle(rename={"labkit": "Ours"}, drop=("cudnn", "sdpa"))):
        for text in captions_of(results):
            assert "Ours" in text
            assert not re.search("labkit|cuDNN|stock", text)


def test_a_folder_that_ends_in_a_slash_is_still_tuned_on(results):
    run = results.run
    record = run.record | {"parameters": results.parameters | {"model": "models/Llama-3.2-1B/"}}
    assert Results(Run(run.folder, record, run.results), BACKENDS).is_tuned_on


def test_a_reader_sees_no_code_name():
    for file in [*FOLDER.glob("*.md"), *FOLDER.glob("*.caption.txt")]:
        text = file.read_text().partition("## Not measured")[0]
        assert not re.search(r"sdpa|cudnn|labkit_", text), file.name
