"""Join a profiler's trace to the list of operations, and say where the time goes.

events -> calls -> subsystems and prices -> result -> findings and figures
"""

from .breakdown import Breakdown, kernel_breakdown
from .figures import operator_labels, operator_roofline, operator_times, subsystem_style
from .findings import Finding
from .marks import region
from .profiler import profile, read_trace
from .result import TimeProfile
from .subsystems import SUBSYSTEMS

__all__ = [
    "SUBSYSTEMS",
    "Breakdown",
    "Finding",
    "TimeProfile",
    "kernel_breakdown",
    "operator_labels",
    "operator_roofline",
    "operator_times",
    "profile",
    "read_trace",
    "region",
    "subsystem_style",
]
