"""What readers share: from names, labels and splits to numbered classes."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from densenas.core.errors import DensenasError
from densenas.search.data.decoding import HEIC_SUFFIXES, INSTALL_HEIC, reads_heic
from densenas.search.data.images import Data, Images
from densenas.search.data.readers.splits import merge_splits
from densenas.search.data.reading import ReadingSettings
from densenas.search.data.stores import FileStore, Indices

# Each split's images, as (name in the store, class name).
Listing = dict[str, list[tuple[str, str]]]
_NAMED = 4


@dataclass
class Reader:
    """The settings of one reading, and what it has to say. See `Data`."""

    settings: ReadingSettings
    layout: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def some(names: Iterable[object]) -> str:
    """The first few, for a message."""
    listed = [f"'{name}'" for name in names]
    more = f" and {len(listed) - _NAMED:,} more" if len(listed) > _NAMED else ""
    return ", ".join(listed[:_NAMED]) + more


def composed(name: str) -> str:
    """macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name)


def visible(text: str) -> str:
    """Without spaces, control characters and the marks that choose a character's style."""
    return "".join(
        c
        for c in text
        if unicodedata.category(c) not in ("Cc", "Cf", "Zs", "Zl", "Zp") and c != "\ufe0f"
    )


def from_listing(root: Path, listing: Listing, reader: Reader) -> Data:
    if listing.get("val"):
        joins = "join the training images" if listing.get("test") else "serve as the test images"
        reader.layout.append(f"The validation images {joins}.")
    splits = merge_splits(listing if reads_heic() else _without_heic(listing, reader))
    class_names, labels = number_classes(*splits, reader)
    train, test = (
        Images.of(FileStore(root, [name for name, _ in items]), numbers)
        for items, numbers in zip(splits, labels, strict=True)
    )
    return Data.of(train, test, class_names)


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


def _one_spelling(counts: Counter[str], reader: Reader) -> dict[str, str]:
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


def number_classes(
    train: Sequence[tuple[object, str]], test: Sequence[tuple[object, str]], reader: Reader
) -> tuple[list[str], list[Indices]]:
    """The class names in order, which is numeric if all are numbers, and each split's labels."""
    spelt = _one_spelling(Counter(label for items in (train, test) for _, label in items), reader)
    names = sorted({spelt[label] for _, label in train})
    if all(name.isdecimal() for name in names):
        names.sort(key=int)
    numbers = {name: number for number, name in enumerate(names)}
    if unknown := sorted({spelt[label] for _, label in test} - numbers.keys()):
        raise DensenasError(
            f"The test images have classes that the training images lack: {unknown[:5]}. Correct "
            "their spelling, or add training images."
        )
    return names, [
        np.array([numbers[spelt[label]] for _, label in s], np.int64) for s in (train, test)
    ]
