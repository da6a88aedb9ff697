"""`--style` reaches a user's own notebook, in whichever process draws it."""

import re
import shutil
from pathlib import Path

import pytest
from support import ROOT, write_notebook

from labkit.cli import main

RUN = ROOT / "figures" / "h100" / "memory_hierarchy"
STYLE = "base: icml\nrename: {mine: ours}\ndrop: [rival, rivl]\n"


def notebook(folder, last_line=""):
    return write_notebook(
        folder / "own.ipynb",
        "recorded = out = overwrite = None",
        "from labkit.study import Study\n"
        "study = Study('memory_hierarchy', globals(), suites=['s'], parameters={})",
        "import matplotlib.pyplot as plt\n"
        "figure, axes = plt.subplots(figsize=(4, 3))\n"
        "axes.plot([1, 2], label='mine')\n"
        "axes.plot([2, 1], label='rival')\n"
        f"axes.legend()\n{last_line}\n"
        "study.save_figure('race', figure)",
    )


@pytest.mark.parametrize("command", ["paper", "draw"])
def test_a_users_notebook_is_drawn_in_the_style(command, tmp_path, capfd):
    (tmp_path / "my.yaml").write_text(STYLE)
    options = [f"--notebook={notebook(tmp_path)}", f"--style={tmp_path / 'my.yaml'}"]
    assert main([command, str(RUN), *options, f"--out={tmp_path / 'out'}"]) == 0
    pdf = (tmp_path / "out" / "memory_hierarchy" / "race.pdf").read_bytes()
    assert b"/MediaBox [ 0 0 234 " in pdf
    assert b"STIXGeneral" in pdf
    (complaint,) = [line for line in capfd.readouterr().err.splitlines() if "the style" in line]
    assert complaint.endswith("drops 'rivl', but no figure has such a series; did you mean rival?")


def test_a_draft_outlasts_the_scratch_folder_of_paper(tmp_path, capfd):
    own = notebook(tmp_path, "axes.text(1, 1, 'much too far to the right')")
    assert main(["paper", str(RUN), f"--notebook={own}", f"--out={tmp_path / 'out'}"]) == 1
    found = re.search(r"the text 'much too far.* draft to look at: (.*)", capfd.readouterr().err)
    draft = Path(shutil.move(found[1], tmp_path))
    assert draft.read_bytes().startswith(b"\x89PNG")


def test_plot_takes_a_style(tmp_path):
    options = ["--metric=load_latency", "--style=neurips", f"--out={tmp_path}"]
    assert main(["plot", str(RUN), *options]) == 0
    assert b"/MediaBox [ 0 0 396 " in (tmp_path / "figure.pdf").read_bytes()


@pytest.mark.parametrize("command", [["paper"], ["draw"], ["plot", "--metric=latency"]])
def test_an_unknown_style_is_refused_before_anything_is_drawn(command, tmp_path, capfd):
    assert main([*command, str(RUN), "--style=nips", f"--out={tmp_path / 'out'}"]) == 2
    assert "did you mean neurips?" in capfd.readouterr().err
    assert not (tmp_path / "out").exists()
