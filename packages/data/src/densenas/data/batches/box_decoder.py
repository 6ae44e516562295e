"""Batches of images with boxes. Pixels and boxes are moved together, as they are decoded.

A training sees small crops at the input's scale, so a step costs the same for any frame.
"""

from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from densenas.core.errors import DensenasError
from densenas.core.resize import opencv, resize
from densenas.core.sources.model_header import Preprocessing
from densenas.data.batches.augmentation import Augmentation
from densenas.data.batches.decoder import UNREADABLE, Decoder
from densenas.data.files.stores import Indices, Pixels
from densenas.data.sets.boxes import NO_BOX, BoxedImages, Boxes

# For each kind of augmentation: the most that a frame is enlarged or shrunk by, and the most that
# a crop reaches over its edge, as a share of the crop.
_MOVES = {"light": (1.1, 0.05), "photo": (1.25, 0.15), "paper": (2.0, 0.25)}
_MOST_GAIN, _MOST_SHIFT_LEVELS, _GREY_LEVEL = 1.25, 20, 114
_LEVELS = np.arange(256)
# A box of which less is left in view is no longer one.
_LEAST_IN_VIEW = 0.3
# This share of the crops is aimed at a box, whose centre then lies that far inside it.
_AIMED_SHARE, _AIMED_MARGIN = 0.7, 0.15
# A teacher is sure of a box whose score is among the highest tenth of its class, and at least 0.6.
_SURE_QUANTILE, _LEAST_SURE_SCORE, _DOUBT_POWER = 0.9, 0.6, 3


class _Span(NamedTuple):
    """Along one axis: the frame's pixels that are shown, and the crop's pixels that show them."""

    source: slice
    shown: slice

    @property
    def length(self) -> int:
        return int(self.shown.stop - self.shown.start)

    @property
    def scale(self) -> float:
        return float(self.length / (self.source.stop - self.source.start))


def _span(
    source_px: int, zoomed_px: int, crop_px: int, over: float, aim: float | None, draw: float
) -> _Span:
    """`aim` is a share of the frame, and `draw` a random number from 0 to 1."""
    spare = crop_px - zoomed_px
    least, most = min(spare, 0) - over * crop_px, max(spare, 0) + over * crop_px
    start = least + draw * (most - least)
    if aim is not None and spare < -over * crop_px:
        start = (_AIMED_MARGIN + draw * (1 - 2 * _AIMED_MARGIN)) * crop_px - aim * zoomed_px
    start = int(min(max(start, least), most))
    low, high = max(start, 0), min(start + zoomed_px, crop_px)
    first = min(round((low - start) * source_px / zoomed_px), source_px - 1)
    last = max(round((high - start) * source_px / zoomed_px), first + 1)
    return _Span(slice(first, last), slice(low, high))


