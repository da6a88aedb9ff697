"""All the files of one figure: its pictures, and its caption as plain text and as LaTeX."""

from __future__ import annotations

from matplotlib.figure import Figure

from .figures import render_figure
from .latex import latex_caption


def figure_files(
    name: str,
    figure: Figure,
    caption: str = "",
    label: str = "",
    formats: tuple[str, ...] = ("pdf", "png"),
) -> dict[str, bytes | str]:
    """Return the files' contents by their names. A figure without a caption has only pictures."""
    pictures = render_figure(figure, formats)
    files: dict[str, bytes | str] = {f"{name}.{suffix}": pictures[suffix] for suffix in pictures}
    if caption:
        files[f"{name}.caption.txt"] = " ".join(caption.split()) + "\n"
        files[f"{name}.caption.tex"] = latex_caption(caption, label) + "\n"
    return files
