"""From a tool's points to checked boxes, as shares of the upright frame."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from densenas.core.errors import DensenasError
from densenas.data.files.image_files import stored_layout
from densenas.data.readers.boxes.base import MOST_BOXES_IN_IMAGE, SHARES, Labelled, Outline
from densenas.data.readers.boxes.export import Export
from densenas.data.readers.reader import composed

_MOST_STRETCH = 1.03
# For an image that cannot be read. It is named, and left out, when it is decoded.
_ANY_PX = 2**14


class Box(NamedTuple):
    """Its `corners` are left, top, right and bottom."""

    label: str
    corners: tuple[float, ...]
    is_crowd: bool
    score: float | None = None


class _Frame(NamedTuple):
    """What points are measured in. `turn` is the EXIF orientation that they still lack."""

    width: float
    height: float
    turn: int = 0


def _extent(outline: Outline) -> tuple[float, float, float, float] | None:
    try:
        values = [*map(float, outline.points)]
    except (TypeError, ValueError, OverflowError):
        return None
    if not values or len(values) % 2 or not math.isfinite(sum(values)):
        return None
    return min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])


def _corners(outline: Outline, frame: _Frame) -> tuple[float, ...] | str:
    """Or why it has none."""
    if not (extent := _extent(outline)):
        return "its coordinates are missing, or are not pairs of numbers"
    if not (outline.label.strip() or outline.is_crowd):
        return "it has no class, or one that is not listed"
    left, top, right, bottom = extent
    if left == right or top == bottom:
        return "it has no area"
    if frame[:2] != SHARES and min(left, top) >= 0 and max(right, bottom) < 2:
        return "its values look like shares of the image, where this format has pixels"
    across, down = (
        (left / frame.width, right / frame.width),
        (top / frame.height, bottom / frame.height),
    )
    if frame.turn:
        across, down = (
            (1 - down[1], 1 - down[0]) if frame.turn in (6, 7) else down,
            (1 - across[1], 1 - across[0]) if frame.turn in (7, 8) else across,
        )
    left, right, top, bottom = (min(max(value, 0.0), 1.0) for value in (*across, *down))
    is_inside = min(right - left, bottom - top) > 1e-6
    return (left, top, right, bottom) if is_inside else "it lies outside the image"


def _frame_of(one: Labelled, export: Export) -> _Frame | None:
    """Tools draw on the upright image, unless the size that they state is the stored one."""
    if not one.outlines or one.size == SHARES:
        return _Frame(*SHARES)
    if not (layout := stored_layout(export.root / one.image)):
        return _Frame(*one.size or (_ANY_PX, _ANY_PX))
    (width, height), turn = layout
    upright = (height, width) if turn > 4 else (width, height)
    size = one.size or upright
    for (across, down), lacking in ((upright, 0), ((width, height), turn)):
        if abs(math.log(size[0] / size[1] * down / across)) <= math.log(_MOST_STRETCH):
            return _Frame(size[0], size[1], lacking)
    first = one.outlines[0]
    export.problems.append(
        f"{first.place(first.number)}: it is for an image of {size[0]:g}x{size[1]:g}, but "
        f"{one.image} has {upright[0]}x{upright[1]} pixels. That image is left out."
    )
    return None


def _only_fits_upright(one: Labelled, frame: _Frame) -> bool:
    extents = [*filter(None, map(_extent, one.outlines))] or [(0, 0, 0, 0)]
    right, bottom = (max(each[n] for each in extents) / _MOST_STRETCH for n in (2, 3))
    overflows = right > frame.width or bottom > frame.height
    return overflows and right <= frame.height and bottom <= frame.width


def _boxes(one: Labelled, frame: _Frame, export: Export) -> list[Box] | None:
    if len(one.outlines) > MOST_BOXES_IN_IMAGE:
        raise DensenasError(
            f"{one.image} is over the limit of {MOST_BOXES_IN_IMAGE:,} boxes. Cut it into tiles."
        )
    found = []
    for outline in one.outlines:
        if isinstance(corners := _corners(outline, frame), str):
            export.problems.append(f"{outline.place(outline.number)}: {corners}.")
        else:
            label = composed(outline.label.strip())
            found.append(Box(label, corners, outline.is_crowd, outline.score))
    return [*dict.fromkeys(found)] if found or not one.outlines else None


def checked_boxes(labelled: Sequence[Labelled], export: Export) -> list[list[Box] | None]:
    """For each, from one format. It is None for one that has labels, but none that can be used."""
    pairs = [(one, _frame_of(one, export)) for one in labelled]
    turned = [(one, frame) for one, frame in pairs if frame and frame.turn]
    # Some tools state the stored size of a photo, and yet draw on it upright.
    are_upright = any(_only_fits_upright(one, frame) for one, frame in turned)
    found = []
    for one, frame in pairs:
        if frame and frame.turn and (are_upright or one.is_upright):
            frame = _Frame(frame.height, frame.width)
        found.append(_boxes(one, frame, export) if frame else None)
    return found
