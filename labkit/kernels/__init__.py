"""Triton kernels beside their torch references. Importing this package does not import Triton."""

from .graphs import capture
from .sizes import ceil_div

__all__ = ["capture", "ceil_div"]
