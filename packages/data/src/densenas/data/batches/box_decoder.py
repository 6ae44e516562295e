"""Batches of images with boxes. Pixels and boxes are moved together, as they are decoded."""

from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise, product
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from densenas.core.errors import DensenasError
from densenas.core.resize import opencv
from densenas.core.sources.model_header import Preprocessing
from densenas.data.batches.augmentation import Augmentation
from densenas.data.batches.decoder import UNREADABLE, Decoder
from densenas.data.files.image_files import UnreadableImageError, resized
from densenas.data.files.stores import Indices, Pixels
from densenas.data.sets.boxes import NO_BOX, BoxedImages, Boxes

# For each kind of augmentation: the most that a frame is enlarged or shrunk by, the most that it
# is shifted by, and whether it makes mosaics (Bochkovskiy et al., 2020).
_MOVES = {"light": (1.1, 0.05, False), "photo": (1.35, 0.15, True), "paper": (2.0, 0.25, True)}
_MOST_GAIN, _MOST_SHIFT_LEVELS, _GREY_LEVEL = 1.25, 20, 114
# A box of which less is left in view is no longer one.
_LEAST_IN_VIEW = 0.3
# A mosaic's tiles are about twice as long as a large box, and their edges move by so many tiles.
_TILE_BOXES, _LEAST_TILE_PX, _MOST_EDGE_SHIFT = 2, 96, 0.4
# This share of the tiles is aimed at a box, whose centre then lies that far inside it.
_AIMED_SHARE, _AIMED_MARGIN = 0.8, 0.15
# Across and down, in pixels.
_Pair = NDArray[np.int64]


