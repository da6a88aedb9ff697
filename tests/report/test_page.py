import base64
from html.parser import HTMLParser

import pandas as pd
from hypothesis import given
from hypothesis import strategies as st
from run_support import RECORD, write
from support import ROOT

from labkit.cli import main
from labkit.report.page import write_page
from labkit.report.tables import markdown_text, render_table
from labkit.results.exports import write_exports

HOSTILE = r"<script>alert(1)</script> &amp; | \| *a* $b$ [c](d) <img src=x>"


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(file.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def test_one_page_holds_all_that_the_recorded_runs_drew(tmp_path, capsys):
    recorded = ROOT / "figures"
    assert main(["report", str(recorded), "--out", str(tmp_path / "r.html")]) == 0
    assert capsys.readouterr().out == f"{tmp_path / 'r.html'}\n"
    page = Page(tmp_path / "r.html")
    images = [base64.b64decode(x.split(",")[1]) for x in page.links if not x.startswith("#")]
    assert images == [file.read_bytes() for file in sorted(recorded.glob("*/*/*.png"))]
    runs = len(list(recorded.glob("*/*/run.json")))
    assert page.texts.count("Findings") == page.texts.count("Provenance") == runs > 0
    assert page.tags.count("details") == len(list(recorded.glob("*/*/*.md"))) - runs
    assert not {"script", "link"} & set(page.tags)


@given(st.just(HOSTILE) | st.text(r"<>&;|\*_$[]`~x#-", min_size=1))
def test_text_stays_text(tmp_path_factory, text):
    folder = tmp_path_factory.mktemp("run")
    write(folder, record=RECORD | {"device": text})
    table = render_table(pd.DataFrame({text: [text]}), text)["md"]
    findings = f"# Title\n\nx {markdown_text(text)}\n"
    write_exports(folder, {"table.md": table, "findings.md": findings})
    page = Page(write_page([folder], folder / "r.html"))
    assert page.texts.count(text) == 3  # the header, the cell and the device
    assert {f" {text}", f"x {text}"} <= set(page.texts)
    assert not {"script", "img"} & set(page.tags)


def test_only_a_report_is_replaced(tmp_path, capsys):
    write(tmp_path / "toy")
    command = ["report", str(tmp_path / "toy"), "--out", str(file := tmp_path / "index.html")]
    assert main(command) == main(command) == 0
    file.write_text("mine")
    assert main(command) == 2
    assert "is not a report" in capsys.readouterr().err
    assert file.read_text() == "mine"
