"""A Llama-style decoder, dense or tensor-train, on which the cost model is checked."""

from .architectures import Architecture, architectures, find_architecture
from .model import Decoder

__all__ = ["Architecture", "Decoder", "architectures", "find_architecture"]
