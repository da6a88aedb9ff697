"""A race's points as the user gave them, and as a run folder can store them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ..errors import Refused, is_number
from ..results.points import distinct_points, plain_point
from ..results.rows import COLUMNS
from ..results.values import Point

_RESERVED = ("suite", "samples", *COLUMNS)


class RacePoints:
    """Any keyword will do, such as `N`, and a value may also be a dtype or a shape.

    Attributes:
        stored: The distinct points, for the run folder.
        keywords: The user's keyword for each of their columns.
    """

    def __init__(self, points: Iterable[Mapping[str, Any]]) -> None:
        given = list(points)
        if not given or not all(isinstance(point, Mapping) for point in given):
            raise Refused("give one or more points, such as bench.grid(size=[256, 1024])")
        columns: dict[str, str] = {}
        for keyword in dict.fromkeys(keyword for point in given for keyword in point):
            column = str(keyword).lower()
            while column in _RESERVED or column in columns.values():
                column += "_"
            columns[keyword] = column
        stored = [
            plain_point({columns[keyword]: _cell(value) for keyword, value in point.items()})
            for point in given
        ]
        self.stored = distinct_points(stored)
        self.keywords = {column: keyword for keyword, column in columns.items()}
        self._given = dict(zip(map(_key, stored), given, strict=True))

    def as_given(self, stored: Point) -> Mapping[str, Any]:
        return self._given[_key(stored)]


def _key(point: Point) -> frozenset[tuple[str, Any]]:
    return frozenset(point.items())


def _cell(value: Any) -> Any:
    if value is None or isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, tuple | list) and all(map(is_number, value)):
        return "×".join(map(str, value))
    return value
