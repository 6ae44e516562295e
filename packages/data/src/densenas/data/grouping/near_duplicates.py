"""Near duplicates: one part under another exposure, a video's next frames, or a resaved copy.

A fixed camera makes all images alike. So each image has a reach of its own, which follows from how
far the unrelated images lie from it, and only what lies within that reach is a near duplicate.
The distance
of two images is one less the correlation of their textures.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import DisjointSet

from densenas.data.files.stores import Indices
from densenas.data.grouping.copies import joined
from densenas.data.grouping.splits import Mask
from densenas.data.grouping.survey import Survey

Textures = NDArray[np.int8]
Distances = NDArray[np.float32]
_MOST_REACH, _GROUPING_REACHES = 0.2, 2
# Icons and digits resemble one another without being one object, so they only reach their copies.
_TINY_PX, _TINY_REACH = 32, 0.05
# A part is seldom shot more often than this, so the next image in order of distance is unrelated.
_SHOTS, _SHARE_OF_UNRELATED = 10, 0.25
# The frames of a video are more. They show by a gap: the next image is several times as far.
_MOST_FRAMES, _GAP = 200, 3.0
_ROUNDING = 1e-4
# They chain. A chain is cut into pieces of this size, or the whole set would be one group.
_LARGE_SHARE, _LARGE_IMAGES = 0.1, 20
# Above this many images, only those that fall together in some random partitions are compared.
_ALL_PAIRS_IMAGES, _CELL_IMAGES, _PARTITIONS = 2048, 512, 6
_ALL_PAIRS_OF_SET, _ROWS = 16384, 512


def is_tiny(rows: Survey) -> Mask:
    tiny: Mask = rows["size"].max(1) <= _TINY_PX
    return tiny


def unit_length(textures: Textures) -> Distances:
    values = textures.astype(np.float32)
    values /= np.linalg.norm(values, axis=1, keepdims=True).clip(1)
    return values


def cells(textures: Textures, members: Indices) -> Iterator[Indices]:
    """Sets of images to compare. Near duplicates mostly lie on the same side of a random plane."""
    if len(members) <= _ALL_PAIRS_IMAGES:
        yield members
        return
    rng, due = np.random.default_rng(0), [members] * _PARTITIONS
    while due:
        if len(cell := due.pop()) <= _CELL_IMAGES:
            yield cell
        else:
            normal = rng.standard_normal(textures.shape[1], np.float32)
            due += np.array_split(cell[np.einsum("ij,j->i", textures[cell], normal).argsort()], 2)


def _distances(
    textures: Textures, members: Indices
) -> Iterator[tuple[Indices, Indices, Distances]]:
    """Some of the members, some that they are compared with, and the distance of each to each."""
    for cell in [members] if len(members) <= _ALL_PAIRS_OF_SET else cells(textures, members):
        units = unit_length(textures[cell])
        for at in range(0, len(cell), _ROWS):
            yield cell[at : at + _ROWS], cell, 1 - units[at : at + _ROWS] @ units.T


def reaches(rows: Survey, labels: Indices) -> Distances:
    """For each image, the distance within which another is its near duplicate.

    What most of a class has in common is the scene and no part, so a reach spans under half of it.
    """
    _, firsts, numbers = np.unique(rows["digest"], return_index=True, return_inverse=True)
    in_class = np.bincount(labels[firsts], minlength=labels.max() + 1)[labels]
    found = np.where(is_tiny(rows), _TINY_REACH, _MOST_REACH).astype(np.float32)
    for some, others, distances in _distances(rows["texture"], firsts):
        count = min(_MOST_FRAMES + 1, len(others))
        # Each row begins with the image itself.
        nearest = np.sort(np.partition(distances, count - 1)[:, :count]).clip(_ROUNDING, 1)
        most = np.minimum(np.maximum(in_class[some] // 2, 1), count - 1)
        unrelated = nearest[np.arange(len(some)), np.minimum(most, _SHOTS)]
        before, after = nearest[:, 1:-1], nearest[:, 2:]
        gaps = (after > _GAP * before) & (before < _MOST_REACH)
        gaps &= np.arange(2, count) <= most[:, None]
        in_gap = np.where(gaps, 1.5 * before, 0).max(1, initial=0)
        found[some] = np.minimum(found[some], np.maximum(_SHARE_OF_UNRELATED * unrelated, in_gap))
    return found[firsts][numbers]


def _links(rows: Survey, reach: Distances) -> Indices:
    """[2, link], the closest first: each image, and those that it reaches.

    The first of some exact copies stands for them all.
    """
    firsts = np.unique(rows["digest"], return_index=True)[1]
    links, lengths = [np.zeros((2, 0), np.int64)], [np.zeros(0, np.float32)]
    for some, others, distances in _distances(rows["texture"], firsts[~is_tiny(rows)[firsts]]):
        row, column = np.nonzero(distances < reach[some, None])
        links.append(np.stack([some[row], others[column]]))
        lengths.append(distances[row, column])
    pairs, once = np.unique(np.hstack(links), axis=1, return_index=True)
    ordered: Indices = pairs[:, np.argsort(np.concatenate(lengths)[once], kind="stable")]
    return ordered[:, ordered[0] != ordered[1]]


def near_duplicate_groups(
    rows: Survey, reach: Distances, labels: Indices, versions: Indices
) -> Indices:
    """A number for each image, which its near duplicates share, and those of the same `versions`.

    Keeping strangers on one side of a split does no harm, so each image reaches further here.
    """
    links = _links(rows, np.minimum(_GROUPING_REACHES * reach, _MOST_REACH))
    count, in_class = len(labels), np.bincount(labels)[labels]
    # These come first, so that a chain is cut between two photos and not within one.
    firsts = np.unique(versions, return_index=True)[1][versions]
    links = np.hstack([np.stack([np.arange(count), firsts])[:, firsts != np.arange(count)], links])
    limit = np.minimum(np.maximum(_LARGE_SHARE * in_class, _LARGE_IMAGES), in_class / 2)
    limit = np.maximum(limit, 1 + np.bincount(links[0], minlength=count))
    groups = joined(count, links)
    too_long = np.isin(groups, groups[np.bincount(groups)[groups] > limit])
    chained = np.flatnonzero(too_long).tolist()
    pieces = DisjointSet(chained)
    for one, other in links[:, too_long[links[0]]].T.tolist():
        if pieces.subset_size(one) + pieces.subset_size(other) <= max(limit[one], limit[other]):
            pieces.merge(one, other)
    groups[chained] = [count + pieces[image] for image in chained]
    return groups


def merged_by_near_duplicates(rows: Survey, reach: Distances, named: Indices) -> Indices:
    """Two named groups are one part if most images of one have a near duplicate in the other.

    A stray likeness must not join them, or a fixed camera's groups would all become one.
    """
    links = _links(rows, reach)
    both_ways = np.hstack([links, links[::-1]])
    image, group = np.unique(np.stack([both_ways[0], named[both_ways[1]]]), axis=1)
    pairs, counts = np.unique(np.stack([named[image], group]), axis=1, return_counts=True)
    return joined(len(named), pairs[:, 2 * counts > np.bincount(named)[pairs[0]]])[named]


def within_reach(textures: Textures, of: Textures, reach: Distances) -> Mask:
    """For each of the `textures`, whether one of the others has it for a near duplicate."""
    both, found = np.concatenate([of, textures]), np.zeros(len(textures), bool)
    whole = np.arange(len(both))
    for cell in [whole] if len(of) * len(textures) <= _ALL_PAIRS_OF_SET**2 else cells(both, whole):
        known, asked = cell[cell < len(of)], cell[cell >= len(of)] - len(of)
        units = unit_length(of[known])
        for some in np.array_split(asked, 1 + len(asked) * len(known) // 2**24):
            found[some] |= (1 - unit_length(textures[some]) @ units.T < reach[known]).any(1)
    return found
