"""The interface of something that is timed."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from densenas.core.graphs.weights import Floats


class Runner(ABC):
    """A loaded graph with an input in place. Dropping it frees what it holds."""

    @abstractmethod
    def time_ms(self) -> float:
        """Run once and say how long it took, without transfers to or from a GPU."""

    @abstractmethod
    def infer(self, images: Floats) -> Floats:
        """The first output for one batch."""

    def infer_batches(self, images: Floats, batch_size: int) -> Floats:
        """Several whole batches in one call, since a call may have to cross a slow link."""
        starts = range(0, len(images), batch_size)
        return np.concatenate([self.infer(images[at : at + batch_size]) for at in starts])
