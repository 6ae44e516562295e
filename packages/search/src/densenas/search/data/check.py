"""Reading every image once, before hours are spent on them."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from densenas.core.storage.records import Record
from densenas.core.storage.writing import StrPath
from densenas.search.data.dataset import Data
from densenas.search.data.decoding import UnreadableImageError
from densenas.search.data.depth import FULL_16_BITS, describe_range
from densenas.search.data.images import Images, count_similar
from densenas.search.data.loading import load_data
from densenas.search.data.readers.reader import some
from densenas.search.data.similarity import twins_warning

_LISTED_SIZES, _LISTED_GROUPS, _LISTED_COPIES = 10, 1000, 10


class Copies(Record):
    """One picture that the data holds several times. `images` names the first ten."""

    images: tuple[str, ...]
    exact: bool
    across_splits: bool
    labels: tuple[str, ...]


class DataCheck(Record):
    """`counts` is each class's training and test images. `sizes` are the commonest, as HxW.

    `duplicates` holds up to 1,000 groups, the harmful ones first. `problem` says why the data
    cannot be trained on. `similar_images` counts the test images with a near twin in training.
    `test_groups` counts the test images' groups: those that were named, or else those of twins.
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


def _readable(images: Images) -> Images:
    return images.where(images.survey["size"][:, 0] > 0)


def _unreadable(images: Images) -> Iterator[str]:
    for index in images.indices[images.survey["size"][:, 0] == 0]:
        try:
            images.store.open(index)
        except UnreadableImageError as error:
            yield str(error)


def _duplicates(data: Data) -> list[Copies]:
    train, test, groups = data.train, data.test, data.copies
    readable = np.concatenate([images.survey["size"][:, 0] > 0 for images in (train, test)])
    repeated = np.flatnonzero(readable & (np.bincount(groups)[groups] > 1))
    members: dict[int, list[tuple[Images, int]]] = {}
    for at in repeated.tolist():
        members.setdefault(groups[at], []).append(
            (train, at) if at < len(train) else (test, at - len(train))
        )
    found = [
        Copies(
            images=tuple(
                s.store.title(s.indices[at])
                for s, at in (group[: _LISTED_COPIES - 1] + group[_LISTED_COPIES - 1 :][-1:])
            ),
            exact=len({s.digests[at] for s, at in group}) == 1,
            across_splits=group[0][0] is not group[-1][0],
            labels=tuple(sorted({data.class_names[s.labels[at]] for s, at in group})),
        )
        for group in members.values()
    ]
    return sorted(found, key=lambda copies: (not copies.across_splits, len(copies.labels) == 1))


def _warnings(data: Data, duplicates: list[Copies], lost: list[str], similar: int) -> Iterator[str]:
    counts = similar, len(data.test), data.test.group_count
    if data.test.named_groups is None and (twins := twins_warning(*counts, data.test_held_out)):
        yield twins
    if lost:
        yield f"No training image of {some(lost)} can be read. Replace them, or remove the class."
    if count := sum(copies.across_splits for copies in duplicates):
        yield (
            f"{count:,} training images have a duplicate among the test images, which makes the "
            "accuracy too high. Remove one of each."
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
    """Read every image once.

    Args:
        source: The images, or what `load_data` takes.

    Returns:
        How the layout was read, the classes, counts and sizes, the copies and the unreadable files.

    Raises:
        DensenasError: The data cannot be found or understood.
    """
    data = load_data(source)
    sets, names = (data.train, data.test), data.class_names
    train, test = map(_readable, sets)
    sizes = Counter(
        f"{h}x{w}" for images in (train, test) for w, h in images.survey["size"].tolist()
    )
    counts = np.array([np.bincount(s.labels, minlength=len(names)) for s in sets])
    usable, duplicates = np.bincount(train.labels, minlength=len(names)), _duplicates(data)
    lost = [name for name, count in zip(names, usable, strict=True) if not count]
    deep = not np.isnan(train.survey["range"]).all()
    problem, similar = None, count_similar(data.test, data.train)
    if np.count_nonzero(usable) < 2 or not len(test):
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
    )
