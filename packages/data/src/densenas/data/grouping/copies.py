"""Which images are copies of one another: the same file, or the same picture resized or resaved."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.fft import dctn
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from densenas.core.resize import opencv
from densenas.data.files.stores import Digests, Indices
from densenas.data.grouping.survey import Survey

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
    proposed = np.stack([usable[at], usable[found[at, column]]])
    pairs = np.array_split(proposed, 1 + len(at) // _CHUNK, 1)
    crowd = usable[:_CROWD_IMAGES]  # In the order of their digests, which is a random one.
    links = exact[np.hstack([part[:, _alike(rows, part[0], part[1], crowd)] for part in pairs])]
    return joined(len(firsts), links)[exact]


# Saving again moves the mean of a few pixels by some levels, and by a share of the detail around
# them. It hardly moves a broader mean, as the shading of another part does over much of the area.
_FINE_PX, _FINE_LEVELS, _FINE_SHARE = 3, 5.0, 0.7
_BROAD_PX, _BROAD_LEVELS, _BROAD_SHARE, _BROAD_AREA = 7, 1.0, 0.07, 0.1
_DETAIL_PX = 9
# What saving does is spread over the picture, where a mark stands far out from the rest.
_OF_THE_REST = 2.0
_Grey = NDArray[np.float32]


def _mean(grey: _Grey, side_px: int) -> _Grey:
    cv2 = opencv()
    return np.asarray(cv2.blur(grey, (side_px, side_px), borderType=cv2.BORDER_REFLECT))


def _detail(grey: _Grey) -> _Grey:
    """The strongest edge near each pixel. A smooth slope is none."""
    edges = np.abs(grey - _mean(grey, _BROAD_PX))
    return np.asarray(opencv().dilate(edges, np.ones((_DETAIL_PX, _DETAIL_PX), np.uint8)))


def is_copy(one: Image.Image, other: Image.Image) -> bool:
    """Whether two grey images differ no more than resizing and saving explain. A crack does."""
    size = min(one.size, other.size)
    first, second = (
        np.asarray(image if image.size == size else image.resize(size, Image.Resampling.LANCZOS))
        for image in (one, other)
    )
    difference = np.subtract(first, second, dtype=np.float32)
    fine = np.abs(_mean(difference, _FINE_PX))
    # Frames of a video end here, before the slow part.
    if np.count_nonzero(fine >= (fine.max() - _FINE_LEVELS) / _OF_THE_REST) < 0.01 * fine.size:
        return False
    detail = np.minimum(*(_detail(grey.astype(np.float32)) for grey in (first, second)))
    has_mark = (fine > _FINE_LEVELS + _FINE_SHARE * detail).any()
    broad = np.abs(_mean(difference, _BROAD_PX))
    shaded = float(np.mean(broad > _BROAD_LEVELS + _BROAD_SHARE * detail))
    return not has_mark and shaded < _BROAD_AREA
