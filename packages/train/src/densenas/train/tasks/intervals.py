"""95% intervals of a share, which allow for images that come in groups."""

import math

import numpy as np
from scipy.special import ndtri, stdtrit

from densenas.data.files.stores import Indices
from densenas.data.grouping.splits import Mask

_Z = float(ndtri(0.975))
# A few groups seldom show the worst one. So this much of a group that is wholly wrong is added to
# them, and as much of one that is wholly right.
_UNSEEN_GROUPS = 0.5


def wilson_percent(share: float, images: float) -> tuple[float, float]:
    centre = share + _Z**2 / (2 * images)
    spread = _Z * math.sqrt(share * (1 - share) / images + (_Z / (2 * images)) ** 2)
    low, high = (100 * (centre + sign * spread) / (1 + _Z**2 / images) for sign in (-1, 1))
    return max(low, 0), min(high, 100)


def independent_images(groups: Indices) -> float:
    """How many they are worth, if those of a group are all right or all wrong (Kish, 1965)."""
    return len(groups) ** 2 / max(
        float(np.square(np.unique(groups, return_counts=True)[1]).sum()), 1
    )


def interval_percent(right: Mask, groups: Indices) -> tuple[float, float]:
    """Wilson's, for the number of independent images that would vary as much as these groups do.

    That is after Korn and Graubard (1998). It is never less than `independent_images`.
    """
    numbers, least = np.unique(groups, return_inverse=True)[1], independent_images(groups)
    sizes, hits = np.bincount(numbers), np.bincount(numbers, right)
    freedom, usual_size = max(least - 1, 1), len(right) / least
    total = len(right) + 2 * _UNSEEN_GROUPS * usual_size
    share = (hits.sum() + _UNSEEN_GROUPS * usual_size) / total
    squares = np.square(hits - share * sizes).sum() * (freedom + 1) / freedom
    squares += _UNSEEN_GROUPS * usual_size**2 * (share**2 + (1 - share) ** 2)
    independent = share * (1 - share) * total**2 / squares * (_Z / stdtrit(freedom, 0.975)) ** 2
    return wilson_percent(float(right.mean()), min(max(independent, least), len(right)))
