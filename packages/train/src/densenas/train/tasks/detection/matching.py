"""Which of a detector's boxes are right, and the scores that follow from that."""

import contextlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from densenas.core.graphs.weights import Floats
from densenas.core.spaces.encoding import Array
from densenas.data.files.stores import Indices
from densenas.data.sets.boxes import ANY_CLASS, Boxes, overlaps, shares_in

LEAST_OVERLAP = 0.5
# What a find has taken, if that is no true box.
FALSE, IN_CROWD = -1, -2
_RECALLS = np.linspace(0, 1, 101)
_DRAWS = 400
_THRESHOLDS = np.arange(5, 96) / 100
# Few boxes make a jagged curve, so neighbouring thresholds are averaged over this span.
_THRESHOLD_SPREAD = 0.04


def matched(found: Floats, truth: Boxes, crowds: Boxes) -> Indices:
    """For each box that was found, the surest first: the true one that it takes, if any."""
    shares = overlaps(found[:, :4], truth[:, 1:]) * (found[:, 5:] == truth[:, 0])
    inside = shares_in(found[:, :4], crowds[:, 1:]) >= LEAST_OVERLAP
    inside &= (found[:, 5:] == crowds[:, 0]) | (crowds[:, 0] == ANY_CLASS)
    taken = np.where(inside.any(1), IN_CROWD, FALSE)
    for row in np.flatnonzero(shares.max(1, initial=0) >= LEAST_OVERLAP):
        if shares[row, best := shares[row].argmax()] >= LEAST_OVERLAP:
            taken[row], shares[:, best] = best, 0
    return taken


def coco_percent(
    found: Sequence[Floats], truth: Sequence[Boxes], crowds: Sequence[Boxes], classes: int
) -> Array:
    """COCO's AP: [overlap from 0.5 to 0.95, class]. It is NaN for a class without true boxes."""
    from faster_coco_eval import COCO, COCOeval_faster  # Slow to import.

    def listed(image: int, label: float, corners: Floats, **more: float) -> dict[str, object]:
        # Overlaps are the same in any units.
        left, top, right, bottom = (1000 * corners.astype(float)).tolist()
        box = [left, top, right - left, bottom - top]
        return {"image_id": image, "category_id": int(label), "bbox": box, "area": 1, **more}

    def dataset(boxes: list[dict[str, object]]) -> COCO:
        return COCO(
            {
                "images": [{"id": image} for image in range(len(truth))],
                "categories": [{"id": label} for label in range(classes)],
                "annotations": [{"id": n, "iscrowd": 0, **box} for n, box in enumerate(boxes, 1)],
            }
        )

    true = [listed(n, box[0], box[1:]) for n, own in enumerate(truth) for box in own]
    true += [
        listed(n, label, box[1:], iscrowd=1)
        for n, own in enumerate(crowds)
        for box in own
        for label in (range(classes) if box[0] == ANY_CLASS else box[:1])
    ]
    ours = [listed(n, b[5], b[:4], score=float(b[4])) for n, own in enumerate(found) for b in own]
    with contextlib.redirect_stdout(io.StringIO()):
        scorer = COCOeval_faster(dataset(true), dataset(ours), "bbox")
        scorer.params.areaRng, scorer.params.areaRngLbl = [[0, 2]], ["all"]
        scorer.evaluate()
        scorer.accumulate()
    precision = np.asarray(scorer.eval["precision"])[..., 0, -1].mean(1)
    return np.where(precision < 0, np.nan, 100 * precision)


@dataclass(frozen=True)
class Detections:
    """For each readable image: its position, the network's rows, its true boxes and its crowds."""

    positions: Indices
    found: list[Floats]
    truth: list[Boxes]
    crowds: list[Boxes]
    threshold: float
    unreadable_images: int

    @cached_property
    def taken(self) -> list[Indices]:
        return [*map(matched, self.found, self.truth, self.crowds)]

    @cached_property
    def _ranked(self) -> tuple[Indices, Floats, Indices, NDArray[np.bool_]]:
        """All boxes, the surest first: their images, scores and classes, and which are right."""
        rows, taken = np.concatenate(self.found), np.concatenate(self.taken)
        images = np.repeat(np.arange(len(self.found)), [*map(len, self.found)])
        order = np.argsort(-rows[:, 4], kind="stable")
        order = order[taken[order] != IN_CROWD]
        return images[order], rows[order, 4], rows[order, 5].astype(np.int64), taken[order] >= 0

    def scores_of_truth(self, number: int) -> Array:
        """For each true box of that image: the score of the find that takes it, or else 0."""
        scores, right = np.zeros(len(self.truth[number])), self.taken[number] >= 0
        scores[self.taken[number][right]] = self.found[number][right, 4]
        return scores

    def true_counts(self, classes: int) -> Indices:
        """[image, class]."""
        return np.array([np.bincount(t[:, 0].astype(int), minlength=classes) for t in self.truth])

    def counts_from(self, threshold: float, classes: int) -> tuple[Indices, Indices]:
        """For each class: the boxes that are found with at least that score, and the right ones."""
        _, scores, labels, right = self._ranked
        sure = scores >= threshold
        found, hits = (np.bincount(labels[m], minlength=classes) for m in (sure, sure & right))
        return found, hits

    def best_threshold(self, classes: int) -> float:
        """That with the best F1, averaged over the classes."""
        true = self.true_counts(classes).sum(0)
        counts = (self.counts_from(each, classes) for each in _THRESHOLDS)
        f1 = [np.mean(2 * hits[true > 0] / (found + true)[true > 0]) for found, hits in counts]
        near = np.exp(-(((_THRESHOLDS - _THRESHOLDS[:, None]) / _THRESHOLD_SPREAD) ** 2) / 2)
        return float(_THRESHOLDS[(near @ f1 / near.sum(1)).argmax()])

    def weighted_map50(self, weights: Array, classes: int) -> Array:
        """In percent, for each row of `weights`, as if each image were there that often."""
        images, _, labels, right = self._ranked
        totals = weights @ self.true_counts(classes)
        each = np.zeros(totals.shape)
        for label in np.flatnonzero(totals.any(0)):
            own, hit = images[labels == label], right[labels == label]
            for row, counted in enumerate(weights):
                hits = np.cumsum(counted[own] * hit)[hit]
                precision = hits / np.cumsum(counted[own])[hit].clip(1e-9)
                best = np.r_[np.maximum.accumulate(precision[::-1])[::-1], 0]
                recall = hits / max(totals[row, label], 1e-9)
                each[row, label] = best[np.searchsorted(recall, _RECALLS)].mean()
        found: Array = 100 * (each * (totals > 0)).sum(1) / (totals > 0).sum(1).clip(1)
        return found

    def interval(self, groups: Indices, classes: int) -> tuple[float, float]:
        """Of mAP50, at 95%, from drawing as many groups again. `groups` has one for each image."""
        numbers = np.unique(groups, return_inverse=True)[1]
        count, true = numbers.max() + 1, self.true_counts(classes).sum(1)
        draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _DRAWS)
        weights = draws[:, numbers].astype(float)
        low, high = np.percentile(
            self.weighted_map50(weights[weights @ true > 0], classes), [2.5, 97.5]
        )
        # A few groups seldom show the worst one, so half a group may be all wrong, or all right.
        unseen = 0.5 / (len(np.unique(numbers[true > 0])) + 0.5)
        return float((1 - unseen) * low), float(high + unseen * (100 - high))
