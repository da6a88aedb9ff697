"""What work costs: rooflines, counts, a calibrated cost model, and a breakdown by subsystem."""

from .breakdown import kernel_breakdown, region
from .counting import count
from .model import CostModel
from .roofline import Roofline
from .scope import Scope

__all__ = ["CostModel", "Roofline", "Scope", "count", "kernel_breakdown", "region"]
