"""Compile a document with a real TeX."""

import re
import shutil
import subprocess

import pytest

needs_tex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
_FAULTS = "Overfull|Float too large|Missing character|multiply defined|Reference .* undefined"


def compile_tex(file, out):
    """Return the log's lines about what a reader would see to be wrong. An error fails the test."""
    options = ["-halt-on-error", "-interaction=nonstopmode", f"-output-directory={out}"]
    for _ in range(2):  # labels are read back on the second pass
        command = ["pdflatex", "-draftmode", *options, file.name]
        done = subprocess.run(command, cwd=file.parent, capture_output=True)
        log = (out / f"{file.stem}.log").read_text(errors="replace")
        assert done.returncode == 0, log[-2000:]
    return [line for line in log.splitlines() if re.search(_FAULTS, line)]
