"""What a reader sees of the HRM and speed-lever studies is in words, and not in code names."""

import re

import pytest
from support import ROOT

CODE_NAME = re.compile(r"[a-z0-9]\\?_[a-z]|\b(hf|sd|t80|avg|cmp)\b")


@pytest.mark.parametrize("study", ["hrm_tiering", "hrm_sudoku", "speed_levers"])
def test_every_figure_has_a_caption_and_no_text_has_a_code_name(study):
    folder = ROOT / "figures" / "h100" / study
    captions = [figure.with_suffix(".caption.txt") for figure in folder.glob("*.png")]
    assert captions
    for file in [*captions, *folder.glob("*.md")]:
        text = file.read_text().replace(study, "")
        assert "H100" in text, file.name
        assert not CODE_NAME.search(text), file.name
