"""Spaces, architectures and models.

The public names are in `__init__.pyi`. Each loads on first use, and torch only when it is needed.
"""

import lazy_loader

import densenas.core.openmp  # noqa: F401

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
