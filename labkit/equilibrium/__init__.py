"""A language model that is one block's fixed point, and its equilibrium-propagation step."""

from .block import Block
from .checkpoint import load_block, save_block
from .corpus import read_corpus
from .exact import exact_gradient
from .settings import Settings
from .solver import Diverged
from .step import Step
from .training import train

__all__ = [
    "Block",
    "Diverged",
    "Settings",
    "Step",
    "exact_gradient",
    "load_block",
    "read_corpus",
    "save_block",
    "train",
]
