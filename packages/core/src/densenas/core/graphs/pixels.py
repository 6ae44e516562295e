"""A graph that takes an image as cameras hold it, and gives probabilities."""

from dataclasses import dataclass

import numpy as np

from densenas.core.graphs.weights import Floats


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
