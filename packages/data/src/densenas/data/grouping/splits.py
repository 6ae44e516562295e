"""Which images are held out. Runs of release 0.4 and before depend on these rules."""

import math

import numpy as np
from numpy.typing import NDArray

from densenas.data.files.stores import Digests, Indices

Mask = NDArray[np.bool_]
Draws = NDArray[np.float64]
# The groups that a test wants in all, unless they are too large a share, and of each class.
_TEST_GROUPS, _MOST_SHARE_OF_GROUPS, _TEST_GROUPS_OF_CLASS = 10, 0.25, 3
_LEAST_OF_FRACTION = 0.6


def _highest_of(groups: Indices, values: NDArray[np.generic]) -> Draws:
    """For each item, the highest value in its group."""
    highest = np.zeros(groups.max() + 1)
    np.maximum.at(highest, groups, values)
    return highest[groups]


def _distinct_in(groups: Indices, values: NDArray[np.generic]) -> Indices:
    """For each item, how many different values its group has. A value lies in one group."""
    firsts = np.unique(values, return_index=True)[1]
    return np.bincount(groups[firsts], minlength=groups.max() + 1)[groups]


def draws_of(hashes: Digests, copies: Indices, groups: Indices, fraction: float) -> Draws:
    """A number from 0 to 1 for each group, which it draws from its images' hashes.

    So a group keeps its number when others come and go. Copies draw the highest of their numbers.
    `groups` are the copies, or larger sets that contain them.
    """
    draws = hashes.view(np.uint8).reshape(len(hashes), -1) @ 256.0 ** -np.arange(1, 7)
    draws = _highest_of(copies, draws)
    # The highest of n draws, to the power n, is uniform again.
    if np.mean(draws <= fraction) < fraction / 2:  # Most images have copies.
        draws **= _distinct_in(copies, hashes)
    found: Draws = _highest_of(groups, draws) ** _distinct_in(groups, copies)
    return found


def lowest(draws: Draws, labels: Indices, groups: Indices, fraction: float) -> Mask:
    """The groups that drew up to `fraction`, but at least one, and never a class's last."""
    spare = _highest_of(groups, draws == _highest_of(labels, draws)) == 0
    held: Mask = spare & (draws <= max(fraction, draws[spare].min(initial=1)))
    return held


def enough_to_test(draws: Draws, labels: Indices, groups: Indices, fraction: float) -> Mask:
    """The groups that drew up to `fraction`, and the next ones until there are enough.

    Each class keeps at least half of its groups for training.
    """
    _, firsts, numbers, sizes = np.unique(groups, True, True, True)
    classes_of: list[list[int]] = [[] for _ in firsts]
    for group, label in (pairs := np.unique(np.stack([numbers, labels]), axis=1)).T.tolist():
        classes_of[group].append(label)
    in_class = np.bincount(pairs[1])
    spare = (in_class // 2).tolist()
    wanted = np.ceil(fraction * in_class).clip(max=_TEST_GROUPS_OF_CLASS).tolist()
    wanted_groups = min(_TEST_GROUPS, math.ceil(_MOST_SHARE_OF_GROUPS * len(firsts)))
    wanted_images, held = _LEAST_OF_FRACTION * fraction * len(labels), np.zeros(len(firsts), bool)
    for group in np.argsort(draws[firsts], kind="stable").tolist():
        classes = classes_of[group]
        is_wanted = wanted_groups > 0 or wanted_images > 0 or any(wanted[c] > 0 for c in classes)
        if (is_wanted or draws[firsts[group]] <= fraction) and all(spare[c] for c in classes):
            held[group] = True
            wanted_groups, wanted_images = wanted_groups - 1, wanted_images - sizes[group]
            for label in classes:
                spare[label], wanted[label] = spare[label] - 1, wanted[label] - 1
    return held[numbers]
