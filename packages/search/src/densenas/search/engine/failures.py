"""Failures during training, as messages that name the cause and the fix."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from densenas.core.errors import DensenasError

NOT_FINITE = (
    "The loss is no longer finite, and nothing was saved from this state. Lower --lr and start "
    "again with --force."
)


@contextmanager
def explained_failures() -> Iterator[None]:
    kept = "The last checkpoint is intact, and the same command continues from it."
    try:
        yield
    except torch.OutOfMemoryError:
        raise DensenasError(
            "The GPU ran out of memory. Split each batch with --accumulate 2 or more, and start "
            "again with --force."
        ) from None
    except RuntimeError as error:
        text = str(error)
        if "DataLoader worker" in text:
            raise DensenasError(
                f"A data worker died, often for lack of memory or of /dev/shm: {text} {kept}"
            ) from None
        if isinstance(error, torch.distributed.DistError) or "gloo" in text:
            raise DensenasError(f"Another rank died or cannot be reached. {kept}") from None
        raise
