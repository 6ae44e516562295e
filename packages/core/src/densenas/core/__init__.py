"""Spaces, architectures and models."""

import densenas.core.openmp  # noqa: F401
from densenas.core.arch import Architecture
from densenas.core.conversion import convert
from densenas.core.errors import DensenasError
from densenas.core.model import Model
from densenas.core.network import Backbone, build_network
from densenas.core.run import load_architecture, load_model
from densenas.core.space import Space, load_space
from densenas.core.space_file import write_space

__all__ = [
    "Architecture",
    "Backbone",
    "DensenasError",
    "Model",
    "Space",
    "build_network",
    "convert",
    "load_architecture",
    "load_model",
    "load_space",
    "write_space",
]
