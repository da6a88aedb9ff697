"""Check that a figure's text lies within it. If it does not, name the text and leave a draft."""

from __future__ import annotations

import io
import sys
import tempfile
import textwrap
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.text import Text
from matplotlib.transforms import Bbox

_SLACK_IN = 0.02
_MOST_NAMED = 3
_DRAFT_DPI = 150


def fits(figure: Figure) -> bool:
    return max(_overhangs(figure, figure.get_tightbbox()).values()) <= _SLACK_IN


def check_fit(figure: Figure) -> None:
    """Raise a `ValueError` if anything would be cut off at the figure's edge."""
    if fits(figure):
        return
    boxes = {
        text: text.get_window_extent().transformed(figure.dpi_scale_trans.inverted())
        for text in _drawn_texts(figure)
    }
    beyond = {text: max(_overhangs(figure, box).values()) for text, box in boxes.items()}
    cut = [text for text in sorted(beyond, key=lambda t: -beyond[t]) if beyond[text] > _SLACK_IN]
    causes = [_describe(figure, _quoted(text), boxes[text]) for text in cut[:_MOST_NAMED]]
    if len(cut) > _MOST_NAMED:
        causes.append(f"so do {len(cut) - _MOST_NAMED} more texts")
    if not cut:
        causes = [_describe(figure, "a legend, an axis or a shape", figure.get_tightbbox())]
    draft = _save_draft(figure, [boxes[text] for text in cut])
    width, height = figure.get_size_inches()
    raise ValueError(
        f"{'; '.join(causes)}. Shorten or wrap it, or enlarge the figure, which is "
        f"{width:g} by {height:.3g} in. There is a draft to look at: {draft}"
    )


def _overhangs(figure: Figure, box: Bbox) -> dict[str, float]:
    """How far a box, in inches, reaches beyond each edge."""
    width, height = figure.get_size_inches()
    return {"left": -box.x0, "bottom": -box.y0, "right": box.x1 - width, "top": box.y1 - height}


def _quoted(text: Text) -> str:
    first_line, *more_lines = textwrap.wrap(text.get_text(), 60)
    shown = f"{first_line} ..." if more_lines else first_line
    return f"the text {shown!r}"


def _describe(figure: Figure, what: str, box: Bbox) -> str:
    side, inches = max(_overhangs(figure, box).items(), key=lambda overhang: overhang[1])
    return f"{what} runs {inches:.2f} in off the figure at the {side}"


def _drawn_texts(figure: Figure) -> list[Text]:
    """An axis also keeps labels for ticks that it does not draw."""
    unused = set()
    for axes in figure.axes:
        for axis in (axes.xaxis, axes.yaxis):
            low, high = sorted(axis.get_view_interval())
            unused.update(axis.findobj(Text))
            if axes.axison and axis.get_visible():
                unused -= {axis.label, axis.get_offset_text()}
                for tick in [*axis.get_major_ticks(), *axis.get_minor_ticks()]:
                    if tick.get_loc() is not None and low <= tick.get_loc() <= high:
                        unused -= {tick.label1, tick.label2}
    texts = [text for text in figure.findobj(Text) if text not in unused]
    return [text for text in texts if text.get_visible() and text.get_text().strip()]


def _save_draft(figure: Figure, boxes: list[Bbox]) -> str:
    """Draw the figure uncut, with its edge and `boxes` in red, and return the file's path.

    The file is in the system's temporary folder, which outlasts a command's own scratch folder.
    """
    look: dict[str, Any] = {"fill": False, "edgecolor": "red", "linewidth": 0.6, "clip_on": False}
    to_fractions = figure.dpi_scale_trans + figure.transFigure.inverted()
    shares = [box.transformed(to_fractions) for box in [figure.bbox_inches, *boxes]]
    outlines = [Rectangle(box.p0, box.width, box.height, **look) for box in shares]
    for outline in outlines:
        figure.add_artist(outline)
    # Text far away, as at a wrong coordinate, must not make the picture huge.
    extent: Any = Bbox.intersection(figure.get_tightbbox(), figure.bbox_inches.padded(10))
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=_DRAFT_DPI, bbox_inches=extent.padded(0.2))
    for outline in outlines:
        outline.remove()
    with tempfile.NamedTemporaryFile(prefix="labkit_draft_", suffix=".png", delete=False) as file:
        file.write(png.getvalue())
    if (ipython := sys.modules.get("IPython")) and ipython.get_ipython():
        from IPython.display import Image, display

        display(Image(png.getvalue()))
    return file.name
