"""Accuracy of a network on labelled images."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, stdtrit

from densenas.core.storage.records import Record, added
from densenas.data.splits import Mask
from densenas.data.stores import Indices
from densenas.train.tasks.results import Scores, Trained

_Z = float(ndtri(0.975))
# A few groups seldom show the worst one. So this much of a group that is wholly wrong is added to
# them, and as much of one that is wholly right.
_UNSEEN_GROUPS = 0.5


def wilson_percent(share: float, images: float) -> tuple[float, float]:
    centre = share + _Z**2 / (2 * images)
    spread = _Z * math.sqrt(share * (1 - share) / images + (_Z / (2 * images)) ** 2)
    low, high = (100 * (centre + sign * spread) / (1 + _Z**2 / images) for sign in (-1, 1))
    return max(low, 0), min(high, 100)


def independent_images(groups: Indices) -> float:
    """How many they are worth, if those of a group are all right or all wrong (Kish, 1965)."""
    return len(groups) ** 2 / max(
        float(np.square(np.unique(groups, return_counts=True)[1]).sum()), 1
    )


def interval_percent(right: Mask, groups: Indices) -> tuple[float, float]:
    """Wilson's, for the number of independent images that would vary as much as these groups do.

    That is after Korn and Graubard (1998). It is never less than `independent_images`.
    """
    numbers, least = np.unique(groups, return_inverse=True)[1], independent_images(groups)
    sizes, hits = np.bincount(numbers), np.bincount(numbers, right)
    freedom, usual_size = max(least - 1, 1), len(right) / least
    total = len(right) + 2 * _UNSEEN_GROUPS * usual_size
    share = (hits.sum() + _UNSEEN_GROUPS * usual_size) / total
    squares = np.square(hits - share * sizes).sum() * (freedom + 1) / freedom
    squares += _UNSEEN_GROUPS * usual_size**2 * (share**2 + (1 - share) ** 2)
    independent = share * (1 - share) * total**2 / squares * (_Z / stdtrit(freedom, 0.975)) ** 2
    return wilson_percent(float(right.mean()), min(max(independent, least), len(right)))


_MAX_CONFUSION_CLASSES, _CHANCE_MARGIN = 200, 0.1
_THRESHOLDS = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)


class Threshold(Record):
    """If only the images with at least that confidence are answered. Percentages."""

    confidence: float
    answered: float
    top1: float | None


class Evaluation(Scores):
    """A classifier's. `confusion` is [true][predicted], and is left out above 200 classes.

    `top1_interval` and `recall_intervals` are 95% intervals, which allow for the images' `groups`.
    """

    METRIC: ClassVar[str] = "top1"
    HEADLINE: ClassVar[str] = "The model gets {} of {} test images right."
    COMPARED: ClassVar = {"top1": "Top-1 (%)", "balanced_top1": "Balanced (%)"}

    top1: float
    top5: float
    balanced_top1: float
    largest_class_percent: float
    confusion: tuple[tuple[int, ...], ...] | None
    top1_interval: tuple[float, float] | None = None
    thresholds: tuple[Threshold, ...] = ()
    recall_intervals: dict[str, tuple[float, float]] = added({})

    @property
    def interval(self) -> tuple[float, float]:
        return self.top1_interval or wilson_percent(self.top1 / 100, self.images)

    @property
    def second_figure(self) -> str:
        return f"balanced {self.balanced_top1:.2f}%"

    def near_chance(self, balanced: bool) -> str | None:
        """Within a tenth of the way from always naming one class to being always right."""
        accuracy, chance = self.top1, self.largest_class_percent
        if balanced:
            classes = sum(value is not None for value in self.recall.values())
            accuracy, chance = self.balanced_top1, 100 / classes
        if accuracy >= chance + _CHANCE_MARGIN * (100 - chance):
            return None
        return (
            f"{self.top1:.1f}% on validation images, where the largest class is "
            f"{self.largest_class_percent:.1f}%"
        )

    def doubts(self) -> Iterator[str]:
        if self.interval[0] <= (largest := self.largest_class_percent):
            how = "lies inside the interval" if self.top1 > largest else "is no worse"
            yield f"Always naming the largest class would score {largest:.1f}%, which {how}."

    def without_unknown(self) -> str:
        known = max(self.images - sum(self.unknown_classes.values()), 1)
        return f" On the others, it gets {self.top1 * self.images / known:.1f}%."


class TrainResult(Evaluation, Trained):
    """A classifier's training. `training_top1` is on a sample of the training images.

    `temperature` was fitted on `validation_images`, unless their `validation_groups` are too few.
    `rare_class_lift` times the logarithm of each class's share was taken from its logit.
    `init_top1` is that of the model that was fine-tuned, on the same test images.
    """

    FORMAT: ClassVar[str] = "densenas-train-result"

    temperature: float | None = None
    teacher_top1: float | None = added(None)
    training_top1: float | None = added(None)
    top1_with_slips: dict[str, float] = added({})
    rare_class_lift: float | None = added(None)
    init_top1: float | None = added(None)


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
