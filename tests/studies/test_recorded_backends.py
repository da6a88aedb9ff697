"""The recorded H100 run of attention_backends: its findings are fair, and follow from its rows."""

import json
import re
from statistics import geometric_mean

import pytest
from support import ROOT

from labkit.attention import MODELS, TUNED
from labkit.results import read_run

FOLDER = ROOT / "figures" / "h100" / "attention_backends"


@pytest.mark.parametrize("file", ["findings.md", "whole_model.md"])
def test_the_ratio_over_stock_sdpa_names_its_version(file):
    version = read_run(FOLDER).record["versions"]["transformers"]
    assert f"stock SDPA of transformers {version}" in (FOLDER / file).read_text()


def test_the_findings_give_the_fair_peers_first():
    findings = (FOLDER / "findings.md").read_text()
    peers = ("the best SDPA (", "the best SDPA with a mask", "the stock SDPA of transformers")
    places = [findings.index(f"as fast as {peer}") for peer in peers]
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


def test_a_reader_sees_no_code_name():
    for file in [*FOLDER.glob("*.md"), *FOLDER.glob("*.caption.txt")]:
        text = file.read_text().partition("## Not measured")[0]
        assert not re.search(r"sdpa|cudnn|labkit_", text), file.name
