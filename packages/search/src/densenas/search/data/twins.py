"""Near twins: one part under another exposure, or neighbouring frames of a video.

Only images of one class are compared, since only those make an accuracy too high.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from densenas.search.data.copies import joined
from densenas.search.data.stores import Indices
from densenas.search.data.survey import Survey

# Correlations of two textures. Twins chain, so a large group must meet the stricter one.
_TWINS, _CLOSE_TWINS = 0.8, 0.9
_LARGE_SHARE, _LARGE_IMAGES = 0.1, 20
# A group that still holds more of its class is what a fixed camera sees, and not one part.
_MOST_SHARE = 0.5
# Above this many images, only those that fall together in some random partitions are compared.
_ALL_PAIRS_IMAGES, _CELL_IMAGES, _PARTITIONS = 2048, 512, 6


def _cells(textures: NDArray[np.int8], members: Indices) -> Iterator[Indices]:
    """Sets of images to compare. Twins mostly lie on the same side of a random plane."""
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


def _correlations(rows: Survey, labels: Indices) -> Iterator[tuple[Indices, NDArray[np.float32]]]:
    """Some images of one class, and the correlation of each with each."""
    by_class = np.argsort(labels, kind="stable")
    for members in np.split(by_class, np.flatnonzero(np.diff(labels[by_class])) + 1):
        for cell in _cells(rows["texture"], members):
            textures = rows["texture"][cell].astype(np.float32)
            textures /= np.linalg.norm(textures, axis=1, keepdims=True).clip(1)
            yield cell, textures @ textures.T


def twin_groups(rows: Survey, labels: Indices) -> Indices:
    """A number for each image, which its near twins share."""
    links: dict[float, list[Indices]] = {_TWINS: [], _CLOSE_TWINS: []}
    for cell, correlations in _correlations(rows, labels):
        for least, found in links.items():
            parts = connected_components(csr_array(correlations > least), directed=False)[1]
            found.append(np.stack([cell, cell[np.unique(parts, return_index=True)[1][parts]]]))
    count, in_class = len(labels), np.bincount(labels)[labels]
    loose, close = (joined(count, np.hstack(found)) for found in links.values())
    limit = np.minimum(np.maximum(_LARGE_SHARE * in_class, _LARGE_IMAGES), _MOST_SHARE * in_class)
    groups = np.where(np.bincount(loose)[loose] > limit, count + close, loose)
    whole_scene = np.bincount(groups)[groups] > _MOST_SHARE * in_class
    return np.where(whole_scene, 2 * count + np.arange(count), groups)


def has_twin_among(rows: Survey, labels: Indices, among: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """For each image, whether one of those that `among` marks is its near twin."""
    found = np.zeros(len(labels), bool)
    for cell, correlations in _correlations(rows, labels):
        found[cell] |= (correlations[:, among[cell]] > _TWINS).any(1)
    return found
