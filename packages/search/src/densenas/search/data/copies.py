"""Which images are copies of one another: the same file, or the same picture resized or resaved."""

import numpy as np
from numpy.typing import NDArray
from scipy.fft import dctn
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from densenas.search.data.stores import Digests, Indices
from densenas.search.data.survey import Survey

# The most that two thumbnails may differ by: in grey levels, and as a share of their contrast.
_MAX_LEVELS, _MAX_OF_CONTRAST = 3.0, 0.3
# A fixed camera makes all images alike, so copies must also be far closer than others are. Those
# of one size are held to the nearest few others, since they may be frames of such a camera.
_MAX_OF_CROWD, _CROWD_IMAGES, _NEAREST_SHARE, _NEAR_SHARE = 0.25, 128, 0.02, 0.3
_NEIGHBOURS, _CHUNK = 4, 1024


def exact_groups(digests: Digests) -> Indices:
    """A number for each image, which its copies share."""
    return np.unique(digests, return_inverse=True)[1].astype(np.int64)


def joined(count: int, links: Indices) -> Indices:
    """A number for each of `count` items, shared by those that `links` [2, link] connect."""
    graph = coo_array((np.ones(links.shape[1]), tuple(links)), (count, count))
    groups: Indices = connected_components(graph, directed=False)[1].astype(np.int64)
    return groups


def merged(*groupings: Indices) -> Indices:
    """The smallest groups that part no group of any of these."""
    count, links = len(groupings[0]), []
    for groups in groupings:
        _, firsts, numbers = np.unique(groups, return_index=True, return_inverse=True)
        links.append(np.stack([np.arange(count), firsts[numbers]]))
    return joined(count, np.hstack(links))


def _outlines(thumbnails: NDArray[np.uint8]) -> NDArray[np.float64]:
    """The 16 lowest frequencies of the brightness. They differ no more than the thumbnails do."""
    parts = np.array_split(thumbnails, 1 + len(thumbnails) // _CHUNK)
    greys = (part.reshape(-1, 8, 8, 3).mean(3) for part in parts)
    spectra = [dctn(grey, axes=(1, 2), norm="ortho")[:, :4, :4].reshape(-1, 16) for grey in greys]
    outlines: NDArray[np.float64] = np.concatenate(spectra) / 8
    return outlines


def _alike(rows: Survey, first: Indices, second: Indices, crowd: Indices) -> NDArray[np.bool_]:
    one, other, others = (rows["thumbnail"][at].astype(float) for at in (first, second, crowd))
    apart = np.sqrt(np.square(one - other).mean(1))
    contrast = one.reshape(-1, 64, 3).std(1).mean(1)
    squares = np.square(one).sum(1)[:, None] - 2 * one @ others.T + np.square(others).sum(1)
    from_crowd = np.sqrt(squares.clip(0) / one.shape[1])
    from_crowd[(crowd == first[:, None]) | (crowd == second[:, None])] = 255
    nearest, near = np.quantile(from_crowd, [_NEAREST_SHARE, _NEAR_SHARE], axis=1, method="higher")
    same_size = np.equal(rows["size"][first], rows["size"][second]).all(1)
    usual: NDArray[np.float64] = nearest * same_size + near * ~same_size
    limit = np.minimum(_MAX_OF_CONTRAST * contrast, _MAX_OF_CROWD * usual)
    alike: NDArray[np.bool_] = apart < np.minimum(limit, _MAX_LEVELS)
    return alike


def copy_groups(rows: Survey) -> Indices:
    """A number for each image, which its exact and its resized copies share."""
    _, firsts, exact = np.unique(rows["digest"], return_index=True, return_inverse=True)
    usable = firsts[rows["size"][firsts, 0] > 0]
    if len(usable) < 2:
        return exact.astype(np.int64)
    outlines = _outlines(rows["thumbnail"][usable])
    # An approximate search stays quick where all images are alike.
    distances, found = KDTree(outlines).query(
        outlines, 1 + _NEIGHBOURS, eps=1, distance_upper_bound=2 * _MAX_LEVELS
    )
    at, column = np.nonzero((distances < _MAX_LEVELS) & (found != np.arange(len(found))[:, None]))
    pairs = np.array_split(
        np.stack([usable[at], usable[found[at, column]]]), 1 + len(at) // _CHUNK, 1
    )
    crowd = usable[:_CROWD_IMAGES]  # In the order of their digests, which is a random one.
    links = exact[np.hstack([part[:, _alike(rows, part[0], part[1], crowd)] for part in pairs])]
    return joined(len(firsts), links)[exact]
