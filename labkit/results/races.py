"""What a run of `labkit.race` records beyond any other run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

SUITE = "race"
MARK = {"made_by": "race"}  # in run.json
# The note of a function's latency may have these.
DTYPE_NOTE = "inputs in "  # and then the dtype of the largest
IN_PLACE_NOTE = "changes its inputs"
EAGER_NOTE = "cannot be replayed in a CUDA graph"


def is_race(record: Mapping[str, Any]) -> bool:
    return MARK.items() <= record.items()
