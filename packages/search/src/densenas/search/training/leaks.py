"""Which images a model was trained on, and whether it is being scored on them."""

from collections.abc import Sequence

from densenas.core.errors import log
from densenas.core.networks.model import Model
from densenas.search.data.images import Images
from densenas.search.data.readers.reader import some
from densenas.search.data.seen import Seen
from densenas.search.data.similarity import left_out_notice
from densenas.search.engine.scoring import Evaluation
from densenas.search.training.classifiers import Classifier


def seen_by(model: Model | Classifier | None, *at_hand: Images) -> Seen:
    """A model that only has digests is known better by those of its images that are at hand."""
    if model is None:
        return Seen()
    seen = Seen.stored(model.trained_on, model.training_set)
    for images in at_hand if model.trained_on and not len(seen.likenesses) else ():
        if (trained := images.among(model.trained_on)).any():
            seen |= Seen.of(images.where(trained))
    return seen


def with_left_out(scores: Evaluation, left_out: int, model: Model | Classifier) -> Evaluation:
    none = None if model.trained_on is None or model.foreign_sources else 0
    return scores.replace(left_out_images=left_out, seen_images=none, similar_images=none)


def foreign_warning(sources: Sequence[str]) -> str | None:
    if not sources:
        return None
    return (
        f"The training images of {some(sources)} are unknown. If any of these test images are "
        "among them, the accuracy is too high."
    )


def warn_of_seen(scores: Evaluation) -> None:
    if left_out := scores.left_out_images:
        log.warning(
            "%s", left_out_notice(left_out, left_out + scores.images + scores.unreadable_images)
        )
