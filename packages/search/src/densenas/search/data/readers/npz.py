"""Arrays of images in an `.npz` file, as MedMNIST keeps them."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from densenas.core.errors import DensenasError
from densenas.search.data.dataset import Data
from densenas.search.data.images import Images
from densenas.search.data.readers.listing import number_classes
from densenas.search.data.readers.reader import Reader
from densenas.search.data.readers.splits import merge_splits
from densenas.search.data.stores import ArrayStore, Pixels


def _arrays(path: Path, stored: Any, split: str) -> list[tuple[Pixels, list[str]]]:
    if f"{split}_images" not in stored and split != "train":
        return []
    if not {f"{split}_images", f"{split}_labels"} <= stored.keys():
        raise DensenasError(
            f"{path} holds {list(stored)}. It needs {split}_images and {split}_labels."
        )
    pixels, labels = stored[f"{split}_images"], stored[f"{split}_labels"]
    pixels = pixels[..., None] if pixels.ndim == 3 else pixels
    if pixels.dtype != np.uint8 or pixels.ndim != 4 or pixels.shape[-1] not in (1, 3):
        raise DensenasError(
            f"{split}_images in {path} is {pixels.dtype} {pixels.shape}. Save 2D images as uint8 "
            "[N, height, width] or [N, height, width, 3]."
        )
    if labels.size != len(pixels):
        raise DensenasError(
            f"{split}_labels in {path} has the shape {labels.shape}. Give one class for each of "
            f"the {len(pixels)} images."
        )
    return [(pixels, [str(label) for label in labels.ravel().tolist()])]


def read_npz(path: Path, reader: Reader) -> Data:
    try:
        with np.load(path, allow_pickle=False) as stored:
            splits = merge_splits({s: _arrays(path, stored, s) for s in ("train", "val", "test")})
        stores = [ArrayStore(np.concatenate([p for p, _ in parts])) for parts in splits if parts]
    except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise DensenasError(
            f"{path} is truncated, or holds more than plain arrays of one image size "
            f"({type(error).__name__}). Save it again with numpy.savez."
        ) from None
    train, test = ([(0, name) for _, names in parts for name in names] for parts in splits)
    class_names, labels = number_classes(train, test, reader)
    sets = [Images.of(store, numbers) for store, numbers in zip(stores, labels, strict=False)]
    return Data.of(sets[0], sets[1] if test else None, class_names)
