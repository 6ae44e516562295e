"""How well a detector finds the labelled boxes."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from densenas.core.storage.records import added
from densenas.data.files.stores import Indices
from densenas.data.readers.reader import some
from densenas.train.tasks.detection.matching import Detections, coco_percent
from densenas.train.tasks.results import Beside, Score, Scores, Trained

_CHANCE_PERCENT, _FEWEST_BOXES = 1.0, 10


class BoxScores(Scores):
    """COCO's AP at an overlap of 0.5 (`map50`), and from 0.5 to 0.95 (`map`), over the classes.

    `map50_interval` is a 95% interval, which allows for the images' `groups`. A class's `precision`
    and `recall` are of the boxes that score at least `threshold`. `boxes` counts its true ones.
    """

    METRIC: ClassVar[str] = "map50"
    HEADLINE: ClassVar[str] = "The detector has an mAP50 of {} on {} test images."
    COMPARED: ClassVar = {"map50": "mAP50", "map": "mAP"}

    map50: float
    map: float
    map50_interval: tuple[float, float]
    threshold: float
    ap50: dict[str, float | None]
    precision: dict[str, float | None]
    boxes: dict[str, int]

    @property
    def score(self) -> Score:
        return Score(map50=self.map50)

    @property
    def interval(self) -> tuple[float, float]:
        return self.map50_interval

    @property
    def second_figure(self) -> str:
        return f"mAP {self.map:.2f}%"

    def near_chance(self, balanced: bool) -> str | None:
        return (
            f"{self.map50:.1f} mAP50 on validation images" if self.map50 < _CHANCE_PERCENT else None
        )

    def doubts(self) -> Iterator[str]:
        if few := [name for name, count in self.boxes.items() if 0 < count < _FEWEST_BOXES]:
            yield (
                f"These classes have fewer than {_FEWEST_BOXES} boxes in the test images, and yet "
                f"weigh as much in the mAP as any other: {some(few)}."
            )


class DetectorResult(BoxScores, Trained):
    """A detector's training. `training_map50` is on a sample of the training images."""

    FORMAT: ClassVar[str] = "densenas-detector-result"

    threshold_is_fitted: bool = False
    teacher_map50: float | None = None
    training_map50: float | None = None
    init_map50: float | None = None
    map50_with_slips: dict[str, float] = added({})

    @property
    def beside(self) -> Beside:
        return Beside(self.teacher_map50, self.init_map50, self.map50_with_slips)


def score_boxes(found: Detections, class_names: tuple[str, ...], groups: Indices) -> BoxScores:
    """`groups` has a number for each image of the loader."""
    classes, groups = len(class_names), groups[found.positions]
    true = found.true_counts(classes).sum(0)
    sure, hits = found.counts_from(found.threshold, classes)
    # Without a true box, there is nothing to average.
    each = np.zeros((1, classes))
    if true.any():
        each = coco_percent(found.found, found.truth, found.crowds, classes)
    map50 = float(np.nanmean(each[0]))
    low, high = found.interval(groups, classes) if true.any() else (0, 100)

    def by_class(values: Indices, counts: Indices) -> dict[str, float | None]:
        triples = zip(class_names, values, counts, strict=True)
        return {name: 100 * value / count if count else None for name, value, count in triples}

    return BoxScores(
        map50=map50,
        map=np.nanmean(each),
        map50_interval=(min(low, map50), max(high, map50)),
        threshold=found.threshold,
        ap50={
            n: ap if count else None
            for n, ap, count in zip(class_names, each[0], true, strict=True)
        },
        precision=by_class(hits, sure),
        recall=by_class(hits, true),
        boxes=dict(zip(class_names, true, strict=True)),
        images=len(found.positions),
        unreadable_images=found.unreadable_images,
        groups=len(np.unique(groups)),
    )
