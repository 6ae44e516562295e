"""Arrays of images in an `.npz` file, as MedMNIST keeps them."""

import io
import math
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from densenas.core.errors import DensenasError
from densenas.data.files.stores import ArrayStore
from densenas.data.readers.compressed import check_size, unpacked
from densenas.data.readers.listing import number_classes
from densenas.data.readers.reader import Reader, merge_splits
from densenas.data.sets.dataset import Data
from densenas.data.sets.images import Images


@dataclass
class _Array:
    """One in the archive, with its stream at its first value."""

    stream: IO[bytes]
    shape: tuple[int, ...]
    by_columns: bool
    dtype: np.dtype[Any]

    @classmethod
    def open(cls, archive: zipfile.ZipFile, name: str, path: Path) -> "_Array":
        stream = archive.open(f"{name}.npy")
        first = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
        found = cls(stream, *read_header(stream))
        check_size(path, found.size_bytes, max(found.shape[:1], default=0))
        return found

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def values(self) -> NDArray[Any]:
        flat = unpacked([(self.stream, self.size_bytes)]).view(self.dtype)
        return flat.reshape(self.shape, order="F" if self.by_columns else "C")


def _arrays(path: Path, archive: zipfile.ZipFile, split: str) -> list[tuple[_Array, list[str]]]:
    names = [name.removesuffix(".npy") for name in archive.namelist()]
    if f"{split}_images" not in names and split != "train":
        return []
    if not {f"{split}_images", f"{split}_labels"} <= {*names}:
        raise DensenasError(f"{path} holds {names}. It needs {split}_images and {split}_labels.")
    pixels = _Array.open(archive, f"{split}_images", path)
    labels = _Array.open(archive, f"{split}_labels", path)
    are_images = len(pixels.shape) >= 3 and pixels.shape[3:] in ((), (1,), (3,))
    if pixels.dtype != np.uint8 or not are_images:
        raise DensenasError(
            f"{split}_images in {path} is {pixels.dtype} {pixels.shape}. Save 2D images as uint8 "
            "[N, height, width] or [N, height, width, 3]."
        )
    if math.prod(labels.shape) != pixels.shape[0]:
        raise DensenasError(
            f"{split}_labels in {path} has the shape {labels.shape}. Give one class for each of "
            f"the {pixels.shape[0]} images."
        )
    return [(pixels, [str(label) for label in labels.values().ravel().tolist()])]


def _store(parts: list[_Array]) -> ArrayStore:
    [size] = {(*part.shape[1:], 1)[:3] for part in parts}
    streams = (io.BytesIO(p.values().tobytes()) if p.by_columns else p.stream for p in parts)
    flat = unpacked([(stream, p.size_bytes) for stream, p in zip(streams, parts, strict=True)])
    return ArrayStore(flat.reshape(-1, *size))


def read_npz(path: Path, reader: Reader) -> Data:
    try:
        with zipfile.ZipFile(path) as archive:
            splits = merge_splits({s: _arrays(path, archive, s) for s in ("train", "val", "test")})
            stores = [_store([pixels for pixels, _ in parts]) for parts in splits if parts]
    except (KeyError, ValueError, EOFError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise DensenasError(
            f"{path} is truncated, or holds more than plain arrays of one image size "
            f"({type(error).__name__}). Save it again with numpy.savez."
        ) from None
    train, test = ([(0, name) for _, names in parts for name in names] for parts in splits)
    class_names, labels = number_classes(train, test, reader)
    sets = [Images.of(store, numbers) for store, numbers in zip(stores, labels, strict=False)]
    return Data.of(sets[0], sets[1] if test else None, class_names)
