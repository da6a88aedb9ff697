"""The README's figures are those of the recorded runs, and the manual's links lead somewhere."""

import json
import re

import pytest
from support import ROOT

from labkit.study.catalog import built_in

README = (ROOT / "README.md").read_text()
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Each number of a study's row, in order: a key of its numbers.json, or the setting that is named.
HEADLINES = {
    "hrm_tiering": ["best_speedup", 1, 64, "speedup"],
    "hrm_sudoku": [
        "early_exit_per_second", "speedup", 16, "early_exit_percent", "compiled_percent",
    ],
    "split_kv": ["speedup", "speedup_spaced", "least_tb_per_second", "most_tb_per_second"],
    "attention_backends": ["speedup_over_sdpa_best", "speedup_over_sdpa"],
    "memory_hierarchy": ["L1 ns", "L2, step 1 ns", "L2, step 2 ns", "DRAM ns"],
    "roofline": ["probed_tflops", "rated_tflops", "probed_gb_per_second", "rated_gb_per_second"],
    "cost_model": [
        "tpot_error_percent", "ttft_error_percent",
        "tpot_roofline_error_percent", "ttft_roofline_error_percent",
    ],
    "speed_levers": ["tuned_speedup", "full_speedup"],
}  # fmt: skip


@pytest.mark.parametrize("study", built_in())
def test_every_number_in_a_headline_is_the_recorded_one(study):
    (text,) = re.findall(rf"\]\(docs/{study}\.md\) \| (.*) \|", README.split("## From a shell")[0])
    said = [x.replace(",", "") for x in re.findall(r"(?<= |\()\d+(?:[.,]\d+)*", text)]
    recorded = json.loads((ROOT / "figures" / "h100" / study / "numbers.json").read_text())
    assert said == [recorded[x] if isinstance(x, str) else str(x) for x in HEADLINES[study]]


def test_the_first_screen_has_the_commands_and_a_figure():
    first = "\n".join(README.splitlines()[:15])
    assert all(words in first for words in ("make lab", "make figures", "](figures/h100/"))


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in README for page in PAGES[1:])


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
