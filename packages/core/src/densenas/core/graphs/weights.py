"""What a graph is written with: its weights, and what prepares its input."""

import math
from collections.abc import Callable
from dataclasses import dataclass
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


@dataclass(frozen=True)
class PixelInput:
    """The input is uint8, height × width × `channels`. One grey channel may feed three.

    `mean` and `std` are in the order of the input's channels, for values from 0 to 1.
    """

    channels: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    temperature: float = 1.0

    @property
    def offset_and_gain(self) -> tuple[Floats, Floats]:
        """A pixel becomes (pixel − offset) × gain."""
        mean, std = (255 * np.array(values, np.float32) for values in (self.mean, self.std))
        return mean, np.reciprocal(std)
