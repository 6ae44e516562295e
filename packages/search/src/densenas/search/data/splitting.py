"""Which images are held out. Each rule stays as it is, since stored runs depend on it."""

import numpy as np
from numpy.typing import NDArray

from densenas.search.data.stores import Digests, Indices

Mask = NDArray[np.bool_]
Draws = NDArray[np.float64]


def _highest_of(groups: Indices, values: NDArray[np.generic]) -> Draws:
    """For each item, the highest value in its group."""
    highest = np.zeros(groups.max() + 1)
    np.maximum.at(highest, groups, values)
    return highest[groups]


def _distinct_in(groups: Indices, values: NDArray[np.generic]) -> Indices:
    """For each item, how many different values its group has. A value lies in one group."""
    firsts = np.unique(values, return_index=True)[1]
    return np.bincount(groups[firsts], minlength=groups.max() + 1)[groups]


def by_position(labels: Indices, groups: Indices, fraction: float, seed: int) -> Mask:
    """`fraction` of each class's groups. A class's last one stays."""
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    shuffled = shuffled[np.isin(shuffled, np.unique(groups, return_index=True)[1])]
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    held = np.zeros(len(labels), bool)
    for members in np.split(by_class, np.bincount(labels[shuffled]).cumsum()[:-1]):
        held[members[: min(max(1, round(fraction * len(members))), len(members) - 1)]] = True
    return np.isin(groups, groups[held])


def by_hash(
    hashes: Digests, labels: Indices, copies: Indices, groups: Indices, fraction: float
) -> Mask:
    """About `fraction`, by a number from 0 to 1 that each image draws from its hash.

    So an image keeps its side when others come and go, unless that would empty its class or the
    part that is held out. Copies are held out only if each of them would be. `groups` are the
    copies, or larger sets that contain them.
    """
    draws = hashes.view(np.uint8).reshape(len(hashes), -1) @ 256.0 ** -np.arange(1, 7)
    draws = _highest_of(copies, draws)
    # The highest of n draws, to the power n, is uniform again.
    if np.mean(draws <= fraction) < fraction / 2:  # Most images have copies.
        draws **= _distinct_in(copies, hashes)
    draws = _highest_of(groups, draws) ** _distinct_in(groups, copies)
    spare = _highest_of(groups, draws == _highest_of(labels, draws)) == 0
    held: Mask = spare & (draws <= max(fraction, draws[spare].min(initial=1)))
    return held
