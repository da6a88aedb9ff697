"""What run.json says of a new run, whether a notebook makes it or a race."""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

import torch

from ..hardware.device import device_name
from ..hardware.sensors import driver_version
from ..paths import public_value
from . import fingerprint, provenance


def new_record(
    study: str,
    values: Mapping[str, Any],
    given: Iterable[str],
    tracked: Mapping[str, Any],
    device: torch.device,
) -> dict[str, Any]:
    """`values` are the parameters, with `preset` and `seed`. `tracked` are more inputs to hash."""
    drivers = {"cuda": torch.version.cuda, "driver": driver_version(device)}
    return {
        "study": study,
        "preset": values["preset"],
        "parameters": as_stored(values),
        "given": sorted(given),
        "files": provenance.input_hashes({**values, **tracked}),
        "device": device_name(device),
        "threads": None if device.type == "cuda" else torch.get_num_threads(),
        "versions": provenance.library_versions() | drivers,
        "git_commit": provenance.git_commit(),
        "code_hash": fingerprint.harness_hash(),
        "seed": values["seed"],
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "id": uuid.uuid4().hex,
    }


def as_stored(value: Any) -> Any:
    """Return a value as it comes back from run.json."""
    return json.loads(json.dumps(public_value(value), default=str))
