"""The interface of something that is timed, and the inputs that it is timed on."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from densenas.core.errors import DensenasError

if TYPE_CHECKING:
    from densenas.core.graphs.weights import Floats

_LISTED_VALUES = 4


def timing_input(dims: tuple[int, ...], dtype: Any = np.float32) -> Floats:
    """Values from 0 to 1, which are valid in any type: an index or a mask gets zeros."""
    values: Floats = np.random.default_rng(0).random(dims, np.float32).astype(dtype, copy=False)
    return values


def fixed_dims(name: str, dims: list[Any], batch_size: int) -> tuple[int, ...]:
    """An input's shape, with a dynamic first axis set to the batch size."""
    known = [size if isinstance(size, int) and size > 0 else None for size in dims]
    if None in known[1:]:
        raise DensenasError(
            f"The model's input '{name}' has the shape {dims}, and only the first axis may be "
            "dynamic. Give --input-size, or export it with a fixed image size."
        )
    if len(known) == 4 and known[0] not in (None, batch_size):
        raise DensenasError(
            f"The model is fixed at batch {known[0]}, and this measurement is for batch "
            f"{batch_size}. Export it with a dynamic batch, or set --batch-size to match."
        )
    return tuple(size or batch_size for size in known)


class Runner(ABC):
    """A loaded graph with an input in place. Dropping it frees what it holds."""

    # What each input was given, by its name.
    feeds: Mapping[str, Floats] = MappingProxyType({})

    def further_inputs(self) -> list[str]:
        """Those beside the largest one, each with the values that were made up for it."""
        image = max(self.feeds, key=lambda name: self.feeds[name].size, default=None)
        return [
            f"{name} = {', '.join(f'{value:.3g}' for value in values.flat)}"
            if values.size <= _LISTED_VALUES
            else f"{name} = {values.size:,} values from {values.min():.2g} to {values.max():.2g}"
            for name, values in self.feeds.items()
            if name != image
        ]

    @abstractmethod
    def time_ms(self) -> float:
        """Run once and say how long it took, without transfers to or from a GPU."""

    @abstractmethod
    def outputs(self, images: Floats) -> list[Floats]:
        """All of them, for one batch."""

    def infer(self, images: Floats) -> Floats:
        """The first output for one batch."""
        return self.outputs(images)[0]

    def infer_batches(self, images: Floats, batch_size: int) -> list[Floats]:
        """Each output of several whole batches, since a call may have to cross a slow link."""
        starts = range(0, len(images), batch_size)
        return joined([self.outputs(images[at : at + batch_size]) for at in starts])


def joined(batches: list[list[Floats]]) -> list[Floats]:
    """From the outputs of each batch to those of all."""
    return [np.concatenate(parts) for parts in zip(*batches)]


def tried(runner: Runner) -> Runner:
    """Someone else's graph may load, and then fail on its input."""
    try:
        runner.time_ms()
    except DensenasError:
        raise
    except Exception as error:  # The runtimes' errors share no narrower base class.
        raise DensenasError(
            f"The model loads, but fails on its input: {error} If it takes any size, try another "
            "--input-size: many detectors need multiples of 32."
        ) from None
    return runner
