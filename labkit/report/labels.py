"""Label points so that no label covers another, a point or a line."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox

_DISTANCES_PT = (4.5, 10, 17, 26, 37, 50, 66)
_ANGLES = (0, 180, 270, 90, 315, 135, 225, 45, 338, 158, 292, 112, 248, 68, 202, 22)


def place_labels(axes: Axes, points: Sequence[tuple[float, float, str]], size: float = 6) -> None:
    """Call it last, since it needs the final layout. A label that lies apart gets a leader."""
    figure: Any = axes.figure
    figure.draw_without_rendering()
    figure.draw_without_rendering()
    scale, frame = figure.dpi / 72, axes.get_window_extent()
    anchors = axes.transData.transform([point[:2] for point in points])
    taken = [Bbox([at - 2.5 * scale, at + 2.5 * scale]) for at in anchors]
    taken += [text.get_window_extent() for text in axes.texts]
    dots = [line.get_transform().transform(line.get_xydata()) for line in axes.lines]
    dots = [xy for xy, line in zip(dots, axes.lines, strict=True) if line.get_marker() != "None"]
    marked = np.concatenate([anchors, *dots])
    lines = [
        line.get_transform().transform_path(line.get_path())
        for line in axes.lines
        if line.get_linestyle() != "None"
    ]
    leaders: list[Any] = []
    crowding = (np.linalg.norm(anchors[:, None] - anchors, axis=2) < 30 * scale).sum(1)
    for index in np.argsort(-crowding, kind="stable"):
        (x, y, text), anchor = points[index], anchors[index]
        probe = axes.text(0, 0, text, size=size)
        half = np.array(probe.get_window_extent().size) / 2 + scale
        probe.remove()
        others = taken[:index] + taken[index + 1 :]
        options: list[Any] = []
        for distance in _DISTANCES_PT:
            for angle in map(math.radians, _ANGLES):
                direction = np.array([math.cos(angle), math.sin(angle)])
                near = anchor + distance * scale * direction
                centre = near + half * np.clip(2.5 * direction, -1, 1)
                box, leader = Bbox([centre - half, centre + half]), np.linspace(anchor, near, 24)
                cost = 1000 * (
                    box.count_overlaps(taken) + 2 * (frame.count_contains(box.corners()) < 4)
                )
                cost += 100 * box.padded(scale).count_contains(marked)
                gaps = np.linalg.norm(np.maximum(abs(anchors - centre) - half, 0), axis=1)
                cost += 40 * (gaps < gaps[index]).any()  # it would read as another point's
                cost += 100 * sum(line.intersects_bbox(box, filled=False) for line in lines)
                cost += 100 * sum(box.count_contains(path) > 0 for path in leaders)
                cost += 50 * sum(other.count_contains(leader[6:]) > 0 for other in others)
                options.append((cost + distance, len(options), centre, box, leader))
            if min(options)[0] <= distance:
                break
        _, _, centre, box, leader = min(options)
        taken.append(box)
        offset = (centre - anchor) / scale
        label = axes.annotate(text, (x, y), offset, textcoords="offset points", size=size,
                              ha="center", va="center")  # fmt: skip
        label.set_in_layout(False)
        if np.linalg.norm(leader[-1] - anchor) > 5 * scale:
            leaders.append(leader)
            ends = axes.transData.inverted().transform(leader[[0, -1]])
            axes.plot(*ends.T, color="0.55", linewidth=0.35, zorder=1, scalex=False, scaley=False)
