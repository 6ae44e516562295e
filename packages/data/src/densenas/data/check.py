"""Reading every image once, before hours are spent on them."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
from PIL import Image

from densenas.core.errors import DensenasError
from densenas.core.memory import keeping_freed_memory
from densenas.core.progress import Progress
from densenas.core.storage.records import Record, added
from densenas.core.storage.writing import StrPath
from densenas.data.files.depth import FULL_16_BITS, PixelRange, describe_range
from densenas.data.files.image_files import UnreadableImageError
from densenas.data.grouping.copies import is_copy
from densenas.data.readers.reader import some
from densenas.data.sets.dataset import Data, together
from densenas.data.sets.images import Images, copies_in
from densenas.data.sets.leakage import Seen, left_out_notice, near_duplicates_warning
from densenas.data.sources import load_data

_LISTED_SIZES, _LISTED_GROUPS, _LISTED_COPIES = 10, 1000, 10
_COMPARED_PICTURES = 4
# A set of images, and a position in it.
_Place = tuple[Images, int]


class Copies(Record):
    """One picture that the data holds several times. `images` names the first ten."""

    images: tuple[str, ...]
    exact: bool
    across_splits: bool
    labels: tuple[str, ...]


class DataCheck(Record):
    """`counts` is each class's training and test examples. `sizes` are the commonest, as HxW.

    `duplicates` holds up to 1,000 groups, the harmful ones first. `problem` says why the data
    cannot be trained on. `similar_images` counts the test images that no accuracy will count,
    since a copy, a near duplicate or their group is trained on.
    `test_groups` counts the test images' groups: those that were named, or else near duplicates.

    Where the labels are boxes, `boxes` counts them, and `box_sizes` has each class's small, medium
    and large ones, as COCO has it: under 32 pixels a side, under 96, and the rest. `bad_labels`
    names those that are left out.
    """

    classes: int
    train_images: int
    test_images: int
    test_held_out: bool
    counts: dict[str, tuple[int, int]]
    largest_class_percent: float
    sizes: dict[str, int]
    distinct_sizes: int
    grey_images: int
    unreadable: tuple[str, ...]
    class_names: tuple[str, ...] = ()
    layout: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    pixel_range: tuple[float, float] | None = None
    duplicate_groups: int = 0
    duplicates: tuple[Copies, ...] = ()
    problem: str | None = None
    similar_images: int = 0
    test_groups: int | None = None
    boxes: int | None = added(None)
    box_sizes: dict[str, tuple[int, int, int]] = added({})
    background_images: int | None = added(None)
    bad_labels: tuple[str, ...] = added(())


def _readable(images: Images) -> Images:
    return images.where(images.survey["size"][:, 0] > 0)


def _unreadable(images: Images) -> Iterator[str]:
    for index in images.indices[images.survey["size"][:, 0] == 0]:
        try:
            images.store.open(index)
        except UnreadableImageError as error:
            yield str(error)


def _confirmed(proposed: list[_Place], pixel_range: PixelRange | None) -> list[list[_Place]]:
    """The sets of true copies among these."""
    pictures: list[tuple[Image.Image, list[_Place]]] = []
    by_digest: dict[bytes, list[_Place]] = {}
    for images, at in proposed:
        by_digest.setdefault(images.digests[at], []).append((images, at))
    if len(by_digest) == 1:
        return [proposed]
    found = []
    for same in by_digest.values():
        images, at = same[0]
        image = images.store.open(images.indices[at], None, pixel_range).convert("L")
        if copies := next((known for first, known in pictures if is_copy(first, image)), None):
            copies += same
        else:
            found.append(same)
            pictures = [(image, same), *pictures[: _COMPARED_PICTURES - 1]]
    return found


def _duplicates(data: Data) -> list[Copies]:
    train, test, groups = data.train, data.test, copies_in(data.train, data.test)
    readable = np.concatenate([images.survey["size"][:, 0] > 0 for images in (train, test)])
    repeated = np.flatnonzero(readable & (np.bincount(groups)[groups] > 1))
    proposed: dict[int, list[_Place]] = {}
    for at in repeated.tolist():
        place = (train, at) if at < len(train) else (test, at - len(train))
        proposed.setdefault(groups[at], []).append(place)
    members, pixel_range = [], data.pixel_range
    with keeping_freed_memory(), Progress("Comparing copies", len(proposed), "pictures") as bar:
        for alike in proposed.values():
            members += [group for group in _confirmed(alike, pixel_range) if group[1:]]
            bar.update(1)
    found = [
        Copies(
            images=tuple(
                s.store.title(s.indices[at])
                for s, at in (group[: _LISTED_COPIES - 1] + group[_LISTED_COPIES - 1 :][-1:])
            ),
            exact=len({s.digests[at] for s, at in group}) == 1,
            across_splits=len({s is train for s, _ in group}) > 1,
            labels=tuple(sorted({s.label_of(at, data.class_names) for s, at in group})),
        )
        for group in members
    ]
    return sorted(found, key=lambda copies: (not copies.across_splits, len(copies.labels) == 1))


def _warnings(data: Data, duplicates: list[Copies], lost: list[str], similar: int) -> Iterator[str]:
    if similar:
        yield left_out_notice(similar, len(data.test))
    ours = data.test_held_out and data.test.named_groups is None
    if ours and (leakage := near_duplicates_warning(len(data.test), data.test.group_count)):
        yield leakage
    trained, tested = (s.class_counts(len(data.class_names)) for s in (data.train, data.test))
    if untested := np.flatnonzero((trained > 0) & (tested == 0)).tolist():
        cause = ", as each shows only one part" * data.test_held_out
        names = some(data.class_names[label] for label in untested)
        yield f"These classes have no test images{cause}: {names}. Add images of other parts."
    if lost:
        yield f"No training image of {some(lost)} can be read. Replace them, or remove the class."
    if count := sum(copies.across_splits for copies in duplicates):
        yield (
            f"{count:,} training images have a duplicate among the test images. Remove one of each."
        )
    if count := sum(len(copies.labels) > 1 for copies in duplicates):
        yield f"{count:,} images have a duplicate under another label. Keep the right one of each."
    low, high = data.pixel_range or FULL_16_BITS
    ranges = np.concatenate([images.survey["range"] for images in (data.train, data.test)])
    if count := int(((ranges[:, 0] < low) | (ranges[:, 1] > high)).sum()):
        yield (
            f"{count:,} images have values outside {low:g} to {high:g}, which are clipped. See "
            "--pixel-range."
        )


def check_data(source: StrPath | Data) -> DataCheck:
    """Read every image once, and report the layout, classes, sizes, copies and unreadable files.

    `source` is whatever `load_data` takes. Raises `DensenasError` if the data cannot be found or
    understood.
    """
    data = load_data(source)
    sets, names = (data.train, data.test), data.class_names
    train, test = map(_readable, sets)
    sizes = Counter(
        f"{h}x{w}" for images in (train, test) for w, h in images.survey["size"].tolist()
    )
    counts = np.array([s.class_counts(len(names)) for s in sets])
    usable, duplicates = train.class_counts(len(names)), _duplicates(data)
    lost = [name for name, count in zip(names, usable, strict=True) if not count]
    deep = not np.isnan(train.survey["range"]).all()
    problem, seen = None, Seen.of(data.train)
    similar = int(seen.knows(data.test).sum())
    try:
        seen.new_among(data.test, "are trained on")
    except DensenasError as error:
        problem = str(error)
    if np.count_nonzero(usable) < min(2, len(names)) or not len(test):
        problem = (
            "Too few images can be read: training needs two classes, and a test image. Replace the "
            "unreadable files, or correct their paths."
        )
    return DataCheck(
        classes=len(names),
        train_images=len(data.train),
        test_images=len(data.test),
        test_held_out=data.test_held_out,
        counts=dict(zip(names, counts.T.tolist(), strict=True)),
        largest_class_percent=100 * counts[0].max() / counts[0].sum(),
        sizes=dict(sizes.most_common(_LISTED_SIZES)),
        distinct_sizes=len(sizes),
        grey_images=sum(int(images.survey["grey"].sum()) for images in (train, test)),
        unreadable=(*_unreadable(data.train), *_unreadable(data.test)),
        class_names=names,
        layout=(*data.layout, *[describe_range(data.pixel_range or FULL_16_BITS)] * deep),
        warnings=(*data.warnings, *_warnings(data, duplicates, lost, similar)),
        pixel_range=data.pixel_range,
        duplicate_groups=len(duplicates),
        duplicates=tuple(duplicates[:_LISTED_GROUPS]),
        problem=problem,
        similar_images=similar,
        test_groups=data.test.group_count,
        bad_labels=data.bad_labels,
        **together(train, test).census(names),
    )
