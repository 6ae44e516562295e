"""Resizing a frame. Training, evaluation and timing share this, and a device runs it too."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from densenas.core.errors import require

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Frame = NDArray[np.uint8]


@lru_cache(maxsize=None)
def opencv() -> Any:
    return require("cv2", "Install it with `pip install opencv-python-headless`.")


def resize(
    frame: Frame, size: Sequence[int], interpolation: str, box: Sequence[float] = (0, 0, 1, 1)
) -> Frame:
    """The part in `box`, as `Preprocessing` describes it. A grey frame has two axes."""
    (height, width), (rows, columns) = size, frame.shape[:2]
    region = (box[0] * columns, box[1] * rows, box[2] * columns, box[3] * rows)
    library, _, name = interpolation.partition("-")
    if library != "opencv":
        pillow = require("PIL.Image", "Install it with `pip install pillow`.")
        kind = getattr(pillow, interpolation.upper())
        return np.asarray(pillow.fromarray(frame).resize((width, height), kind, region))
    cv2 = opencv()
    if tuple(box) != (0, 0, 1, 1):
        margins = (region[0], region[1], columns - region[2], rows - region[3])
        left, top, right, bottom = (int(margin + 1e-6) for margin in margins)
        frame = frame[top : rows - bottom, left : columns - right]
    if name == "linear-area":
        name = "linear"
        if frame.shape[0] > height or frame.shape[1] > width:
            # Halving is the quick case of INTER_AREA, and takes out most of the aliasing.
            frame, name = cv2.resize(frame, (2 * width, 2 * height)), "area"
    kind = getattr(cv2, f"INTER_{name.upper()}")
    resized: Frame = cv2.resize(frame, (width, height), interpolation=kind)
    return resized
