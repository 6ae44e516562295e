"""What readers share: from names, labels and splits to numbered classes."""

import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from densenas.core.errors import DensenasError
from densenas.search.data.images import Data, Images
from densenas.search.data.stores import FileStore, Indices

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
T = TypeVar("T")
# Each split's images, as (name in the store, class name).
Listing = dict[str, list[tuple[str, str]]]


def composed(name: str) -> str:
    """macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name)


def from_listing(root: Path, listing: Listing) -> Data:
    splits = merge_splits(listing)
    class_names, labels = number_classes(*splits)
    train, test = (
        Images.of(FileStore(root, [name for name, _ in items]), numbers)
        for items, numbers in zip(splits, labels, strict=True)
    )
    return Data.of(train, test, class_names)


def merge_splits(listing: Mapping[str, list[T]]) -> tuple[list[T], list[T]]:
    """A lone `val` is test data, as in ImageNet. Beside `test`, it joins the training images."""
    train, val, test = (listing.get(split, []) for split in ("train", "val", "test"))
    return (train + val, test) if test else (train, val)


def number_classes(
    train: Sequence[tuple[object, str]], test: Sequence[tuple[object, str]]
) -> tuple[list[str], list[Indices]]:
    """The class names in order, which is numeric if all are numbers, and each split's labels."""
    names = sorted({label for _, label in train})
    if all(name.isdecimal() for name in names):
        names.sort(key=int)
    numbers = {name: number for number, name in enumerate(names)}
    if unknown := sorted({label for _, label in test} - numbers.keys()):
        raise DensenasError(
            f"The test images have classes that the training images lack: {unknown[:5]}. Correct "
            "their spelling, or add training images."
        )
    return names, [np.array([numbers[label] for _, label in s], np.int64) for s in (train, test)]
