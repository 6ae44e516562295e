"""What readers share: from names, labels and splits to numbered classes."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from densenas.core.errors import DensenasError
from densenas.data.files.image_files import HEIC_SUFFIXES, INSTALL_HEIC, reads_heic
from densenas.data.files.stores import FileStore, Indices
from densenas.data.files.videos import FrameStore
from densenas.data.readers.groups import group_in_path, split_data
from densenas.data.readers.reader import Listing, Reader, merge_splits, some, visible
from densenas.data.readers.videos import with_frames
from densenas.data.sets.dataset import Data
from densenas.data.sets.images import Images

_NAMED, _NO_LABEL = 4, "no_label"


def say_what_validation_is(listing: Mapping[str, Sequence[object]], reader: Reader) -> None:
    if listing.get("val"):
        joins = "join the training images" if listing.get("test") else "serve as the test images"
        reader.layout.append(f"The validation images {joins}.")


def from_listing(
    root: Path, listing: Listing, reader: Reader, groups: Mapping[str, str] | None = None
) -> Data:
    """`groups` holds each image's cell in the column of groups."""
    say_what_validation_is(listing, reader)
    listing, frames = with_frames(root, _without_unlabelled(listing, reader), reader)
    splits = merge_splits(listing if reads_heic() else _without_heic(listing, reader))
    class_names, labels = number_classes(*splits, reader)
    names, pattern = [name for items in splits for name, _ in items], reader.settings.group_pattern
    files = {name: frame.file for name, frame in frames.items()}
    store = FrameStore(root, names, files) if frames else FileStore(root, names)

    def group_of(name: str) -> str:
        listed, own = frames[name][1:] if name in frames else (name, "")
        return (group_in_path(pattern, listed) if pattern else (groups or {}).get(listed)) or own

    images = Images.of(store, np.concatenate(labels))
    return split_data(images, len(splits[1]), class_names, [*map(group_of, names)], reader)


def _without_unlabelled(listing: Listing, reader: Reader) -> Listing:
    if reader.settings.exact_labels:
        return listing
    kept = {s: [item for item in items if item[1] != _NO_LABEL] for s, items in listing.items()}
    if count := sum(len(listing[split]) - len(kept[split]) for split in listing):
        reader.warnings.append(
            f"{count:,} images are left out, as '{_NO_LABEL}' is CVAT's name for those without a "
            "label. If it is a class of yours, give --exact-labels."
        )
    return kept


def _without_heic(listing: Listing, reader: Reader) -> Listing:
    kept, count = {}, 0
    for split, items in listing.items():
        kept[split] = [item for item in items if not item[0].lower().endswith(HEIC_SUFFIXES)]
        if lost := {label for _, label in items} - {label for _, label in kept[split]}:
            raise DensenasError(
                f"All {split} images of {some(sorted(lost))} are HEIC. {INSTALL_HEIC}"
            )
        count += len(items) - len(kept[split])
    if count:
        reader.warnings.append(f"{count:,} HEIC images are left out. {INSTALL_HEIC}")
    return kept


def one_spelling(counts: Counter[str], reader: Reader) -> dict[str, str]:
    """For each label, the plainest and then the commonest of those that look like it."""
    alike: dict[str, list[str]] = {}
    for label in sorted(counts, key=lambda s: (s.isprintable(), counts[s], s), reverse=True):
        # Single letters may well be classes in both cases.
        seen = visible(unicodedata.normalize("NFKC", label))
        key = seen.casefold().rstrip(".") if len(seen) > 1 else seen
        alike.setdefault(label if reader.settings.exact_labels else key, []).append(label)
    if merged := [" = ".join(map(repr, group)) for group in alike.values() if group[1:]]:
        more = f"; and {len(merged) - _NAMED} more" if merged[_NAMED:] else ""
        reader.warnings.append(
            f"Labels that look alike are taken as one class: {'; '.join(merged[:_NAMED])}{more}. "
            "Give --exact-labels to keep them apart."
        )
    return {label: group[0] for group in alike.values() for label in group}


def _warn_of_several_labels(names: Sequence[str], reader: Reader) -> None:
    known = {name.casefold() for name in names}

    def lists_several(name: str) -> bool:
        parts = re.findall(r"""[^;|,+&/\s\[\]'"]+""", name.casefold())
        return len(parts) > 1 and (";" in name or "|" in name or known.issuperset(parts))

    if several := [*filter(lists_several, names)]:
        reader.warnings.append(
            f"These labels seem to name several classes at once: {some(several)}. An image has one "
            "class, so each of them is taken for a class of its own. If that is not what you "
            "meant, give each image one label."
        )


def number_classes(
    train: Sequence[tuple[object, str]], test: Sequence[tuple[object, str]], reader: Reader
) -> tuple[list[str], list[Indices]]:
    """The class names in order, which is numeric if all are numbers, and each split's labels."""
    spelt = one_spelling(Counter(label for items in (train, test) for _, label in items), reader)
    names = sorted({spelt[label] for _, label in train})
    if all(name.isdecimal() for name in names):
        names.sort(key=int)
    _warn_of_several_labels(names, reader)
    numbers = {name: number for number, name in enumerate(names)}
    if unknown := sorted({spelt[label] for _, label in test} - numbers.keys()):
        raise DensenasError(
            f"The test images have classes that the training images lack: {unknown[:5]}. Correct "
            "their spelling, or add training images."
        )
    return names, [
        np.array([numbers[spelt[label]] for _, label in s], np.int64) for s in (train, test)
    ]
