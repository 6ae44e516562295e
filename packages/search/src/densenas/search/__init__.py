"""The search, and with it the documented functions for data and for training.

The public names are in `__init__.pyi`. Each loads on first use, and torch only when it is needed.
"""

import re
from importlib import import_module
from pathlib import Path

import densenas.core.openmp  # noqa: F401

_STUB = Path(__file__).with_suffix(".pyi").read_text("utf-8")
_MODULES = {name: module for module, name in re.findall(r"from (\S+) import (\w+)", _STUB)}
__all__ = [*_MODULES]


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(name)
    return getattr(import_module(_MODULES[name]), name)
