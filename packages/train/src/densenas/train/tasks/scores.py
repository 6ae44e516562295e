"""Accuracy of a network on labelled images."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, stdtrit

from densenas.core.storage.records import Record, added
from densenas.data.splits import Mask
from densenas.data.stores import Indices

_Z = float(ndtri(0.975))
# A few groups seldom show the worst one. So this much of a group that is wholly wrong is added to
# them, and as much of one that is wholly right.
_UNSEEN_GROUPS = 0.5


def wilson_percent(share: float, images: float) -> tuple[float, float]:
    centre = share + _Z**2 / (2 * images)
    spread = _Z * math.sqrt(share * (1 - share) / images + (_Z / (2 * images)) ** 2)
    low, high = (100 * (centre + sign * spread) / (1 + _Z**2 / images) for sign in (-1, 1))
    return max(low, 0), min(high, 100)


def interval_percent(right: Mask, groups: Indices) -> tuple[float, float]:
    """Wilson's, for the number of independent images that would vary as much as these groups do.

    That is after Korn and Graubard (1998). It is never less than if the images of a group were all
    right or all wrong (Kish, 1965).
    """
    numbers = np.unique(groups, return_inverse=True)[1]
    sizes, hits = np.bincount(numbers), np.bincount(numbers, right)
    least = len(right) ** 2 / float(np.square(sizes).sum())
    freedom, usual_size = max(least - 1, 1), len(right) / least
    total = len(right) + 2 * _UNSEEN_GROUPS * usual_size
    share = (hits.sum() + _UNSEEN_GROUPS * usual_size) / total
    squares = np.square(hits - share * sizes).sum() * (freedom + 1) / freedom
    squares += _UNSEEN_GROUPS * usual_size**2 * (share**2 + (1 - share) ** 2)
    independent = share * (1 - share) * total**2 / squares * (_Z / stdtrit(freedom, 0.975)) ** 2
    return wilson_percent(float(right.mean()), min(max(independent, least), len(right)))


_MAX_CONFUSION_CLASSES = 200
_THRESHOLDS = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)


class Threshold(Record):
    """If only the images with at least that confidence are answered. Percentages."""

    confidence: float
    answered: float
    top1: float | None


class Evaluation(Record):
    """Percentages. `confusion` is [true][predicted], and is left out above 200 classes.

    `left_out_images` counts the images that were not scored, since the model was trained on a copy,
    a near twin or their group. Earlier releases scored those, and counted them in `seen_images` and
    `similar_images`. Both are now 0, or None if the model may have seen images that are unknown.
    `top1_interval` and `recall_intervals` are 95% intervals, which allow for the images' `groups`.
    `unknown_classes` counts the images of each class that the model lacks. They are all wrong.
    """

    top1: float
    top5: float
    balanced_top1: float
    largest_class_percent: float
    images: int
    unreadable_images: int
    recall: dict[str, float | None]
    confusion: tuple[tuple[int, ...], ...] | None
    seen_images: int | None = None
    top1_interval: tuple[float, float] | None = None
    thresholds: tuple[Threshold, ...] = ()
    groups: int | None = added(None)
    similar_images: int | None = added(None)
    unknown_classes: dict[str, int] = added({})
    left_out_images: int | None = added(None)
    recall_intervals: dict[str, tuple[float, float]] = added({})


@dataclass(frozen=True)
class Predictions:
    """A row for each readable image. `guesses` holds the five likeliest classes, best first."""

    positions: Indices
    labels: Indices
    guesses: Indices
    confidence: NDArray[np.float64]
    unreadable_images: int


def score(
    predictions: Predictions, class_names: tuple[str, ...], groups: Indices | None = None
) -> Evaluation:
    """`groups` has a number for each image of the loader. By default each stands alone."""
    groups = predictions.positions if groups is None else groups[predictions.positions]
    truth, guesses, classes = predictions.labels, predictions.guesses, len(class_names)
    right = guesses[:, 0] == truth
    counts, hits = (np.bincount(each, minlength=classes) for each in (truth, truth[right]))
    recall = [100 * hit / n if n else None for hit, n in zip(hits, counts, strict=True)]
    confusion = None
    if classes <= _MAX_CONFUSION_CLASSES:
        cells = np.bincount(truth * classes + guesses[:, 0], minlength=classes**2)
        confusion = cells.reshape(classes, classes).tolist()
    answered = {least: right[predictions.confidence >= least] for least in _THRESHOLDS}
    members = {name: truth == label for label, name in enumerate(class_names) if counts[label]}
    return Evaluation(
        top1=100 * hits.sum() / len(truth),
        top5=100 * (guesses == truth[:, None]).any(1).mean(),
        balanced_top1=float(np.mean([value for value in recall if value is not None])),
        largest_class_percent=100 * counts.max() / len(truth),
        images=len(truth),
        unreadable_images=predictions.unreadable_images,
        recall=dict(zip(class_names, recall, strict=True)),
        confusion=confusion,
        top1_interval=interval_percent(right, groups),
        recall_intervals={n: interval_percent(right[m], groups[m]) for n, m in members.items()},
        groups=len(np.unique(groups)),
        thresholds=tuple(
            Threshold(
                confidence=least,
                answered=100 * len(some) / len(truth),
                top1=100 * some.mean() if len(some) else None,
            )
            for least, some in answered.items()
        ),
    )
