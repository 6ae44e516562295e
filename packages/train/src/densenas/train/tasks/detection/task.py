"""Boxes around objects, each with a class."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from densenas.core.errors import DensenasError
from densenas.core.graphs.weights import Floats
from densenas.core.networks.model import Model
from densenas.core.networks.modules import head_of
from densenas.core.networks.picking import logits_of, pick_boxes
from densenas.core.ops.detector import BOX_VALUES
from densenas.core.spaces.architecture import Architecture
from densenas.core.spaces.encoding import Array
from densenas.core.storage.records import Record
from densenas.data.batches.decoder import UNREADABLE
from densenas.data.files.stores import Indices
from densenas.data.grouping.splits import Mask
from densenas.data.readers.reader import class_called
from densenas.data.sets.boxes import ANY_CLASS, CROWD, BoxedImages, Boxes
from densenas.data.sets.dataset import Data
from densenas.data.sets.images import Images
from densenas.train.engine.distributed import RankLoader
from densenas.train.engine.recipe import CPU
from densenas.train.tasks.base import Network, Task
from densenas.train.tasks.detection.drawing import BoxMistakes, find_box_mistakes
from densenas.train.tasks.detection.losses import box_loss, map_divergence
from densenas.train.tasks.detection.matching import FALSE, IN_CROWD, Detections
from densenas.train.tasks.detection.scores import BoxScores, DetectorResult, score_boxes
from densenas.train.tasks.results import Answer

# It serves where the validation images have fewer boxes than this.
USUAL_THRESHOLD, _FEWEST_BOXES = 0.3, 10
_SURE_SCORE = 0.5
_OUTCOMES = {FALSE: "false", IN_CROWD: "in a crowd"}
# At a classifier's rate for SGD, a detector learns next to nothing.
_FROM_SCRATCH = {"optimizer": "adamw", "lr": 1e-2, "weight_decay": 0.05, "batch_size": 16}
# A neck is new, and has far more to learn than a classifier's one layer.
_PRETRAINED = {
    "lr": 4e-4,
    "norm_lr_scale": 4.0,
    "classifier_lr_scale": 30.0,
    "usual_length": (2400, 4, 600),
}


class Box(Record):
    """`xyxy` is left, top, right and bottom, in the upright image's own pixels."""

    label: str
    score: float
    xyxy: tuple[float, float, float, float]

    @property
    def sides(self) -> tuple[float, float]:
        return self.xyxy[2] - self.xyxy[0], self.xyxy[3] - self.xyxy[1]


class Detected(Answer):
    """The surest of its `boxes` comes first."""

    boxes: tuple[Box, ...]

    def __str__(self) -> str:
        counts = Counter(box.label for box in self.boxes)
        said = ", ".join(f"{count} {label}" for label, count in counts.items())
        return "; ".join([*self.verdicts, said or ("-" if self.error else "nothing")])


def _boxes(rows: Floats, size: tuple[int, int], names: tuple[str, ...]) -> list[Box]:
    return [
        Box(label=names[int(row[5])], score=row[4], xyxy=(row[:4] * (size * 2)).round(2).tolist())
        for row in rows.astype(float)
    ]


def _rows(outputs: Tensor) -> Tensor:
    """A file gives its rows itself."""
    return outputs if outputs.dim() == 3 else pick_boxes(outputs)


def _is_sure(labels: Boxes) -> Mask:
    return labels[:, 5] >= _SURE_SCORE


def _crowds(labels: Boxes) -> Boxes:
    """A find on a box that the labels themselves doubt is neither right nor false either."""
    own = labels[labels[:, 0] <= CROWD - ANY_CLASS]
    doubted = labels[(labels[:, 0] >= 0) & ~_is_sure(labels), :5]
    return np.vstack([np.c_[CROWD - own[:, 0], own[:, 1:5]], doubted])


