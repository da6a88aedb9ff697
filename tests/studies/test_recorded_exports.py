"""What every recorded run exports is fit for a paper: captioned, labelled, listed and in words."""

import json
import re

import pytest
from support import ROOT

from labkit.results import read_run

RUNS = sorted(path.parent for path in (ROOT / "figures" / "h100").glob("*/run.json"))
pytestmark = pytest.mark.parametrize("folder", RUNS, ids=lambda folder: folder.name)


def read(path):
    return path.read_text(encoding="utf-8")


def figures(folder):
    names = sorted(path.stem for path in folder.glob("*.png"))
    assert names
    return names


def tables(folder):
    names = sorted(path.stem for path in folder.glob("*.csv") if path.stem != "results")
    assert names
    return names


def test_every_figure_has_a_caption(folder):
    for name in figures(folder):
        assert read(folder / f"{name}.caption.txt").strip().endswith("."), name
        latex = read(folder / f"{name}.caption.tex")
        assert re.search(r"\\caption\{.+\}\s*\\label\{.+\}", latex), name


def test_every_table_has_a_caption_and_a_label(folder):
    for name in tables(folder):
        assert not read(folder / f"{name}.md").startswith("|"), name
        assert re.search(r"\\caption\{.+\}\s*\\label\{.+\}", read(folder / f"{name}.tex")), name


def test_the_contents_give_the_question_and_every_figure_and_table(folder):
    contents = json.loads(read(folder / "contents.json"))
    notebook = json.loads(read(ROOT / "notebooks" / f"{folder.name}.ipynb"))
    title = "".join(notebook["cells"][0]["source"]).splitlines()[0]
    assert f"# {contents['question']}" == title

    listed = sorted((item["kind"], item["name"]) for item in contents["items"])
    drawn = [("figure", name) for name in figures(folder)]
    assert listed == drawn + [("table", name) for name in tables(folder)]


def test_no_caption_table_or_finding_shows_a_variants_code_name(folder):
    texts = {path.name: read(path) for path in folder.glob("*.caption.txt")}
    texts |= {f"{name}.md": read(folder / f"{name}.md") for name in tables(folder)}
    # The title is the study's name, and the lists under the later headings point to rows.
    _title, _, findings = read(folder / "findings.md").partition("\n")
    texts["findings.md"] = findings.partition("\n## ")[0]

    code_names = {name for name in read_run(folder).results["variant"] if "_" in name}
    shown = [
        (file, name)
        for file, text in texts.items()
        for name in sorted(code_names)
        if re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text.replace("\\_", "_"))
    ]
    assert shown == []
