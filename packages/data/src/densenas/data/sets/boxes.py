"""Images whose labels are boxes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from densenas.core.errors import DensenasError
from densenas.core.resize import resize
from densenas.core.spaces.dense import BOXES
from densenas.core.spaces.kinds import AnySpace
from densenas.core.spaces.sizes import side_of
from densenas.data.files.image_files import UnreadableImageError
from densenas.data.files.stores import ArrayStore, Indices, Store
from densenas.data.sets.images import PRETRAINED_PX, Images, usual_size

# [box, value]: the class, and then left, top, right and bottom as shares of the upright frame.
Boxes = NDArray[np.float32]
# The class of a row that only fills up a batch.
NO_BOX = -1
# The class of a crowd that holds for every class. In a batch, a crowd has `CROWD` less its class.
ANY_CLASS, CROWD = -1, -1000
# All but this share of the boxes should be at least so large in a network's input.
_SMALL_SHARE, _LEAST_BOX_PX, _TELLING_BOXES = 0.1, 5.0, 10
# A small box is clear from the first size on, and any scene wants an input of the second side.
_CLEAR_BOX_PX, _SCENE_PX = 24.0, 320
# A detector's input seldom has more pixels than a square of this side.
_USUAL_SIDE_PX = 448
_SIDES_PX = 128, 192, 256, 320, 384, _USUAL_SIDE_PX
_COCO_SIDES_PX = 32, 96
# A training's crop is so many times as long as a large box, or else half of the input within these.
_CROP_BOXES, _LEAST_CROP_PX = 2, (64, 96)
_CROPS, _CROP_PX, _CROP_MARGIN = 768, 64, 0.15


@dataclass(frozen=True)
class BoxedImages(Images):
    """`boxes` go by the store's numbers. So do the `crowds`, for the images that have any.

    A find inside a crowd of its class is neither right nor false, and no loss counts it.
    Where a model made an image's boxes, `scores` says how sure it was of each.

    The `labels` only serve to split and to balance: they are 0 for an image without boxes, and
    otherwise one more than the number that its rarest class had when it was read.
    """

    EXAMPLES: ClassVar[str] = "boxes"
    LABELS: ClassVar[str] = "boxes"
    FEWEST_CLASSES: ClassVar[int] = 1
    PRESET: ClassVar[str] = BOXES

    boxes: Mapping[int, Boxes] = field(default_factory=dict, repr=False)
    crowds: Mapping[int, Boxes] = field(default_factory=dict, repr=False)
    scores: Mapping[int, NDArray[np.float32]] = field(default_factory=dict, repr=False)

    @classmethod
    def with_boxes(
        cls, store: Store, boxes: Sequence[Boxes], crowds: Sequence[Boxes] = ()
    ) -> "BoxedImages":
        classes = [own[:, 0].astype(np.int64) for own in boxes]
        counts = np.bincount(np.concatenate(classes))
        labels = [1 + own[counts[own].argmin()] if len(own) else 0 for own in classes]
        crowded = {index: own for index, own in enumerate(crowds) if len(own)}
        indices = np.arange(len(boxes))
        return cls(store, indices, np.array(labels), boxes=dict(enumerate(boxes)), crowds=crowded)

    def rows_of(self, index: int) -> Boxes:
        """As a batch holds them: its boxes and then its crowds, each followed by its score."""
        boxes, crowds = self.boxes[index], self.crowds.get(index, np.zeros((0, 5)))
        own = np.c_[boxes, self.scores.get(index, np.ones(len(boxes)))]
        others = np.c_[CROWD - crowds[:, 0], crowds[:, 1:], np.ones(len(crowds))]
        return np.vstack([own, others]).astype(np.float32)

    @property
    def each(self) -> list[Boxes]:
        return [self.boxes[index] for index in self.indices.tolist()]

    @property
    def all_boxes(self) -> Boxes:
        return np.concatenate([np.zeros((0, 5), np.float32), *self.each])

    def _changed(self, change: Callable[[Boxes], Boxes]) -> "BoxedImages":
        boxes = dict(zip(self.indices.tolist(), map(change, self.each), strict=True))
        crowds = {index: change(own) for index, own in self.crowds.items()}
        other = replace(self, boxes=boxes, crowds=crowds)
        # What is cached is of the pixels and the `labels` alone.
        changed = "boxes", "crowds", "fingerprint"
        vars(other).update({k: v for k, v in vars(self).items() if k not in changed})
        return other

    def renumbered(self, numbers: Indices) -> Images:
        table = np.r_[numbers, ANY_CLASS]
        return self._changed(lambda b: np.c_[table[b[:, 0].astype(int)], b[:, 1:]].astype(b.dtype))

    def check_learnable(self) -> None:
        if not len(self.all_boxes):
            raise DensenasError("None of the training images has a box. Label some.")

    def class_counts(self, classes: int) -> Indices:
        return np.bincount(self.all_boxes[:, 0].astype(np.int64), minlength=classes)

    def label_of(self, position: int, class_names: Sequence[str]) -> str:
        own = self.take(np.array([position])).class_counts(len(class_names))
        return (
            ", ".join(f"{n} {name}" for n, name in zip(own, class_names, strict=True) if n)
            or "none"
        )

    def census(self, class_names: Sequence[str]) -> dict[str, Any]:
        boxes, counts = self.all_boxes, [*map(len, self.each)]
        pixels = (boxes[:, 3:] - boxes[:, 1:3]) * np.repeat(self.survey["size"], counts, 0)
        sizes = np.digitize(np.sqrt(pixels.prod(1)), _COCO_SIDES_PX)
        by_class = (
            np.bincount(sizes[boxes[:, 0] == n], minlength=3) for n in range(len(class_names))
        )
        return {
            "boxes": len(boxes),
            "box_sizes": dict(zip(class_names, map(tuple, by_class), strict=True)),
            "background_images": sum(not len(self.rows_of(n)) for n in self.indices.tolist()),
        }

    def showing(self, classes: Indices) -> Images:
        wanted = {*classes.tolist(), *(CROWD - classes).tolist()}
        own = (self.rows_of(index)[:, 0].tolist() for index in self.indices.tolist())
        return self.where(np.array([not wanted.isdisjoint(labels) for labels in own], bool))

    def of_first_classes(self, count: int) -> Images:
        known = self.scores.keys() & self.boxes.keys()
        scores = {n: self.scores[n][self.boxes[n][:, 0] < count] for n in known}
        vars(other := self._changed(lambda own: own[own[:, 0] < count]))["scores"] = scores
        return other

    def split_like(self, kind: type[Images]) -> Images:
        """No release with other rules had boxes."""
        return self

    def beside(self, other: Images, together: Images) -> Images:
        assert isinstance(other, BoxedImages)
        boxes = dict(zip(together.indices.tolist(), [*self.each, *other.each], strict=True))
        crowds, scores = (
            {2 * index + side: own for side, each in enumerate(pair) for index, own in each.items()}
            for pair in ((self.crowds, other.crowds), (self.scores, other.scores))
        )
        return BoxedImages(**vars(together), boxes=boxes, crowds=crowds, scores=scores)

    @property
    def small_box_share(self) -> float:
        """The side of a small box, over that of the frame. In mAP, a rare class counts in full."""
        labels, left, top, right, bottom = self.all_boxes.T
        sides, known = (
            np.sqrt((right - left) * (bottom - top)),
            self.class_counts(0) >= _TELLING_BOXES,
        )
        usual = (np.median(sides[labels == label]) for label in np.flatnonzero(known))
        return float(min([np.quantile(sides, _SMALL_SHARE), *usual]))

    def crop_size(self, input_size: tuple[int, int]) -> tuple[int, int]:
        """It holds a large box with some of what lies around it."""
        boxes = self.all_boxes
        sides = (boxes[:, 3:] - boxes[:, 1:3])[:, ::-1] if len(boxes) else np.ones((1, 2))
        wanted_px = _CROP_BOXES * np.quantile(sides, 1 - _SMALL_SHARE, axis=0) * input_size
        least_px = np.clip(min(input_size) / 2, *_LEAST_CROP_PX)
        rounded_px = 32 * np.rint(np.maximum(wanted_px, least_px) / 32)
        height, width = np.minimum(rounded_px, input_size).astype(int).tolist()
        return height, width

    @property
    def least_side_px(self) -> float:
        return min(_LEAST_BOX_PX / self.small_box_share, side_of(usual_size(self)))

    def needed_side_px(self, inspects: bool) -> float:
        wanted_px = max(_CLEAR_BOX_PX / self.small_box_share, _SCENE_PX)
        return max(PRETRAINED_PX, min(wanted_px, side_of(usual_size(self))))

    @property
    def usual_sides_px(self) -> Sequence[int]:
        least_px, most_px = self.least_side_px, side_of(usual_size(self))
        found = [side for side in _SIDES_PX if least_px <= side <= most_px]
        return found or [32 * math.ceil(least_px / 32)]

    @property
    def finest_stride(self) -> int:
        """A small box should fill a cell, also in a smaller input than the usual one."""
        box_px = self.small_box_share * min(side_of(usual_size(self)), _USUAL_SIDE_PX)
        return 8 if box_px >= 12 else 4

    def fitted(self, space: AnySpace) -> AnySpace:
        return space.for_boxes(self.finest_stride)

    @property
    def label_bytes(self) -> bytes:
        scores = (self.scores[n].tobytes() for n in self.indices.tolist() if n in self.scores)
        counts = np.array([*map(len, self.each)])
        return counts.tobytes() + self.all_boxes.tobytes() + b"".join(scores)

    def as_classified(self) -> Images:
        """What some boxes hold, and as a further class, other places of the same sizes."""
        rng, counts = np.random.default_rng(0), self.class_counts(0)
        shares = _CROPS / (1 + np.count_nonzero(counts)) / counts.clip(1)
        crops, labels, groups = [], [], []
        for position, own in enumerate(self.each):
            taken = own[rng.random(len(own)) < shares[own[:, 0].astype(int)]]
            try:
                frame = len(taken) and self.store.open(self.indices[position]).convert("RGB")
            except UnreadableImageError:
                continue
            for label, box in _with_other_places(taken, own, len(counts), rng):
                crops.append(_crop(np.asarray(frame), box))
                labels.append(label)
                groups.append(f"{self.groups[position]:06x}".encode())
        if not crops:
            raise DensenasError("None of the images with boxes can be read. Replace them.")
        found = Images.of(ArrayStore(np.stack(crops)), labels)
        return replace(found, named_groups=np.array(groups))


def _areas(corners: NDArray[np.floating]) -> NDArray[np.floating]:
    return np.asarray((corners[..., 2:] - corners[..., :2]).prod(-1))


def _shared(first: NDArray[np.floating], second: NDArray[np.floating]) -> NDArray[np.floating]:
    ones, others = first[:, None], second[None]
    sides = np.minimum(ones[..., 2:], others[..., 2:]) - np.maximum(ones[..., :2], others[..., :2])
    return np.asarray(sides.clip(0).prod(-1))


def overlaps(first: NDArray[np.floating], second: NDArray[np.floating]) -> NDArray[np.floating]:
    """The intersection over the union of each pair of corners: [first, second]."""
    shared = _shared(first, second)
    return np.asarray(shared / np.maximum(_areas(first)[:, None] + _areas(second) - shared, 1e-12))


def shares_in(boxes: NDArray[np.floating], regions: NDArray[np.floating]) -> NDArray[np.floating]:
    """How much of each box lies in each region: [box, region]."""
    return np.asarray(_shared(boxes, regions) / np.maximum(_areas(boxes)[:, None], 1e-12))


def _with_other_places(
    taken: Boxes, every: Boxes, classes: int, rng: np.random.Generator
) -> list[tuple[int, Boxes]]:
    found = [(int(box[0]), box[1:]) for box in taken]
    for box in taken[rng.random(len(taken)) < 1 / classes]:
        size = box[3:] - box[1:3]
        other = np.r_[(corner := rng.random(2) * (1 - size)), corner + size]
        if overlaps(other[None], every[:, 1:]).max() < 0.2:
            found.append((classes, other))
    return found


def _crop(frame: NDArray[np.uint8], box: Boxes) -> NDArray[np.uint8]:
    margins = _CROP_MARGIN * (box[2:] - box[:2])
    left, top, right, bottom = np.r_[box[:2] - margins, box[2:] + margins].clip(0, 1)
    rows, columns = frame.shape[:2]
    part = frame[
        int(top * rows) : math.ceil(bottom * rows), int(left * columns) : math.ceil(right * columns)
    ]
    return resize(part, (_CROP_PX, _CROP_PX), "opencv-linear-area")