class Detection(Task[Detections]):
    RESULT, MISTAKES = DetectorResult, BoxMistakes
    RECIPES: ClassVar = {
        "default": {**_FROM_SCRATCH, "usual_length": (6000, 4, 1000)},
        "supernet": {**_FROM_SCRATCH, "usual_length": (1000, 1, 200)},
        "fine-tune": {**_FROM_SCRATCH, "lr": 1e-3, "usual_length": (4000, 4, 500)},
        "pretrained": _PRETRAINED,
        "distil": {**_PRETRAINED, "teacher_weight": 0.3, "feature_weight": 0.0},
        CPU: {"batch_size": 16, "usual_length": (2400, 4, 300)},
    }
    AUGMENT, DETAIL, FINALISTS, COUNTS_BOXES = "photo", 2, 4, True
    USUAL_IMAGES = 100_000

    def with_head(self, network: Architecture, data: Data) -> Architecture:
        assert isinstance(data.train, BoxedImages)
        network = network if network.finds_boxes else network.with_neck(data.train.finest_stride)
        return network.replace(classes=len(data.class_names))

    def head_weights(
        self, donor: Model, class_names: tuple[str, ...], is_tuned: bool
    ) -> dict[str, Tensor]:
        """The rows of the boxes stay, and those of the classes that the donor knows."""
        known, weights = donor.class_names, {}
        kept = {n: known.index(name) for n, name in enumerate(class_names) if name in known}
        kept |= {n: n for n in range(-BOX_VALUES, 0)}
        for name, old in head_of(donor.network).state_dict().items():
            if donor.architecture.finds_boxes:
                weights[name] = old.new_zeros(len(class_names) + BOX_VALUES, *old.shape[1:])
                weights[name][[*kept]] = old[[*kept.values()]]
        return weights

    def loss(self, outputs: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
        return box_loss(outputs, labels)

    def divergence(self, outputs: Tensor, wanted: Tensor, softening: float = 1.0) -> Tensor:
        return map_divergence(outputs, wanted)

    def share_right(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Of the boxes, those whose class is found in the cell of their centre."""
        (height, width), (classes, left, top, right, bottom, _) = (
            outputs.shape[2:],
            labels.unbind(-1),
        )
        row = ((top + bottom) / 2 * height).floor().clamp_max(height - 1)
        column = ((left + right) / 2 * width).floor().clamp_max(width - 1)
        places = (classes.clamp_min(0) * height + row) * width + column
        found = logits_of(outputs).flatten(1).gather(1, places.long()).sigmoid() >= USUAL_THRESHOLD
        return (found & (classes >= 0)).sum() / (classes >= 0).sum().clamp_min(1)

    def points_lost(self, floats: Network, rounded: Network, validation: RankLoader) -> float:
        """In mAP50. Images without any box cannot tell."""
        both = [self.predict(network, validation) for network in (floats, rounded)]
        classes = 1 + int(max(rows[:, 5].max() for found in both for rows in found.found))
        classes = max(classes, len(validation.images.class_counts(0)))
        once = np.ones((1, len(both[0].truth)))
        before, after = (float(found.weighted_map50(once, classes)[0]) for found in both)
        return before - after

    def calibrated(
        self, model: Model, validation: RankLoader | None, counts: Indices
    ) -> tuple[Model, dict[str, Any]]:
        if validation is None or validation.images.class_counts(0).sum() < _FEWEST_BOXES:
            return replace(model, threshold=USUAL_THRESHOLD), {}
        best = self.predict(model.network, validation).best_threshold(len(model.class_names))
        return replace(model, threshold=best), {"threshold_is_fitted": True}

    def good_class(self, name: str | None, class_names: tuple[str, ...]) -> str | None:
        """A class that no box has stands for the images without any."""
        return name and (class_called(name, class_names) or name)

    def defect_scores(self, outputs: Tensor, model: Any) -> Tensor:
        rows, good = _rows(outputs), model.operating_point.good
        number = model.class_names.index(good) if good in model.class_names else -1
        return (rows[..., 4] * (rows[..., 5] != number)).amax(1)

    def usual_reject_from(self, model: Any, validation: Detections | None = None) -> float:
        """The model's own threshold may be that of an earlier operating point."""
        if validation is None:
            return float(model.threshold or USUAL_THRESHOLD)
        enough = sum(map(len, validation.truth)) >= _FEWEST_BOXES
        return validation.best_threshold(len(model.class_names)) if enough else USUAL_THRESHOLD

    def each_defect(
        self, predictions: Detections, of_images: Array, defective: Mask, good: int
    ) -> tuple[Array, Indices]:
        """One is found as for its class's recall, whatever else its image shows."""
        counts = [*map(len, predictions.truth)]
        scores = np.concatenate([*map(predictions.scores_of_truth, range(len(counts)))])
        is_defect = np.concatenate(predictions.truth)[:, 0] != good
        return scores[is_defect], np.repeat(np.arange(len(counts)), counts)[is_defect]

    def percent_of_each(
        self, predictions: Detections, members: Sequence[Indices], classes: int
    ) -> Array:
        weights = np.zeros((len(members), len(predictions.truth)))
        for own, rows in zip(weights, members, strict=True):
            own[rows] = 1
        has_boxes = weights @ predictions.true_counts(classes).sum(1) > 0
        return np.where(has_boxes, predictions.weighted_map50(weights, classes), np.nan)

    @torch.no_grad()
    def predict(self, network: Network, loader: RankLoader, model: Any = None) -> Detections:
        found, truth = [], []
        for images, labels in loader.once():
            outputs = network(images)
            found += [*_rows(outputs).cpu().numpy()]
            truth += [*labels.cpu().numpy()]
        own = [*zip(loader.positions.tolist(), found, truth, strict=True)]
        everyones = sorted(
            (one for part in loader.ranks.gather(own) for one in part), key=lambda one: one[0]
        )
        if not (readable := [one for one in everyones if one[2][0, 0] != UNREADABLE]):
            raise DensenasError("None of the images to evaluate on can be read. Replace them.")
        return Detections(
            np.array([position for position, _, _ in readable]),
            [rows for _, rows, _ in readable],
            [boxes[(boxes[:, 0] >= 0) & _is_sure(boxes), :5] for _, _, boxes in readable],
            [_crowds(boxes) for _, _, boxes in readable],
            (model and model.threshold) or USUAL_THRESHOLD,
            len(everyones) - len(readable),
        )

    def score(
        self, predictions: Detections, loader: RankLoader, class_names: tuple[str, ...]
    ) -> BoxScores:
        return score_boxes(predictions, class_names, loader.images.groups)

    def mistakes(self, predictions: Detections, images: Images, model: Model) -> BoxMistakes:
        return find_box_mistakes(predictions, images, model)

    def sheet(
        self, predictions: Detections, images: Images, class_names: tuple[str, ...]
    ) -> Iterator[Iterable[str | float]]:
        yield "image", "label", "score", "left", "top", "right", "bottom", "outcome"
        for number, position in enumerate(predictions.positions):
            rows, truth = predictions.found[number], predictions.truth[number]
            title, size = (
                images.store.title(images.indices[position]),
                images.survey["size"][position],
            )
            taken = predictions.taken[number][sure := rows[:, 4] >= predictions.threshold]
            missed = np.delete(truth, taken[taken >= 0], 0)
            listed = np.vstack([rows[sure], np.c_[missed[:, 1:], 0 * missed[:, 0], missed[:, 0]]])
            outcomes = [_OUTCOMES.get(n, "right") for n in taken.tolist()] + ["missed"] * len(
                missed
            )
            for box, outcome in zip(_boxes(listed, (*size,), class_names), outcomes, strict=True):
                yield title, box.label, round(box.score, 4), *box.xyxy, outcome

    def answer(
        self, model: Any, image: str, outputs: Tensor, size: tuple[int, int], top: int
    ) -> Detected:
        rows = _rows(outputs)[0].numpy()
        sure = rows[rows[:, 4] >= (model.threshold or USUAL_THRESHOLD)]
        return Detected(image=image, boxes=_boxes(sure, size, model.class_names))

    def no_answer(self, image: str, error: str) -> Detected:
        return Detected(image=image, boxes=(), error=error)
