"""The one harness that times everything, and the probes and counters beside it."""

from .ablation import ablate
from .load import sensor_rows
from .memory import peak_memory
from .outcomes import Unsupported, WrongResult, failure_row, relative_error
from .probes import memory_probe
from .sweep import grid
from .timing import Timing, ratio_row, seconds_of, time_spans, time_variants

__all__ = [
    "Timing",
    "Unsupported",
    "WrongResult",
    "ablate",
    "failure_row",
    "grid",
    "memory_probe",
    "peak_memory",
    "ratio_row",
    "relative_error",
    "seconds_of",
    "sensor_rows",
    "time_spans",
    "time_variants",
]
