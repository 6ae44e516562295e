"""Where images are kept: in an array, or in files."""

import hashlib
import os
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from densenas.core.progress import Progress
from densenas.data.files.depth import PixelRange
from densenas.data.files.image_files import decode

Pixels = NDArray[np.uint8]
Indices = NDArray[np.int64]
# Among a million training images, one test image in 280 million is taken for one of them.
DIGEST = np.dtype("S6")
Digests = NDArray[np.bytes_]
_CHUNK_FILES = 256


def digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[: DIGEST.itemsize]


class Store(ABC):
    """Images by number. Those that are `encoded` are slow to open, and always open the same."""

    encoded = False
    # The whole frames that are kept once they are decoded, with the range that each was scaled by.
    kept: "dict[int, tuple[PixelRange | None, Image.Image] | None] | None" = None

    @abstractmethod
    def open(
        self, index: int, at_least_px: int | None = None, pixel_range: PixelRange | None = None
    ) -> Image.Image:
        """An upright grey or RGB image, perhaps reduced to no less than `at_least_px` a side."""

    def frame(self, index: int, pixel_range: PixelRange | None) -> Image.Image:
        """With all its pixels. It may be shared, so it must not be changed."""
        if self.kept is None or index not in self.kept:
            return self.open(index, None, pixel_range)
        if (found := self.kept[index]) is None or found[0] != pixel_range:
            found = self.kept[index] = pixel_range, self.open(index, None, pixel_range)
        return found[1]

    @abstractmethod
    def identity(self, index: int) -> bytes:
        """A name or the content, whichever is at hand. Stored fingerprints depend on it."""

    def content(self, index: int) -> bytes:
        """The pixels, or the file that encodes them."""
        return self.identity(index)

    def name(self, index: int) -> str | None:
        """What the image is called, if anything, in a form that survives a change of format."""
        return None

    def title(self, index: int) -> str:
        """What a person finds the image by."""
        return f"image {index}"

    def own_title(self, index: int) -> str:
        """Its title within its own set, where several were joined."""
        return self.title(index)

    def digests(self, indices: Indices) -> Digests:
        return np.array([digest(self.content(index)) for index in indices], DIGEST)


@dataclass(frozen=True)
class ArrayStore(Store):
    pixels: Pixels  # [image, height, width, 1 or 3]

    def open(
        self, index: int, at_least_px: int | None = None, pixel_range: PixelRange | None = None
    ) -> Image.Image:
        values = self.pixels[index]
        return Image.fromarray(values[..., 0] if values.shape[-1] == 1 else values)

    def identity(self, index: int) -> bytes:
        return bytes(self.pixels[index].tobytes())


class FileStore(Store):
    encoded = True

    def __init__(self, root: Path, names: Sequence[str]) -> None:
        self.root = root
        # One buffer: workers would each copy a list of strings by merely reading it.
        encoded = [name.encode(errors="surrogateescape") for name in names]
        self._names = b"".join(encoded)
        self._starts = np.cumsum([0, *map(len, encoded)])

    def open(
        self, index: int, at_least_px: int | None = None, pixel_range: PixelRange | None = None
    ) -> Image.Image:
        path = self._path(index)
        return decode(path, str(path), at_least_px, pixel_range)

    def identity(self, index: int) -> bytes:
        return self._names[self._starts[index] : self._starts[index + 1]]

    def title(self, index: int) -> str:
        return self.identity(index).decode(errors="replace")

    def _path(self, index: int) -> Path:
        return self.root / self.identity(index).decode(errors="surrogateescape")

    def content(self, index: int) -> bytes:
        try:
            with self._path(index).open("rb") as stream:
                return hashlib.file_digest(stream, "sha256").digest()
        except OSError:
            return self.identity(index)  # It is named when it is decoded.

    def name(self, index: int) -> str:
        stem = os.path.splitext(self.identity(index).decode(errors="surrogateescape"))[0]  # noqa: PTH122
        return unicodedata.normalize("NFC", stem)

    def digests(self, indices: Indices) -> Digests:
        chunks, parts = np.array_split(indices, 1 + len(indices) // _CHUNK_FILES), []
        with (
            ThreadPoolExecutor(4) as pool,
            Progress("Reading images", len(indices), "files") as bar,
        ):
            for part in pool.map(super().digests, chunks):
                parts.append(part)
                bar.update(len(part))
        return np.concatenate(parts)
