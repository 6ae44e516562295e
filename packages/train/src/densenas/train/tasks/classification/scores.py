"""Accuracy of a network on labelled images."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from densenas.core.storage.records import Record, added
from densenas.data.files.stores import Indices
from densenas.train.tasks.intervals import interval_percent, wilson_percent
from densenas.train.tasks.results import Beside, Score, Scores, Trained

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
    def score(self) -> Score:
        return Score(top1=self.top1)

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

    @property
    def beside(self) -> Beside:
        return Beside(self.teacher_top1, self.init_top1, self.top1_with_slips)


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
