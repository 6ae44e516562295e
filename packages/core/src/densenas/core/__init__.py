"""Spaces, architectures and models."""

from densenas.core.arch import Architecture
from densenas.core.errors import DensenasError
from densenas.core.model import Model
from densenas.core.network import build_network
from densenas.core.run import load_architecture
from densenas.core.space import Space, load_space

__all__ = [
    "Architecture",
    "DensenasError",
    "Model",
    "Space",
    "build_network",
    "load_architecture",
    "load_space",
]
