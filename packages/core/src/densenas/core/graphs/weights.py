"""The weights that a graph is written with."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import NDArray

from densenas.core.ops.primitives import Conv, Linear

Floats = NDArray[np.float32]
# The weight and bias of the node at "LAYER.NAME".
Weights = Callable[[str, Conv | Linear], tuple[Floats, Floats]]


@cache
def _noise() -> Floats:
    """So short that a graph compresses well on its way to a device."""
    return np.random.default_rng(0).standard_normal(4093, dtype=np.float32)


def timing_weights(path: str, spec: Conv | Linear) -> tuple[Floats, Floats]:
    """Quick random weights that keep activations clear of zeros and denormals."""
    shape = spec.weight_shape
    weight = np.resize(_noise()[: math.prod(shape)], shape) * math.prod(shape[1:]) ** -0.5
    return weight.astype(np.float32, copy=False), np.full(shape[0], 0.1, np.float32)
