"""Failures during training, as messages that name the cause and the fix."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from densenas.core.errors import DensenasError
from densenas.data.batches.decoder import BATCH_TIMEOUT_S

NOT_FINITE = (
    "The loss is no longer finite, and nothing was saved from this state. Start again with "
    "--force, "
    "and give `search run` or `search train` a lower --lr."
)


@contextmanager
def explained_failures() -> Iterator[None]:
    kept = "Any checkpoint is intact, and the same command continues from it."
    try:
        yield
    except torch.OutOfMemoryError:
        raise DensenasError(
            "The GPU ran out of memory. Split each batch with --accumulate 2 or more, and start "
            "again with --force."
        ) from None
    except RuntimeError as error:
        text = str(error)
        workers = "Enlarge it (in Docker, --shm-size 2g), or lower --workers; 0 needs none."
        if re.search("shared memory|shm|No space left", text):
            raise DensenasError(
                f"The data workers ran out of shared memory, which is /dev/shm. {workers} {kept}"
            ) from None
        if "DataLoader timed out" in text:
            raise DensenasError(
                f"No images came from the data workers for {BATCH_TIMEOUT_S:.0f} seconds. Either "
                f"their disk has stalled, or /dev/shm is too small. {workers} {kept}"
            ) from None
        if "DataLoader worker" in text:
            raise DensenasError(
                f"A data worker died, often for lack of memory or of /dev/shm: {text} {kept}"
            ) from None
        if isinstance(error, torch.distributed.DistError) or "gloo" in text:
            raise DensenasError(f"Another rank died or cannot be reached. {kept}") from None
        raise
