"""Input sizes that have the images' proportions."""

import math
from collections.abc import Iterable

import numpy as np

from densenas.search.data.images import Images

Size = tuple[int, int]
# Networks halve their maps five times, so multiples of 32 waste nothing on padding.
_STEPS_PX = (32, 16, 8, 4, 2, 1)
# A step may be no more than this share of a side, or rounding would lose the proportions.
_FEWEST_STEPS = 2


def usual_size(images: Images) -> Size:
    """A height and a width with the median proportions, and the median number of pixels."""
    sizes = images.survey["size"] if images.store.encoded else np.zeros((0, 2))
    if not len(sizes := sizes[sizes[:, 0] > 0]):
        sizes = np.array([image.size for image in images.probe()])
    widths, heights = np.log(sizes).T
    area, aspect = np.median(widths + heights), np.median(widths - heights)
    return max(1, round(math.exp((area - aspect) / 2))), max(
        1, round(math.exp((area + aspect) / 2))
    )


def side_of(size: Size) -> float:
    """That of a square with as many pixels."""
    return math.sqrt(math.prod(size))


def shaped_like(frame: Size, side_px: int) -> Size:
    """About as many pixels as that square has, in the frame's proportions.

    Both sides are multiples of the largest step that divides `side_px`.
    """
    stretch = math.sqrt(max(frame) / min(frame))
    # In fewer than 16 rows, the first layers leave nothing of a mark.
    stretch = min(stretch, max(1, side_px / 16))
    step = next(
        s
        for s in _STEPS_PX
        if s == 1 or (side_px % s == 0 and side_px / stretch >= _FEWEST_STEPS * s)
    )
    short, long = (max(1, round(side_px * by / step)) * step for by in (1 / stretch, stretch))
    return (short, long) if frame[0] <= frame[1] else (long, short)


def rising_sizes(frame: Size, sides_px: Iterable[int]) -> list[Size]:
    """For these rising sides. A size is left out unless it holds the one before it, and more."""
    found: list[Size] = []
    for size in (shaped_like(frame, side_px) for side_px in sides_px):
        if not found or (size != found[-1] and min(np.subtract(size, found[-1])) >= 0):
            found.append(size)
    return found
