"""From what the formats have read to one list of images, with their boxes and their splits."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from densenas.core.errors import DensenasError
from densenas.core.ops.detector import MOST_BOXES
from densenas.data.files.stores import FileStore
from densenas.data.readers.boxes.base import BoxFormat, Labelled
from densenas.data.readers.boxes.export import Export, folder_of, split_in
from densenas.data.readers.boxes.frames import Box, checked_boxes
from densenas.data.readers.groups import group_in_path, split_data
from densenas.data.readers.listing import one_spelling, say_what_validation_is
from densenas.data.readers.reader import composed, merge_splits, some
from densenas.data.sets.boxes import ANY_CLASS, BoxedImages, Boxes, overlaps
from densenas.data.sets.dataset import Data

# A conversion rounds to whole pixels, and may count them from 1.
_SAME_OVERLAP, _SAME_SHARE = 0.8, 0.01
_SHOWS_NOTHING = re.compile(r"(?i)(^|/)(good|ok|pass|normal|empty|bg|backgrounds?|negatives?)(/|$)")


@dataclass(frozen=True)
class _Image:
    """`labelled` is the first that spoke of it."""

    labelled: Labelled
    boxes: list[Box]


def _agree(ours: list[Box], theirs: list[Box]) -> bool:
    """A YOLO set without names has only numbers for its classes."""
    if not (ours and theirs):
        return ours == theirs
    first, second = (np.array([box.corners for box in own]) for own in (ours, theirs))
    near = np.abs(first[:, None] - second).max(2) < _SAME_SHARE
    alike = [
        [a.label.casefold() == b.label.casefold() or a.label.isdecimal() for b in theirs]
        for a in ours
    ]
    same = (near | (overlaps(first, second) > _SAME_OVERLAP)) & alike
    return bool(same.any(0).all() and same.any(1).all())


def _merged(first: _Image, second: _Image) -> _Image:
    """Two files may each label their own classes. On the same ones, they must agree."""
    ours, theirs = first.labelled, second.labelled

    def spoken_of(boxes: list[Box], by: Labelled) -> list[Box]:
        known = by.classes and {composed(name.strip()).casefold() for name in by.classes}
        return [b for b in boxes if not b.is_crowd and (not known or b.label.casefold() in known)]

    shared = spoken_of(second.boxes, ours)
    if not _agree(spoken_of(first.boxes, theirs), shared):
        files = dict.fromkeys([ours.file, theirs.file])
        raise DensenasError(
            f"{ours.image} is labelled twice, with different boxes, in {some(files)}. Keep only "
            "the right labels, or give --data the one file that has them."
        )
    both = replace(
        ours,
        # An image that is in two splits is trained on, and so never tested on.
        split="train" if theirs.split == "train" else ours.split or theirs.split,
        classes=ours.classes and theirs.classes and ours.classes | theirs.classes,
    )
    added = [box for box in second.boxes if box not in shared and box not in first.boxes]
    return _Image(both, first.boxes + added)


def _labelled_images(sources: Sequence[BoxFormat], listed: dict[str, str]) -> dict[str, _Image]:
    export, found, unlisted = sources[0].export, dict[str, _Image](), []
    for source in sources:
        read = [*source.read()]
        unlisted += [one.image for one in read if listed and one.image not in listed]
        read = [one for one in read if not listed or one.image in listed]
        for one, boxes in zip(read, checked_boxes(read, export), strict=True):
            if boxes is None:
                export.unknown.add(one.image)
            else:
                image = _Image(one, boxes)
                found[one.image] = _merged(found[one.image], image) if one.image in found else image
    if unlisted:
        export.reader.warnings.append(
            f"These images are in no split, and are left out: {some(dict.fromkeys(unlisted))}."
        )
    return found


def _background(
    sources: Sequence[BoxFormat], labelled: Iterable[str], listed: dict[str, str]
) -> list[str]:
    """The images without a label file that show nothing, and that nobody merely left out.

    The tools write no file for those. So they lie among others that have one, or the set lists
    them, or their folder's name says it.
    """
    export = sources[0].export
    known = {*labelled, *export.unknown}
    bare = [name for name in listed or export.images if name not in known]
    folders, splits = {*map(folder_of, known)}, {listed.get(n) or split_in(n) for n in known}

    def shows_nothing(name: str) -> bool:
        said = listed or export.reader.as_released or _SHOWS_NOTHING.search(folder_of(name))
        return folder_of(name) in folders or bool(
            said and (listed.get(name) or split_in(name)) in splits
        )

    has_own_files = not all(source.LISTS_IMAGES for source in sources)
    found = [*filter(shows_nothing, bare)] if has_own_files else []
    if left := {*bare} - {*found}:
        fix = "give them empty label files" if has_own_files else "list them without boxes"
        said = export.reader.warnings if has_own_files else export.reader.layout
        said.append(
            f"{len(left):,} images in {some(sorted({*map(folder_of, left)}))} have no labels, and "
            f"are left out. If they show nothing to find, {fix}."
        )
    return found


def _class_names(sources: Sequence[BoxFormat], used: set[str]) -> list[str]:
    """In the format's own order. One that no box has is left out."""
    listed = dict.fromkeys(composed(n.strip()) for source in sources for n in source.class_names)
    others = sorted(used - listed.keys(), key=lambda n: (len(n) * n.isdecimal(), n))
    return [*(name for name in listed if name in used), *others]


