"""A thumbnail may propose a copy, but only the full images can confirm one."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.ndimage import maximum_filter, uniform_filter

# Saving again moves the mean of a few pixels by some levels, and by a share of the detail around
# them. It hardly moves a broader mean, as the shading of another part does over much of the area.
_FINE_PX, _FINE_LEVELS, _FINE_SHARE = 3, 5.0, 0.7
_BROAD_PX, _BROAD_LEVELS, _BROAD_SHARE, _BROAD_AREA = 7, 1.0, 0.07, 0.1
_DETAIL_PX = 9
# What saving does is spread over the picture, where a mark stands far out from the rest.
_OF_THE_REST = 2.0


def _detail(grey: NDArray[np.float32]) -> NDArray[np.float32]:
    """The strongest edge near each pixel. A smooth slope is none."""
    edges = np.abs(grey - uniform_filter(grey, _BROAD_PX))
    return np.asarray(maximum_filter(edges, _DETAIL_PX))


def is_copy(one: Image.Image, other: Image.Image) -> bool:
    """Whether they differ no more than resizing and saving explain, which a crack does."""
    size = min(one.size, other.size)
    greys = [
        np.asarray(image.convert("L").resize(size, Image.Resampling.LANCZOS), np.float32)
        for image in (one, other)
    ]
    detail = np.minimum(*map(_detail, greys))
    fine, broad = (np.abs(uniform_filter(greys[0] - greys[1], px)) for px in (_FINE_PX, _BROAD_PX))
    usual = np.minimum(_FINE_SHARE * detail, _OF_THE_REST * np.quantile(fine, 0.99))
    has_mark = (fine > _FINE_LEVELS + usual).any()
    shaded = float(np.mean(broad > _BROAD_LEVELS + _BROAD_SHARE * detail))
    return not has_mark and shaded < _BROAD_AREA
