"""The start page, and the reading copies to which it leads."""

import base64
import json
import re
import shutil
import sys

import nbformat
import pytest
from run_support import write
from support import ROOT, write_notebook

from labkit.cli import main
from labkit.paths import START, WORKBOOK
from labkit.results.exports import exports, write_exports
from labkit.study.catalog import built_in, read_notebook
from labkit.study.cells import saving_cell, with_values
from labkit.study.reading import reading_copy, recorded_run, write_reading_copies

sys.path.insert(0, str(ROOT / "tools"))
from manual.start_page import start_page

RECORDED = [study for study in built_in() if recorded_run(WORKBOOK, study)]


def links(page):
    return re.findall(r"\]\((\S+\.ipynb)\)", page)


def shown(notebook, media_type):
    """Each output of this type, with the index of its cell among the code cells."""
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    return [
        (index, output.data[media_type])
        for index, cell in enumerate(code)
        for output in cell.outputs
        if media_type in output.get("data", {})
    ]


@pytest.fixture
def workbook(tmp_path):
    """It has a study with a recorded run, and one without."""
    (tmp_path / "notebooks").mkdir()
    for name in ("roofline", "unrecorded"):
        shutil.copy(built_in()["roofline"], tmp_path / "notebooks" / f"{name}.ipynb")
    return tmp_path


@pytest.mark.parametrize("study", RECORDED)
def test_a_reading_copy_has_all_that_the_recorded_run_drew(study):
    run = recorded_run(WORKBOOK, study)
    copy = nbformat.reads(reading_copy(built_in()[study], run), 4)
    nbformat.validate(copy)
    files = [run / name for name in exports(run)]
    pictures = [base64.b64decode(png) for _, png in shown(copy, "image/png")]
    assert sorted(pictures) == sorted(file.read_bytes() for file in files if file.suffix == ".png")
    texts = {text for _, text in shown(copy, "text/markdown")}
    assert {file.read_text() for file in files if file.suffix == ".md"} <= texts
    assert any(f'recorded: str = "figures/h100/{study}"' in cell.source for cell in copy.cells)


@pytest.mark.slow
@pytest.mark.parametrize("study", RECORDED)
def test_each_output_is_under_the_cell_that_draws_it(study, tmp_path):
    assert main(["draw", str(recorded_run(WORKBOOK, study)), "--out", str(tmp_path)]) == 0
    executed = nbformat.read(tmp_path / f"{study}.ipynb", 4)
    copy = nbformat.reads(reading_copy(built_in()[study], tmp_path / study), 4)
    for media_type in ("image/png", "text/markdown"):
        places = [[index for index, _ in shown(each, media_type)] for each in (copy, executed)]
        assert places[0] == places[1] != []


def test_a_computed_name_finds_its_cell():
    sources = [
        "def show(draw):\n    for name, figure in draw():\n        study.save_figure(name, figure)",
        "show(figures.ablation)",
        'study.save_figure("cache", figures.splits())',
        "show(figures.splits)",
        'study.save_figure(f"phases_batch_{size}", figure)',
        'study.save_table("cache", table)',
    ]
    wanted = {"pareto": 1, "cache": 2, "splits_q4": 3, "phases_batch_8": 4}
    assert {name: saving_cell(sources, "figure", name, 0) for name in wanted} == wanted
    assert saving_cell(sources, "figure", "unnamed", previous=3) == 3
    assert saving_cell(sources, "table", "cache", 0) == 5


def test_a_copy_drops_the_values_that_would_contradict_the_recorded_run():
    source = "µ = 'é'  # kept\nsizes: list = [\n  1,\n]  # too\nrecorded: str = None  # a run"
    assert with_values(source, {"recorded": "a/b"}) == (
        'µ = None  # kept\nsizes: list = None  # too\nrecorded: str = "a/b"  # a run'
    )


def test_a_copy_follows_its_notebook_until_the_user_edits_it(workbook):
    source, copy = (workbook / folder / "roofline.ipynb" for folder in ("notebooks", "reading"))
    assert list(write_reading_copies(workbook)) == []
    assert list(copy.parent.iterdir()) == [copy]
    nbformat.write(nbformat.read(copy, 4), copy)  # as JupyterLab saves it
    source.write_text(source.read_text().replace("## Limits", "## Caveats"))
    assert list(write_reading_copies(workbook)) == [] and "## Caveats" in copy.read_text()

    for edited in (copy.read_text().replace("## Caveats", "## Mine"), "no notebook"):
        copy.write_text(edited)
        (message,) = write_reading_copies(workbook)
        assert "has been edited" in message and copy.read_text() == edited


def test_a_damaged_notebook_is_named_and_the_others_are_copied(workbook):
    (workbook / "notebooks" / "cost_model.ipynb").write_text("{")
    (message,) = write_reading_copies(workbook)
    assert "cost_model.ipynb is not a Jupyter notebook" in message
    assert read_notebook(workbook / "reading" / "roofline.ipynb").study == "roofline"


@pytest.mark.parametrize("first", ["", "cpu; preset smoke; labkit 0.1.0.\n\n"])
def test_the_start_page_has_each_question_with_its_runs_answer(workbook, first):
    write_notebook(workbook / "notebooks" / "toy.ipynb", "recorded = None")
    write(run := workbook / "figures" / "h100" / "toy")
    write_exports(run, {"findings.md": f"# toy: findings\n\n{first}It is 42.\n\nA detail.\n"})
    page = "".join(json.loads(start_page(workbook))["cells"][0]["source"])
    assert "(reading/toy.ipynb)\n\nIt is 42.\n\nMeasure it here" in page
    question = read_notebook(built_in()["roofline"]).question
    assert f"[{question}](reading/roofline.ipynb)" in page
    assert f"[{question}](notebooks/unrecorded.ipynb)\n\nThis study has no recorded run." in page
    assert list(write_reading_copies(workbook)) == []
    assert all((workbook / link).is_file() for link in links(page))


def test_a_runs_markdown_stays_text_and_its_links_are_not_followed(tmp_path):
    write(run := tmp_path / "toy")
    text = "<img src=x> ![a](b) \\\\[c](d)"
    write_exports(run, {"findings.md": f"# toy\n\n{text}\n", "a.md": text, "linked.md": ""})
    (tmp_path / "notes").write_text("elsewhere")
    (run / "linked.md").unlink()
    (run / "linked.md").symlink_to(tmp_path / "notes")
    copy = nbformat.reads(reading_copy(built_in()["roofline"], run), 4)
    table, findings = (markdown for _, markdown in shown(copy, "text/markdown"))
    assert table == r"&lt;img src=x> !\[a](b) \\\[c](d)"
    assert table in findings and table in copy.cells[0].source


def test_every_link_of_a_new_workbooks_start_page_leads_somewhere(tmp_path):
    assert main(["init", str(tmp_path)]) == 0
    found = links((tmp_path / START).read_text())
    assert {f"reading/{study}.ipynb" for study in RECORDED} <= set(found)
    assert all((tmp_path / link).is_file() for link in found)
