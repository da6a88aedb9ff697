"""The recursive models HRM and TRM, a fast tiered form of them, and Sudoku with them."""

from .baseline import baseline_stages, compiled_step
from .carry import Carry, States
from .checkpoint import load_checkpoint
from .config import HRMConfig, TRMConfig
from .graphed import GraphedStep
from .losses import act_losses
from .model import HRM, TRM, RecursiveModel
from .on_chip import on_chip_step
from .stages import Stages
from .sudoku.generator import generate_puzzles
from .sudoku.reader import read_puzzles
from .sudoku.solving import Solution, solve
from .tiered import TieredHRM
from .tiers import MemoryTierManager

__all__ = [
    "HRM",
    "TRM",
    "Carry",
    "GraphedStep",
    "HRMConfig",
    "MemoryTierManager",
    "RecursiveModel",
    "Solution",
    "Stages",
    "States",
    "TRMConfig",
    "TieredHRM",
    "act_losses",
    "baseline_stages",
    "compiled_step",
    "generate_puzzles",
    "load_checkpoint",
    "on_chip_step",
    "read_puzzles",
    "solve",
]
