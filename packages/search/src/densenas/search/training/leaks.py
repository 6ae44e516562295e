"""Which images a model was trained on, and whether it is being scored on them."""

from collections.abc import Sequence

import numpy as np

from densenas.core.errors import log
from densenas.core.networks.model import Model
from densenas.search.data.dataset import Data
from densenas.search.data.images import Images
from densenas.search.data.readers.reader import some
from densenas.search.data.stores import DIGEST
from densenas.search.engine.scoring import Evaluation
from densenas.search.training.classifiers import Classifier

# A safetensors header holds 100 MB.
_MAX_RECORDED_IMAGES = 10_000_000


def training_digests(images: Images, *donors: Model | Classifier | None) -> bytes | None:
    """What a model stores about its training images, and those of the models it learnt from."""
    earlier = np.frombuffer(b"".join(d.trained_on or b"" for d in donors if d), DIGEST)
    found = np.union1d(images.digests, earlier)
    return found.astype(DIGEST).tobytes() if len(found) <= _MAX_RECORDED_IMAGES else None


def count_seen(test: Images, model: Model | Classifier) -> int | None:
    """None where it may have seen images that it does not record."""
    if model.trained_on is None:
        return None
    return int(test.among(model.trained_on).sum()) or (None if model.foreign_sources else 0)


def foreign_warning(sources: Sequence[str]) -> str | None:
    if not sources:
        return None
    return (
        f"The training images of {some(sources)} are unknown. If any of these test images are "
        "among them, the accuracy is too high."
    )


def warn_of_seen(scores: Evaluation) -> None:
    if scores.seen_images:
        log.warning(
            "The model was trained on %d of these %d test images, so this accuracy is too high. "
            "Remove the copies, or score it on other images.",
            *(scores.seen_images, scores.images),
        )


def count_copied(data: Data) -> int:
    """The test images that have an exact or a resized copy among the training images."""
    train, test = np.split(data.copies, [len(data.train)])
    return int(np.isin(test, train).sum())
