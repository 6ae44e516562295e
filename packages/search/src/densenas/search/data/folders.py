"""Folders of images, one for each class, with or without `train`, `val` and `test` above them."""

import os
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from densenas.core.errors import DensenasError
from densenas.core.progress import log
from densenas.search.data.images import Data, FileStore, Images, Indices

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff"),
    *(".webp", ".avif", ".ppm", ".pgm"),
)
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
T = TypeVar("T")
_LITTER = (".", "__MACOSX", "@eaDir")
# Each split's images, as (name in the store, class name).
Listing = dict[str, list[tuple[str, str]]]


def composed(name: str) -> str:
    """macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name)


def _subfolders(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if not p.name.startswith(_LITTER) and p.is_dir())


def _list_classes(root: Path, folder: Path) -> list[tuple[str, str]]:
    found = []
    for class_folder in _subfolders(folder):
        label = composed(class_folder.name)
        for parent, children, names in os.walk(class_folder):
            children[:] = [name for name in children if not name.startswith(_LITTER)]
            prefix = Path(parent).relative_to(root).as_posix()
            found += [
                (f"{prefix}/{name}", label)
                for name in names
                if name.lower().endswith(IMAGE_SUFFIXES) and not name.startswith(".")
            ]
    return sorted(found, key=lambda item: composed(item[0]))


def read_folders(root: Path) -> Data:
    splits = {SPLITS[p.name.lower()]: p for p in _subfolders(root) if p.name.lower() in SPLITS}
    if "train" not in splits or not _subfolders(splits["train"]):
        splits = {"train": root}  # A folder named train may hold pictures of trains.
    listing = {split: _list_classes(root, folder) for split, folder in splits.items()}
    if not listing["train"]:
        raise DensenasError(
            f"{splits['train']} holds no class folders with images. Put each class's images "
            f"({', '.join(IMAGE_SUFFIXES)}) in a folder named after it, or name a CSV file."
        )
    for split in [split for split, items in listing.items() if not items]:
        log.warning("%s holds no class folders with images, and is left out.", splits[split])
    return from_listing(root, listing)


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
