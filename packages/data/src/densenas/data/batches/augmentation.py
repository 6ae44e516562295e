"""Augmentation. Random numbers are drawn on the host; pixels are moved a whole batch at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from densenas.core.sources.model_header import Box
from densenas.core.spaces.encoding import Array

Augment = Literal["none", "light", "photo", "paper"]
Mirror = Literal["none", "left-right", "up-down", "both"]
# The kinds that crop, and the least share of the frame that a crop keeps.
LEAST_AREA: dict[Augment, float] = {"photo": 0.35, "paper": 0.08}
# A network that is evaluated on the whole frame sees everything smaller, and needs larger crops.
_LEAST_OF_WHOLE_FRAME = 0.5
# The centre that the published recipe evaluates.
CROP_FRACTION = 224 / 256
_MAX_ZOOM_OUT = 0.12
# A crop holds whole cells of a detector's maps.
_CELL_PX = 16


@dataclass(frozen=True)
class Augmentation:
    """How training images are varied. `kind` crops or shifts them.

    `whole_frame` says that evaluation sees that, and not only the centre.
    """

    kind: Augment = "none"
    mirror: Mirror = "none"
    whole_frame: bool = False

    @property
    def least_area(self) -> float | None:
        """Of a crop. None if there are none."""
        if self.kind == "photo" and self.whole_frame:
            return _LEAST_OF_WHOLE_FRAME
        return LEAST_AREA.get(self.kind)


def random_crop(aspect: float, least_area: float, rng: np.random.Generator) -> Box:
    """Part of a frame that is `aspect` times as wide, for its height, as what evaluation sees.

    The part's proportions are from 3:4 to 4:3 of those that evaluation sees.
    """
    for _ in range(10):
        area = rng.uniform(least_area, 1)
        ratio = math.exp(rng.uniform(math.log(3 / 4), math.log(4 / 3))) / aspect
        width, height = math.sqrt(area * ratio), math.sqrt(area / ratio)
        if width <= 1 and height <= 1:
            left, top = rng.uniform(0, 1 - width), rng.uniform(0, 1 - height)
            return (left, top, left + width, top + height)
    return (0, 0, 1, 1)


def _zoomed_out(count: int, rng: np.random.Generator) -> Array:
    """Boxes that contain the whole frame. Half are the frame itself, as evaluation sees it."""
    margin = rng.uniform(0, _MAX_ZOOM_OUT, (count, 1)) * (rng.random((count, 1)) < 0.5)
    before = margin * rng.random((count, 2))
    return np.hstack([-before, 1 + margin - before])


def _mirrored(images: Tensor, which: NDArray[np.bool_], axis: int) -> Tensor:
    if not which.any():
        return images
    rows = torch.from_numpy(np.flatnonzero(which)).to(images.device, non_blocking=True)
    return images.index_copy(0, rows, images[rows].flip(axis))


def augment_batch(
    images: Tensor, how: Augmentation, rng: np.random.Generator, cropped: bool
) -> Tensor:
    """Resample float NCHW images. `cropped` says that the crop was made in decoding."""
    count = len(images)
    flips = (rng.random(count) < 0.5) & (how.mirror in ("left-right", "both"))
    if how.mirror in ("up-down", "both"):
        images = _mirrored(images, rng.random(count) < 0.5, 2)
    if how.kind == "none" or (how.least_area and cropped):
        return _mirrored(images, flips, 3)
    if how.least_area:
        boxes = np.array([random_crop(1, how.least_area, rng) for _ in range(count)])
    else:
        boxes = _zoomed_out(count, rng)
    left, top, right, bottom = boxes.T
    theta = np.zeros((count, 2, 3), np.float32)
    theta[:, 0, 0], theta[:, 0, 2] = np.where(flips, -1, 1) * (right - left), left + right - 1
    theta[:, 1, 1], theta[:, 1, 2] = bottom - top, top + bottom - 1
    on_device = torch.from_numpy(theta).to(images.device, non_blocking=True)
    grid = functional.affine_grid(on_device, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


def size_at_scale(images: Tensor, fed: Sequence[int], own: Sequence[int]) -> list[int]:
    """For frames of the size `fed`, or crops of those, in a network whose input is `own`."""
    return [
        ours if side == whole else _cropped_px(side, ours, whole)
        for side, ours, whole in zip(images.shape[2:], own, fed, strict=True)
    ]


def _cropped_px(side: int, ours: int, whole: int) -> int:
    return side if ours == whole else _CELL_PX * max(1, round(side * ours / whole / _CELL_PX))


def resized_batch(images: Tensor, size: Sequence[int]) -> Tensor:
    """With the filter that Pillow uses for single images."""
    if tuple(images.shape[2:]) == tuple(size):
        return images
    return functional.interpolate(images, tuple(size), mode="bicubic", antialias=True)


def roughly_resized_batch(images: Tensor, size: Sequence[int]) -> Tensor:
    """Half of the images without antialiasing, as OpenCV's plain filters would leave them."""
    if tuple(images.shape[2:]) == tuple(size) or len(images) < 4:
        return resized_batch(images, size)
    linear, cubic, rest = images.tensor_split([len(images) // 4, len(images) // 2])
    rough = (
        functional.interpolate(x, tuple(size), mode=mode)
        for x, mode in ((linear, "bilinear"), (cubic, "bicubic"))
    )
    return torch.cat([*rough, resized_batch(rest, size)])