def _say_what_was_read(export: Export, formats: str, images: dict[str, _Image]) -> None:
    reader, problems = export.reader, export.problems
    empty = sum(not one.boxes for one in images.values())
    background = f" Images without any are background: there are {empty:,}." * bool(empty)
    reader.layout.append(f"The labels are boxes, in {formats} format.{background}")
    if crowds := sum(box.is_crowd for one in images.values() for box in one.boxes):
        reader.layout.append(
            f"{crowds:,} regions are crowds or are to be ignored. A find in one is neither right "
            "nor false."
        )
    if problems:
        reader.warnings.append(
            f"{len(problems):,} labels are left out, and `densenas data check` lists them. The "
            f"first is {problems[0]}"
        )
    if crowded := [name for name, one in images.items() if len(one.boxes) > MOST_BOXES]:
        reader.warnings.append(
            f"A detector finds at most {MOST_BOXES} boxes in an image, and these have more: "
            f"{some(crowded)}. Cut such images into tiles."
        )


def _rows(boxes: list[Box], numbers: dict[str, int], crowds: bool) -> Boxes:
    own = (box for box in boxes if box.is_crowd == crowds and box.label in numbers)
    return np.array([(numbers[box.label], *box.corners) for box in own], np.float32).reshape(-1, 5)


def _scores(boxes: list[Box], numbers: dict[str, int]) -> NDArray[np.float32]:
    own = (box.score for box in boxes if not box.is_crowd and box.label in numbers)
    return np.array([1 if score is None else score for score in own], np.float32)


def read_boxes(sources: Sequence[BoxFormat]) -> Data:
    export, settings = sources[0].export, sources[0].export.reader.settings
    formats = " and ".join(f"{source.NAME}'s" for source in sources)
    if settings.group_column and not any(source.HAS_GROUP_FIELDS for source in sources):
        raise DensenasError(f"{formats} format has no columns. Give --group-pattern instead.")
    listed = {k: v for one in reversed(sources) for k, v in (one.listed_splits or {}).items()}
    images = _labelled_images(sources, listed)
    images |= {n: _Image(Labelled(n, ""), []) for n in _background(sources, images, listed)}
    images = {n: images[n] for n in sorted(images, key=composed) if n not in export.unknown}
    _say_what_was_read(export, formats, images)
    labels = Counter(box.label for one in images.values() for box in one.boxes if not box.is_crowd)
    if not (spelt := one_spelling(labels, export.reader)):
        cause = f"The first that is left out is {export.problems[0]}" if export.problems else ""
        raise DensenasError(f"{export.root} has no box that can be used. {cause or 'Label some.'}")
    listing: dict[str, list[str]] = {}
    for name, one in images.items():
        split = listed.get(name) or one.labelled.split or split_in(name) or "train"
        listing.setdefault(split, []).append(name)
    if settings.no_splits or "train" not in listing:  # A split may have been given by itself.
        listing = {"train": [*images]}
    say_what_validation_is(listing, export.reader)
    train, test = merge_splits(listing)
    class_names, names = _class_names(sources, {*spelt.values()}), [*train, *test]
    numbers = {label: class_names.index(name) for label, name in spelt.items()} | {"": ANY_CLASS}
    boxes, crowds = (
        [_rows(images[n].boxes, numbers, kind) for n in names] for kind in (False, True)
    )
    pattern = settings.group_pattern
    groups = [group_in_path(pattern, n) if pattern else images[n].labelled.group for n in names]
    found = BoxedImages.with_boxes(FileStore(export.root, names), boxes, crowds)
    teachers = [images[name].labelled.teacher for name in names]
    scores = {n: _scores(images[names[n]].boxes, numbers) for n, by in enumerate(teachers) if by}
    data = split_data(replace(found, scores=scores), len(test), class_names, groups, export.reader)
    return replace(data.with_teachers(teachers), bad_labels=tuple(export.problems))
