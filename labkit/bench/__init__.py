"""The one harness that times everything, and the probes and counters beside it."""

from ..errors import Unsupported
from .ablation import Ablation, ablate, accuracy_rows, lever_grid, name_of
from .ceilings import (
    PRECISION,
    ceiling_rows,
    datasheet_rows,
    matmul_work,
    present_spec,
    roof_rows,
    time_burst,
)
from .counters import RANGE_PREFIX, read_counters
from .energy import measure_draw
from .intervals import mean_row, share_row
from .memory import peak_memory, require_memory, storage_bytes
from .outcomes import WrongResult, failure_row, relative_error, unsupported_on_error
from .probes import load_latency, memory_probe, read_bandwidth
from .profiling import tracing
from .progress import say
from .replaying import replays_correctly, synchronises
from .samplers import Span, SpanLog, Work, cache_flusher, now_us
from .sensors import sensor_rows
from .sustained import time_sustained
from .sweep import grid, remembered
from .timing import Timing, ratio_row, seconds_of, time_in_turns, time_spans, time_variants

__all__ = [
    "PRECISION",
    "RANGE_PREFIX",
    "Ablation",
    "Span",
    "SpanLog",
    "Timing",
    "Unsupported",
    "Work",
    "WrongResult",
    "ablate",
    "accuracy_rows",
    "cache_flusher",
    "ceiling_rows",
    "datasheet_rows",
    "failure_row",
    "grid",
    "lever_grid",
    "load_latency",
    "matmul_work",
    "mean_row",
    "measure_draw",
    "memory_probe",
    "name_of",
    "now_us",
    "peak_memory",
    "present_spec",
    "ratio_row",
    "read_bandwidth",
    "read_counters",
    "relative_error",
    "remembered",
    "replays_correctly",
    "require_memory",
    "roof_rows",
    "say",
    "seconds_of",
    "sensor_rows",
    "share_row",
    "storage_bytes",
    "synchronises",
    "time_burst",
    "time_in_turns",
    "time_spans",
    "time_sustained",
    "time_variants",
    "tracing",
    "unsupported_on_error",
]
