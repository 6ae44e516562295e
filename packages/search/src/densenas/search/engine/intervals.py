"""The 95% interval of a share of images, which come in groups that are right or wrong alike."""

import math

import numpy as np
from scipy.special import ndtri, stdtrit

from densenas.search.data.splitting import Mask
from densenas.search.data.stores import Indices

_Z = float(ndtri(0.975))
# A few groups seldom show the worst one. So this much of a group that is wholly wrong is added to
# them, and as much of one that is wholly right.
_UNSEEN_GROUPS = 0.5


def wilson_percent(share: float, images: float) -> tuple[float, float]:
    centre = share + _Z**2 / (2 * images)
    spread = _Z * math.sqrt(share * (1 - share) / images + (_Z / (2 * images)) ** 2)
    low, high = (100 * (centre + sign * spread) / (1 + _Z**2 / images) for sign in (-1, 1))
    return max(low, 0), min(high, 100)


def interval_percent(right: Mask, groups: Indices) -> tuple[float, float]:
    """Wilson's, for the number of independent images that would vary as much as these groups do.

    That is after Korn and Graubard (1998). It is never less than if the images of a group were all
    right or all wrong (Kish, 1965).
    """
    numbers = np.unique(groups, return_inverse=True)[1]
    sizes, hits = np.bincount(numbers), np.bincount(numbers, right)
    least = len(right) ** 2 / float(np.square(sizes).sum())
    freedom, usual_size = max(least - 1, 1), len(right) / least
    total = len(right) + 2 * _UNSEEN_GROUPS * usual_size
    share = (hits.sum() + _UNSEEN_GROUPS * usual_size) / total
    squares = np.square(hits - share * sizes).sum() * (freedom + 1) / freedom
    squares += _UNSEEN_GROUPS * usual_size**2 * (share**2 + (1 - share) ** 2)
    independent = share * (1 - share) * total**2 / squares * (_Z / stdtrit(freedom, 0.975)) ** 2
    return wilson_percent(float(right.mean()), min(max(independent, least), len(right)))
