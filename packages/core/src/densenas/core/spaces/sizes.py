"""Input sizes: those with the images' proportions, and the largest that a budget allows."""

import math
from bisect import bisect
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np

T = TypeVar("T")
# Networks halve their maps five times, so multiples of 32 waste nothing on padding.
_STEPS_PX = (32, 16, 8, 4, 2, 1)
# A step may be no more than this share of a side, or rounding would lose the proportions.
_FEWEST_STEPS = 2


def side_of(size: tuple[int, int]) -> float:
    """That of a square with as many pixels."""
    return math.sqrt(math.prod(size))


def shaped_like(frame: tuple[int, int], side_px: int) -> tuple[int, int]:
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
    short = max(1, round(side_px / stretch / step)) * step
    # Rounded by itself, the long side could turn 4:3 into 5:3.
    long = round(short * stretch**2 / step) * step
    return (short, long) if frame[0] <= frame[1] else (long, short)


def rising_sizes(frame: tuple[int, int], sides_px: Iterable[int]) -> list[tuple[int, int]]:
    """For these rising sides. A size is left out unless it holds the one before it, and more."""
    found: list[tuple[int, int]] = []
    for size in (shaped_like(frame, side_px) for side_px in sides_px):
        if not found or (size != found[-1] and min(np.subtract(size, found[-1])) >= 0):
            found.append(size)
    return found


def largest_that_fits(rising: Sequence[T], cost: Callable[[T], float], most: float) -> T | None:
    """None if even the first costs more. A cost may be a timing, so few of them are asked for."""
    count = bisect(rising, most, key=cost)
    return rising[count - 1] if count else None
