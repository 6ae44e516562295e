"""From what a format has read to checked boxes in upright frames, with their splits."""

import math
from collections import Counter
from dataclasses import replace
from pathlib import PurePosixPath

import numpy as np

from densenas.core.errors import DensenasError
from densenas.core.ops.detector import MOST_BOXES
from densenas.data.boxes import BoxedImages
from densenas.data.dataset import Data
from densenas.data.image_files import stored_layout
from densenas.data.readers.boxes.base import BoxFormat, Export, Labelled, Outline, split_in
from densenas.data.readers.groups import group_in_path, split_data
from densenas.data.readers.listing import one_spelling, say_what_validation_is
from densenas.data.readers.reader import composed, merge_splits, some
from densenas.data.stores import FileStore

# A class, and left, top, right and bottom as shares of the upright frame.
_Box = tuple[str, tuple[float, ...]]
_MOST_STRETCH = 1.03
# For an image that cannot be read. It is named, and left out, when it is decoded.
_ANY_PX = 2**14
_MOST_BOXES_IN_IMAGE = 5000


def _corners(outline: Outline, size: tuple[float, float], turn: int) -> tuple[float, ...] | str:
    """Or why it has none. `turn` is the EXIF orientation that the points still lack."""
    try:
        points = np.array(outline.points, float).reshape(-1, 2) / size
    except (TypeError, ValueError):
        points = np.zeros((0, 2))
    if not len(points) or not np.isfinite(points).all():
        return "its coordinates are missing, or are not pairs of numbers"
    if not outline.label.strip():
        return "it has no class"
    if not np.ptp(points, axis=0).all():
        return "it has no area"
    if turn:
        points = np.where([turn in (6, 7), turn in (7, 8)], 1 - points[:, ::-1], points[:, ::-1])
    low, high = points.min(0).clip(0, 1), points.max(0).clip(0, 1)
    return (*low, *high) if (high - low > 1e-6).all() else "it lies outside the image"


def _frame_of(one: Labelled, export: Export) -> tuple[tuple[float, float], int] | None:
    """Tools draw on the upright image, unless the size that they state is the stored one."""
    if one.size == (1, 1) or not (layout := stored_layout(export.root / one.image)):
        return one.size or (_ANY_PX, _ANY_PX), 0
    (width, height), turn = layout
    upright = (height, width) if turn > 4 else (width, height)
    size = one.size or upright
    for (across, down), lacking in ((upright, 0), ((width, height), turn)):
        if abs(math.log(size[0] / size[1] * down / across)) <= math.log(_MOST_STRETCH):
            return size, lacking
    export.problems.append(
        f"{one.outlines[0].place()}: it is for an image of {size[0]:g}x{size[1]:g}, but "
        f"{one.image} has {upright[0]}x{upright[1]} pixels. That image is left out."
    )
    return None


def _checked(one: Labelled, export: Export) -> list[_Box] | None:
    """None if it has labels, but none that can be used."""
    if len(one.outlines) > _MOST_BOXES_IN_IMAGE:
        raise DensenasError(
            f"{one.image} is over the limit of {_MOST_BOXES_IN_IMAGE:,} boxes. Cut it into tiles."
        )
    if not one.outlines:
        return []
    found: list[_Box] = []
    for outline in one.outlines if (frame := _frame_of(one, export)) else ():
        assert frame
        if isinstance(corners := _corners(outline, *frame), str):
            export.problems.append(f"{outline.place()}: {corners}.")
        else:
            found.append((composed(outline.label.strip()), corners))
    return [*dict.fromkeys(found)] or None


def _images(source: BoxFormat) -> dict[str, Labelled]:
    """Each with its split."""
    export, reader = source.export, source.export.reader
    read = {one.image: one for one in sorted(source.read(), key=lambda one: one.split == "train")}
    listed = source.listed_splits()
    names = export.images if source.UNLISTED_IS_BACKGROUND else sorted(read, key=composed)
    if listed and (unlisted := [name for name in read if name not in listed]):
        reader.warnings.append(f"These images are in no split, and are left out: {some(unlisted)}.")
    found = {}
    for name in (n for n in names if n not in source.unknown and (not listed or n in listed)):
        one = read.get(name) or Labelled(name)
        split = listed[name] if listed else one.split or split_in(name) or "train"
        found[name] = replace(one, split="train" if reader.settings.no_splits else split)
    # Nobody has labelled a split without a single label.
    splits = {found[name].split for name in read if name in found}
    bare = [n for n, one in found.items() if one.split not in splits]
    if bare and splits:
        folders = some(dict.fromkeys(PurePosixPath(name).parent for name in bare))
        reader.warnings.append(f"The images in {folders} have no labels, and are left out.")
    return {name: one for name, one in found.items() if one.split in splits}


def _class_names(source: BoxFormat, used: set[str]) -> list[str]:
    """In the format's own order. One that no box has is left out."""
    listed = dict.fromkeys(composed(name.strip()) for name in source.class_names)
    others = sorted(used - listed.keys(), key=lambda n: (len(n) * n.isdecimal(), n))
    return [*(name for name in listed if name in used), *others]


def _say_what_was_read(source: BoxFormat, boxes: dict[str, list[_Box]]) -> None:
    reader, problems = source.export.reader, source.export.problems
    empty = sum(not own for own in boxes.values())
    background = f" Images without any are background: there are {empty:,}." * bool(empty)
    reader.layout.append(f"The labels are boxes, in {source.NAME}'s format.{background}")
    if problems:
        reader.warnings.append(
            f"{len(problems):,} labels are left out, and `densenas data check` lists them. The "
            f"first is {problems[0]}"
        )
    if crowded := [name for name, own in boxes.items() if len(own) > MOST_BOXES]:
        reader.warnings.append(
            f"A detector finds at most {MOST_BOXES} boxes in an image, and these have more: "
            f"{some(crowded)}. Cut such images into tiles."
        )


def read_boxes(source: BoxFormat) -> Data:
    export, reader = source.export, source.export.reader
    if reader.settings.group_column and not source.HAS_GROUP_FIELDS:
        raise DensenasError(f"{source.NAME}'s format has no columns. Give --group-pattern instead.")
    images = _images(source)
    boxes = {n: own for n, one in images.items() if (own := _checked(one, export)) is not None}
    _say_what_was_read(source, boxes)
    spelt = one_spelling(Counter(label for own in boxes.values() for label, _ in own), reader)
    if not spelt:
        raise DensenasError(f"{export.root} has no box that can be used. Check its labels.")
    listing: dict[str, list[str]] = {}
    for name in boxes:
        listing.setdefault(images[name].split or "train", []).append(name)
    if "train" not in listing:  # It was given by itself.
        listing = {"train": [*boxes]}
    say_what_validation_is(listing, reader)
    train, test = merge_splits(listing)
    class_names, names = _class_names(source, {*spelt.values()}), [*train, *test]
    numbers = {label: class_names.index(name) for label, name in spelt.items()}
    rows = [[(numbers[label], *corners) for label, corners in boxes[name]] for name in names]
    arrays = [np.array(own, np.float32).reshape(-1, 5) for own in rows]
    pattern = reader.settings.group_pattern
    groups = [group_in_path(pattern, name) if pattern else images[name].group for name in names]
    found = BoxedImages.with_boxes(FileStore(export.root, names), arrays)
    data = split_data(found, len(test), class_names, groups, reader)
    return replace(data, bad_labels=tuple(export.problems))
