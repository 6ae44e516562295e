"""The validation images: one draw, of which each stage holds out as much as it needs.

A search holds out more than the final training, whose share lies inside the search's. So the
images that the final training keeps back were trained on by no stage.
"""

from densenas.core.errors import DensenasError
from densenas.data.grouping.splits import Mask
from densenas.data.sets.images import Images
from densenas.data.sets.leakage import Seen

_SHARE, _LARGEST_SHARE = 0.05, 0.1
_FEWEST_IMAGES, _ENOUGH_IMAGES, _MOST_IMAGES = 5, 50, 1000
# A check on fewer parts than this is an anecdote.
TELLING_GROUPS = 50


def split_for_search(
    images: Images,
    fraction: float,
    seed: int = 0,
    parents: Seen | None = None,
    marks: str | None = None,
) -> tuple[Images, Images]:
    """No validation image is known from the others, or to a parent that has seen `parents`.

    A search that has begun gives the `marks` of those that it held out.
    """
    if images.RULES != Images.RULES:
        return images.parted(images.for_search(fraction, seed))
    held = images.marked(marks)
    rest, validation = images.parted(_new_to(parents, images, fraction) if held is None else held)
    return rest, Seen.of(rest).new_among(validation, "the search trains on")


def _new_to(parents: Seen | None, images: Images, fraction: float) -> Mask:
    held = new = ~(parents or Seen()).knows(images)
    if not new.any():
        raise DensenasError(
            "The parent was trained on all of these parts, so none are left to compare networks "
            "on. Add images of new parts, or start from the network that it came from."
        )
    # What is new may be a whole class, which must be trained on too.
    if new.sum() > fraction * len(images) or {*images.labels[new]} - {*images.labels[~new]}:
        held = new.copy()
        held[new] = images.where(new).for_validation(max(fraction, min(fraction / new.mean(), 0.5)))
    return held


def usual_fraction(images: int) -> float:
    """What the final training holds out of so many."""
    return min(min(max(_SHARE * images, _ENOUGH_IMAGES), _MOST_IMAGES) / images, _LARGEST_SHARE)


def split_for_training(
    images: Images, fraction: float | None, seen: bytes | None = None, marks: str | None = None
) -> tuple[Images, Images | None]:
    """The images to train on, and those to validate on, unless there are too few.

    No group is held out that has an image in `seen`, which is as `Model.trained_on`.
    """
    if (held := images.marked(marks)) is not None:
        return images.parted(held) if held.any() else (images, None)
    fraction = usual_fraction(len(images)) if fraction is None else fraction
    if fraction * len(images) < _FEWEST_IMAGES:
        return images, None
    held = images.for_validation(fraction) & ~images.in_group_of(images.among(seen))
    return images.parted(held) if held.any() else (images, None)
