import base64
import io
import json
import re
from html.parser import HTMLParser

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from run_support import RECORD, write
from support import ROOT

from labkit.cli import main
from labkit.report.contents import render_contents
from labkit.report.page import write_page
from labkit.report.tables import markdown_text, render_table
from labkit.results import Row, read_run
from labkit.results.exports import write_exports
from labkit.results.rows import CHOSEN
from labkit.study.findings import render_findings

HOSTILE = r"<script>alert(1)</script> &amp; | \| *a* $b$ [c](d) <img src=x>"
PNG = b"\x89PNG\r\n\x1a\n" + bytes(16)


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.texts, self.links, self.ids = [], [], [], []
        self.headings = []  # where each <h2> is among the texts
        self.feed(file.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]
        self.ids += [value for name, value in attributes if name == "id"]
        if tag == "h2":
            self.headings.append(len(self.texts))

    def handle_data(self, data):
        self.texts.append(data)

    def section(self, index=0):
        """The text from a run's heading on."""
        texts = self.texts[self.headings[1 + index] :]
        return " | ".join(text.strip() for text in texts if text.strip())


def draw(folder, files, record=RECORD):
    """A run with these drawn files. None stands for a picture."""
    write(folder, record=record)
    write_exports(folder, {name: PNG if text is None else text for name, text in files.items()})
    return folder


def page_of(*folders):
    return Page(write_page(folders, folders[0] / "r.html"))


def test_one_page_holds_all_that_the_recorded_runs_drew(tmp_path, capsys):
    recorded = ROOT / "figures"
    assert main(["report", str(recorded), "--out", str(tmp_path / "r.html")]) == 0
    assert capsys.readouterr().out == f"{tmp_path / 'r.html'}\n"
    page = Page(tmp_path / "r.html")
    images = [base64.b64decode(x.split(",")[1]) for x in page.links if not x.startswith("#")]
    assert sorted(images) == sorted(file.read_bytes() for file in recorded.glob("*/*/*.png"))
    runs = len(list(recorded.glob("*/*/run.json")))
    assert page.tags.count("section") == page.tags.count("dl") == runs > 0
    assert page.tags.count("table") == len(list(recorded.glob("*/*/*.md"))) - runs
    assert {link[1:] for link in page.links if link.startswith("#")} == set(page.ids)
    assert not {"script", "link"} & set(page.tags)


def test_a_section_reads_from_the_question_to_the_provenance(tmp_path):
    write(tmp_path)
    findings = render_findings(read_run(tmp_path), ["Yes, twice as fast.", "Also this."])
    order = [("figure", "z"), ("table", "z"), ("figure", "a"), ("table", "a")]
    files = {"contents.json": render_contents("Is it fast?", order), "findings.md": findings}
    for name in "az":
        files |= {f"{name}.png": None, f"{name}.caption.txt": f"Picture {name}.\n"}
        files[f"{name}.md"] = render_table(pd.DataFrame({"n": [7]}), f"Numbers {name}.")["md"]
    assert (
        page_of(draw(tmp_path, files))
        .section()
        .startswith(
            f"1. Is it fast? | toy on cpu · {tmp_path.parent.name}/{tmp_path.name}, preset smoke"
            " | Yes, twice as fast. | The smoke preset only shows that a study runs, at toy sizes."
            " | Figures | Figure 1.1. | Picture z. | Figure 1.2. | Picture a."
            " | Tables | Table 1.1. | Numbers z. | n | 7 | Table 1.2. | Numbers a. | n | 7"
            " | Further findings | Also this. | Provenance | Device | cpu"
        )
    )


def test_a_run_drawn_by_the_first_release_has_its_findings_first_and_its_versions_last(tmp_path):
    write(tmp_path)
    (tmp_path / "findings.md").write_text("# toy\n\ncpu; preset smoke; torch 2.\n\nOne.\n\nTwo.\n")
    for name in ("speed_q16.png", "speed_q4.png"):
        (tmp_path / name).write_bytes(PNG)
    (tmp_path / "exports.json").write_text('["findings.md", "speed_q16.png", "speed_q4.png"]')
    section = page_of(tmp_path).section()
    assert section.startswith("1. toy | toy on cpu")
    assert (
        "| Findings | One. | Two. | Figures | Figure 1.1. | Speed q4. | Figure 1.2. | Speed q16. |"
    ) in section


