"""The inputs that a graph is timed on."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from densenas.core.errors import DensenasError

if TYPE_CHECKING:
    from densenas.core.graphs.weights import Floats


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
