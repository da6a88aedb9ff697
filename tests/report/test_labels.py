import itertools

import numpy as np
import pytest

from labkit import report
from labkit.report.labels import place_labels


@pytest.mark.parametrize("seed", range(3))
def test_labels_of_crowded_points_cover_nothing(seed):
    points = np.random.default_rng(seed).normal(0.5, 0.06, (12, 2))
    points[1] = points[0]
    with report.new_figure(report.PAGE_IN, 4) as (figure, axes):
        axes.plot(*points.T, "o")
        axes.set(xlim=(0, 1), ylim=(0, 1))
        place_labels(axes, [(x, y, f"a workload, {at}") for at, (x, y) in enumerate(points)])
        figure.draw_without_rendering()
        boxes = [text.get_window_extent() for text in axes.texts]
    assert len(boxes) == 12
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    assert not any(box.count_contains(axes.transData.transform(points)) for box in boxes)