class BoxDecoder(Decoder):
    """Its labels are [image, box, value], with any crowds, and filled up with rows of `NO_BOX`."""

    MAY_WAIT_ON_DEVICE: ClassVar[bool] = False
    # In a small crop, boxes are far more common than in a frame, and the edge is always near. A
    # network that saw nothing else would misjudge the scores.
    CLOSING_SHARE: ClassVar[float] = 0.15

    def __init__(
        self,
        images: BoxedImages,
        preprocessing: Preprocessing,
        augment: Augmentation,
        varies_filters: bool,
    ) -> None:
        if preprocessing.crop_fraction:
            raise DensenasError("A detector sees the whole frame. Remove --crop or --preset paper.")
        super().__init__(images, preprocessing, augment, varies_filters)
        self._boxes = {index: images.rows_of(index) for index in images.indices.tolist()}
        self._most_boxes = max(map(len, self._boxes.values()), default=0)
        self._boxed = images

    @cached_property
    def _aims(self) -> tuple[Indices, Boxes, NDArray[np.floating]]:
        """Each box's image, its centre and its cumulative chance. Rare classes get more."""
        images, boxes = self._boxed, self._boxed.all_boxes
        chances = images.class_counts(0)[boxes[:, 0].astype(int)] ** -0.5
        owners = np.repeat(images.indices, [*map(len, images.each)])
        return owners, (boxes[:, 1:3] + boxes[:, 3:5]) / 2, np.cumsum(chances) / chances.sum()

    @cached_property
    def _targets(self) -> dict[int, Boxes]:
        """The boxes as they are taught: a teacher's doubt about one is made stronger.

        A network's own doubt lowers its scores for all that moves. A fixed object that the teacher
        mistakes is learnt exactly, and would then rank above those.
        """
        if not (scored := {n: own for n, own in self._boxes.items() if n in self._boxed.scores}):
            return self._boxes
        rows = np.concatenate([*scored.values()])
        sure = {
            label: max(np.quantile(rows[rows[:, 0] == label, 5], _SURE_QUANTILE), _LEAST_SURE_SCORE)
            for label in np.unique(rows[:, 0])
        }
        targets = {index: own.copy() for index, own in scored.items()}
        for own in targets.values():
            own[:, 5] = np.minimum(own[:, 5] / [*map(sure.get, own[:, 0])], 1) ** _DOUBT_POWER
        return self._boxes | targets

    @cached_property
    def _crop_size(self) -> tuple[int, int]:
        return self._boxed.crop_size(self.preprocessing.input_size)

    def size(self, varied: bool, crops: bool) -> tuple[int, int]:
        """The closing steps of a training see crops of twice the side."""
        height, width = whole = self.preprocessing.input_size
        if not (varied and self._least_area):
            return whole
        rows, columns = (side * (1 if crops else 2) for side in self._crop_size)
        return min(rows, height), min(columns, width)

    def _labels(self, found: list[NDArray[np.generic] | None], varied: bool) -> NDArray[np.generic]:
        # Batches that are evaluated are joined, so they all have as many rows.
        rows = [len(own) for own in found if own is not None] if varied else [self._most_boxes]
        labels = np.zeros((len(found), max([1, *rows]), 6), np.float32)
        labels[..., 0] = NO_BOX
        for slot, own in enumerate(found):
            if own is None:
                labels[slot, :, 0] = UNREADABLE
            else:
                labels[slot, : len(own)] = own
        return labels

    def _example(
        self, position: int, rng: np.random.Generator | None, crops: bool
    ) -> tuple[Pixels, NDArray[np.generic]]:
        index, centre = int(self.images.indices[position]), (None, None)
        if rng is None:
            return self._pixels(index, None, False), self._boxes[index]
        if self._augment.kind == "none":
            return self._mirrored(self._pixels(index, rng, False), self._targets[index], rng)
        owners, centres, chances = self._aims
        if self._least_area and len(owners) and rng.random() < _AIMED_SHARE:
            number = min(int(np.searchsorted(chances, rng.random())), len(owners) - 1)
            index, centre = int(owners[number]), centres[number].tolist()[::-1]
        return self._mirrored(*self._crop(index, centre, self.size(True, crops), rng), rng)

    def _mirrored(
        self, pixels: Pixels, boxes: Boxes, rng: np.random.Generator
    ) -> tuple[Pixels, Boxes]:
        boxes = boxes.copy()
        for axis, name in enumerate(("left-right", "up-down")):
            if self._augment.mirror in (name, "both") and rng.random() < 0.5:
                pixels = opencv().flip(pixels, 1 - axis).reshape(pixels.shape)
                boxes[:, [1 + axis, 3 + axis]] = 1 - boxes[:, [3 + axis, 1 + axis]]
        return pixels, boxes

    def _crop(
        self,
        index: int,
        centre: tuple[float | None, float | None],
        size: tuple[int, int],
        rng: np.random.Generator,
    ) -> tuple[Pixels, Boxes]:
        """A zoomed and brightened part of that image, and its boxes as shares of the part."""
        frame, how = self._cached(index), self.preprocessing
        (most_zoom, over), (zoom, gain, lift, *draws) = _MOVES[self._augment.kind], rng.random(5)
        zoomed = (max(1, round(side * most_zoom ** (2 * zoom - 1))) for side in how.input_size)
        down, across = map(_span, frame.shape, zoomed, size, (over, over), centre, draws)
        part = frame[down.source, across.source]
        part = resize(part, (down.length, across.length), self._filter(rng) or how.interpolation)
        levels = _LEVELS * _MOST_GAIN ** (2 * gain - 1) + _MOST_SHIFT_LEVELS * (2 * lift - 1)
        part = opencv().LUT(part, levels.clip(0, 255).astype(np.uint8))
        crop = np.full((*size, len(how.mean)), _GREY_LEVEL, np.uint8)
        crop[down.shown, across.shown] = np.atleast_3d(part)
        return crop, _in_view(self._targets[index], frame.shape[1::-1], (across, down), size[::-1])

    def augmented(self, images: Tensor, rng: np.random.Generator, cropped: bool) -> Tensor:
        return images


def _in_view(
    boxes: Boxes, frame: tuple[int, ...], spans: tuple[_Span, _Span], crop: tuple[int, ...]
) -> Boxes:
    """Sizes and spans go across and then down."""
    first, scale, low, high = np.array(
        [(s.source.start, s.scale, s.shown.start, s.shown.stop) for s in 2 * spans]
    ).T
    corners = low + (boxes[:, 1:5] * (2 * frame) - first) * scale
    shown, moved = np.minimum(np.maximum(corners, low), high), boxes.copy()
    before, after = ((c[:, 2] - c[:, 0]) * (c[:, 3] - c[:, 1]) for c in (corners, shown))
    moved[:, 1:5] = shown / (2 * crop)
    kept: Boxes = moved[(after >= _LEAST_IN_VIEW * before) | (boxes[:, 0] < 0)]
    return kept
