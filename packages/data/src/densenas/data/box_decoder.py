"""Batches of images with boxes. Pixels and boxes are moved together, as they are decoded."""

from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from densenas.core.errors import DensenasError
from densenas.core.resize import opencv
from densenas.core.sources.model_header import Preprocessing
from densenas.data.augmentation import Augmentation
from densenas.data.boxes import NO_BOX, BoxedImages, Boxes
from densenas.data.decoder import UNREADABLE, Decoder
from densenas.data.image_files import UnreadableImageError, resized
from densenas.data.stores import Pixels

# For each kind of augmentation: the most that a frame is enlarged or shrunk by, the most that it
# is shifted by, and the share of the images that are mosaics of four (Bochkovskiy et al., 2020).
_MOVES = {"light": (1.1, 0.05, 0.0), "photo": (1.35, 0.15, 0.5), "paper": (2.0, 0.25, 1.0)}
_MOST_GAIN, _MOST_SHIFT_LEVELS, _GREY_LEVEL = 1.25, 20, 114
# A box of which less is left in view is no longer one.
_LEAST_IN_VIEW = 0.3
_Region = tuple[int, int, int, int]


class BoxDecoder(Decoder):
    """Its labels are [image, box, value], filled up with rows of `NO_BOX`."""

    MAY_WAIT_ON_DEVICE: ClassVar[bool] = False
    # The sizes of boxes were learnt under the statistics of mosaics, and go wrong under others.
    NORMS_SEE_FRAMES: ClassVar[bool] = False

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
        self._boxes = images.boxes
        self._most_boxes = max(map(len, images.each), default=0)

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
        regions: list[_Region] = [(0, 0, width, height)]
        if rng.random() < _MOVES[self._augment.kind][2]:
            x, y = (rng.uniform(0.3, 0.7, 2) * (width, height)).astype(int)
            regions = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
        canvas, boxes = (
            np.full((height, width, len(self.preprocessing.mean)), _GREY_LEVEL, np.uint8),
            [],
        )
        boxes.append(self._paste(index, canvas, regions.pop(rng.integers(len(regions))), rng))
        for region in regions:
            try:
                boxes.append(self._paste(rng.choice(self.images.indices), canvas, region, rng))
            except UnreadableImageError:
                continue  # It is named when its own turn comes.
        return canvas, np.concatenate(boxes)

    def _mirrored(
        self, pixels: Pixels, boxes: Boxes, rng: np.random.Generator
    ) -> tuple[Pixels, Boxes]:
        boxes = boxes.copy()
        for axis, name in enumerate(("left-right", "up-down")):
            if self._augment.mirror in (name, "both") and rng.random() < 0.5:
                pixels = opencv().flip(pixels, 1 - axis).reshape(pixels.shape)
                boxes[:, [1 + axis, 3 + axis]] = 1 - boxes[:, [3 + axis, 1 + axis]]
        return pixels, boxes

    def _paste(
        self, index: int, canvas: Pixels, region: _Region, rng: np.random.Generator
    ) -> Boxes:
        """Fills the region with a part of that image, and gives the boxes that it shows."""
        most_zoom, most_shift, _ = _MOVES[self._augment.kind]
        whole, start, end = (np.array(p) for p in (canvas.shape[1::-1], region[:2], region[2:]))
        size = np.rint(whole * most_zoom ** rng.uniform(-1, 1)).astype(int)
        how = self.preprocessing.model_copy(update={"input_size": tuple(size[::-1].tolist())})
        pixels = resized(self._cached(index), how, None, self._filter(rng))
        pixels, boxes = self._mirrored(pixels, self._boxes[index], rng)
        spare, shift = end - start - size, most_shift * (end - start)
        corner = start + rng.uniform(spare.clip(max=0) - shift, spare.clip(0) + shift).astype(int)
        low, high = np.maximum(corner, start), np.minimum(corner + size, end)
        if (high <= low).any():
            return boxes[:0]
        (x0, y0), (x1, y1) = low - corner, high - corner
        gain, lift = _MOST_GAIN ** rng.uniform(-1, 1), _MOST_SHIFT_LEVELS * rng.uniform(-1, 1)
        levels = (np.arange(256) * gain + lift).clip(0, 255).astype(np.uint8)
        part = pixels[y0:y1, x0:x1]
        canvas[low[1] : high[1], low[0] : high[0]] = opencv().LUT(part, levels).reshape(part.shape)
        corners = boxes[:, 1:].reshape(-1, 2, 2) * size + corner
        shown = corners.clip(low, high)
        before, after = (np.diff(each, axis=1).prod((1, 2)) for each in (corners, shown))
        boxes[:, 1:] = (shown / whole).reshape(-1, 4)
        kept: Boxes = boxes[after >= _LEAST_IN_VIEW * before]
        return kept

    def augmented(self, images: Tensor, rng: np.random.Generator, cropped: bool) -> Tensor:
        return images
