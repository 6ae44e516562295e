"""Folders of images, one for each class, with or without `train`, `val` and `test` above them."""

import os
from pathlib import Path

from densenas.core.errors import DensenasError
from densenas.core.progress import log
from densenas.search.data.images import Data
from densenas.search.data.readers.listing import SPLITS, composed, from_listing

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff"),
    *(".webp", ".avif", ".ppm", ".pgm"),
)
_LITTER = (".", "__MACOSX", "@eaDir")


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