class BoxDecoder(Decoder):
    """Its labels are [image, box, value], with any crowds, and filled up with rows of `NO_BOX`."""

    MAY_WAIT_ON_DEVICE: ClassVar[bool] = False
    # Mosaics hold far more boxes than frames do. A network that saw nothing else would misjudge
    # the scores and the sizes.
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

    # Only mosaics need these three, and most decoders only serve an evaluation.
    @cached_property
    def _class_counts(self) -> Indices:
        return self._boxed.class_counts(0)

    @cached_property
    def _cumulative_chances(self) -> NDArray[np.floating]:
        return np.cumsum(self._boxed.repeat_factors)

    @cached_property
    def _tile_counts(self) -> _Pair:
        most = np.array(self.preprocessing.input_size[::-1]) // _LEAST_TILE_PX
        across_and_down = np.rint(1 / (_TILE_BOXES * self._boxed.large_box_shares))
        return np.array(np.minimum(across_and_down, most).clip(1), np.int64)

    def _labels(self, found: list[NDArray[np.generic] | None], varied: bool) -> NDArray[np.generic]:
        # Batches that are evaluated are joined, so they all have as many rows.
        rows = [len(own) for own in found if own is not None] if varied else [self._most_boxes]
        labels = np.zeros((len(found), max([1, *rows]), 5), np.float32)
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
        index, (height, width) = self.images.indices[position], self.preprocessing.input_size
        if rng is None:
            return self._pixels(index, None, False), self._boxes[index]
        if self._augment.kind == "none":
            return self._mirrored(self._pixels(index, rng, False), self._boxes[index], rng)
        is_mosaic = crops and _MOVES[self._augment.kind][2]
        regions = self._regions(rng) if is_mosaic else [(0, 0, width, height)]
        canvas, boxes = (
            np.full((height, width, len(self.preprocessing.mean)), _GREY_LEVEL, np.uint8),
            [],
        )
        for number, (left, top, right, bottom) in enumerate(regions):
            tile, aims = canvas[top:bottom, left:right], is_mosaic and rng.random() < _AIMED_SHARE
            try:
                shown = self._paste(self._another(rng) if number else index, tile, aims, rng)
            except UnreadableImageError:
                if number:
                    continue  # It is named when its own turn comes.
                raise
            tile[:], shown = self._mirrored(tile, shown, rng)
            corners = shown[:, 1:].reshape(-1, 2, 2) * tile.shape[1::-1] + (left, top)
            shown[:, 1:] = (corners / (width, height)).reshape(-1, 4)
            boxes.append(shown)
        return canvas, np.concatenate(boxes)

    def _regions(self, rng: np.random.Generator) -> list[tuple[int, int, int, int]]:
        """Left, top, right and bottom of each tile, in any order."""

        def spans(count: int, side_px: int) -> Iterable[tuple[int, int]]:
            inner = np.arange(1, count) + _MOST_EDGE_SHIFT * rng.uniform(-1, 1, count - 1)
            return pairwise([0, *(inner * side_px / count).astype(int).tolist(), side_px])

        columns, rows = map(spans, self._tile_counts, self.preprocessing.input_size[::-1])
        found = [(x0, y0, x1, y1) for (x0, x1), (y0, y1) in product(columns, rows)]
        return [found[n] for n in rng.permutation(len(found))]

    def _another(self, rng: np.random.Generator) -> int:
        chances = self._cumulative_chances
        return int(self.images.indices[np.searchsorted(chances, rng.random() * chances[-1])])

    def _mirrored(
        self, pixels: Pixels, boxes: Boxes, rng: np.random.Generator
    ) -> tuple[Pixels, Boxes]:
        boxes = boxes.copy()
        for axis, name in enumerate(("left-right", "up-down")):
            if self._augment.mirror in (name, "both") and rng.random() < 0.5:
                pixels = opencv().flip(pixels, 1 - axis).reshape(pixels.shape)
                boxes[:, [1 + axis, 3 + axis]] = 1 - boxes[:, [3 + axis, 1 + axis]]
        return pixels, boxes

    def _corner(
        self, boxes: Boxes, size: _Pair, room: _Pair, aims: bool, rng: np.random.Generator
    ) -> _Pair:
        """Where a frame of that `size` begins in a tile. Rare classes are aimed at most."""
        spare, shift = room - size, _MOVES[self._augment.kind][1] * room
        least, most = spare.clip(max=0) - shift, spare.clip(0) + shift
        corner = rng.uniform(least, most)
        if aims and len(boxes := boxes[boxes[:, 0] >= 0]):
            rarities = 1 / self._class_counts[boxes[:, 0].astype(int)]
            centre = rng.choice(boxes, p=rarities / rarities.sum())[1:].reshape(2, 2).mean(0)
            corner = rng.uniform(_AIMED_MARGIN, 1 - _AIMED_MARGIN, 2) * room - centre * size
        return np.array(np.clip(corner, least, most), np.int64)

    def _paste(self, index: int, tile: Pixels, aims: bool, rng: np.random.Generator) -> Boxes:
        """Fills the tile with a part of that image, and gives its boxes as shares of the tile."""
        frame, boxes = self._cached(index), self._boxes[index].copy()
        room, source = np.array(tile.shape[1::-1]), np.array(frame.shape[1::-1])
        zoom = _MOVES[self._augment.kind][0] ** rng.uniform(-1, 1)
        size = np.rint(zoom * np.array(self.preprocessing.input_size[::-1])).astype(int)
        corner = self._corner(boxes, size, room, aims, rng)
        low, high = corner.clip(0), np.minimum(corner + size, room)
        # Only the part that shows is resized, and it is cut at whole pixels.
        first, last = (np.rint((end - corner) * source / size).astype(int) for end in (low, high))
        if (last <= first).any():
            return boxes[:0]
        how = self.preprocessing.model_copy(update={"input_size": (*(high - low)[::-1].tolist(),)})
        part = resized(frame[first[1] : last[1], first[0] : last[0]], how, None, self._filter(rng))
        gain, lift = _MOST_GAIN ** rng.uniform(-1, 1), _MOST_SHIFT_LEVELS * rng.uniform(-1, 1)
        levels = (np.arange(256) * gain + lift).clip(0, 255).astype(np.uint8)
        tile[low[1] : high[1], low[0] : high[0]] = opencv().LUT(part, levels).reshape(part.shape)
        corners = low + (boxes[:, 1:].reshape(-1, 2, 2) * source - first) * (high - low) / (
            last - first
        )
        shown = corners.clip(low, high)
        before, after = (np.diff(each, axis=1).prod((1, 2)) for each in (corners, shown))
        boxes[:, 1:] = (shown / room).reshape(-1, 4)
        kept: Boxes = boxes[(after >= _LEAST_IN_VIEW * before) | (boxes[:, 0] < 0)]
        return kept

    def augmented(self, images: Tensor, rng: np.random.Generator, cropped: bool) -> Tensor:
        return images