@pytest.mark.parametrize(
    "contents",
    [
        "{",
        "[]",
        "[" * 100_000,
        b"\xff\x00",
        '{"question": 5, "items": 5}',
        json.dumps({"question": "long " * 1000, "items": [None, {"kind": [], "name": {}}]}),
        render_contents(
            "", [("figure", "../secret"), ("figure", "a"), ("figure", "a"), ("x", "b")]
        ),
    ],
    ids=range(7),
)
def test_damaged_contents_cost_only_the_question_and_the_order(tmp_path, contents):
    (tmp_path / "secret.png").write_bytes(PNG)
    files = {"contents.json": contents, "a.png": None, "b.png": None, "c.png": b"torn"}
    page = page_of(draw(tmp_path / "run", files))
    assert page.section().startswith("1. toy |") and page.tags.count("img") == 2
    assert "Figure 1.1. | A. | Figure 1.2. | B. | c.png is damaged." in page.section()


@pytest.mark.parametrize("dpi", [100, 600])
def test_a_figure_is_shown_at_one_size_whatever_its_resolution(tmp_path, dpi):
    Figure((2, 1)).savefig(picture := io.BytesIO(), dpi=dpi)
    file = write_page([draw(tmp_path, {"a.png": picture.getvalue()})], tmp_path)
    assert 'width="260" height="130"' in file.read_text()


def test_half_a_character_in_a_question_is_shown_as_a_question_mark(tmp_path):
    files = {"contents.json": '{"question": "Why \\ud800"}'}
    assert page_of(draw(tmp_path, files)).section().startswith("1. Why ? |")


def test_runs_of_one_study_are_together_and_told_apart_without_a_users_name(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "ada"))
    record = RECORD | {"started": "2026-03-04T07:06:00+02:00"}
    places = ["ada/toy", "ada/x/other", "ada/a/out/toy", "ada/b/out/toy", "ada/Ada-1/toy"]
    folders = [tmp_path / place for place in [*places, "home/grace/toy2"]]
    for folder in folders:
        write(folder, record=record | {"study": folder.name.strip("2")})
    page = Page(file := write_page(folders, home / "r.html"))
    headings = [page.section(index).split(" | ")[:2] for index in range(5)]
    assert headings == [
        [f"{number}. toy", f"{place}, 2026-03-04 05:06 UTC, preset smoke"]
        for number, place in enumerate(["toy", "a/out/toy", "b/out/toy", "user-1/toy", "toy2"], 1)
    ]
    assert not re.search(rf"(?i)\bada\b|grace|{tmp_path.name}", file.read_text())


@pytest.mark.parametrize("files", [{}, CHOSEN])
def test_a_run_that_has_drawn_nothing_shows_its_values(tmp_path, files):
    rows = [
        Row("ours", "latency", 1.5, "us", low=1.25, high=2, n=9),
        Row("theirs", "latency", status="wrong", note="off by 3"),
    ]
    write(tmp_path, [{"size": 64}], lambda _: rows, record=RECORD | {"files": files})
    section = page_of(tmp_path).section()
    assert "suite main, at size = 64." in section
    assert "| ours | latency | 1.50 | µs | 1.25 to 2.00 | 9 | measured |" in section
    assert "| wrong | off by 3 |" in section and "one wrong or failed row" in section
    assert ("only the points given" in section) == bool(files) != ("labkit draw" in section)


@given(st.just(HOSTILE) | st.text(r"<>&;|\*_$[]`~x#-", min_size=1))
def test_text_stays_text(tmp_path_factory, text):
    files = {
        "table.md": render_table(pd.DataFrame({text: [text]}), text)["md"],
        "findings.md": f"# Title\n\nx {markdown_text(text)}\n\ny {markdown_text(text)}\n",
        "contents.json": render_contents(text, []),
        "a.png": None,
        "a.caption.txt": text,
    }
    page = page_of(draw(tmp_path_factory.mktemp("run"), files, RECORD | {"device": text}))
    assert page.texts.count(text) == 4  # the question, the header, the cell and the device
    assert page.texts.count(f" {text}") == 2  # the captions
    assert {f"1. {text}", f"x {text}", f"y {text}"} <= set(page.texts)
    assert "script" not in page.tags and page.tags.count("img") == 1


def test_only_a_report_is_replaced(tmp_path, capsys):
    write(tmp_path / "toy")
    command = ["report", str(tmp_path / "toy"), "--out", str(file := tmp_path / "index.html")]
    assert main(command) == main(command) == 0
    file.write_text("mine")
    assert main(command) == 2
    assert "is not a report" in capsys.readouterr().err
    assert file.read_text() == "mine"


def test_three_devices_are_listed_as_in_a_sentence(tmp_path):
    for device in "abc":
        write(tmp_path / device, record=RECORD | {"device": device})
    page = write_page([tmp_path / device for device in "abc"], tmp_path / "page.html")
    assert "measured on a, b and c" in page.read_text()
