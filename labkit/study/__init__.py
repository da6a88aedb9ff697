"""What a notebook stands on: its parameters, its run folder, its sweeps and its exports."""

import importlib
from typing import TYPE_CHECKING, Any

from .parameters import Param

if TYPE_CHECKING:
    from .contestants import Contestant, load_contestants, track_contestants
    from .study import Study

__all__ = ["Contestant", "Param", "Study", "load_contestants", "track_contestants"]
# These are imported on demand, so that the command line starts without torch.
_MODULES = {
    "Contestant": ".contestants",
    "Study": ".study",
    "load_contestants": ".contestants",
    "track_contestants": ".contestants",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(importlib.import_module(_MODULES[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
