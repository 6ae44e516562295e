"""Labelled images, wherever they are kept."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from densenas.core.errors import DensenasError
from densenas.core.files import Record
from densenas.search.data.decoding import UnreadableImageError, decode

Indices = NDArray[np.int64]
Pixels = NDArray[np.uint8]
_PROBED_IMAGES = 64
HELD_OUT_FRACTION = 0.15


class Store(ABC):
    """Images by number."""

    @abstractmethod
    def open(self, index: int, at_least_px: int | None = None) -> Image.Image:
        """An upright grey or RGB image, perhaps reduced to no less than `at_least_px` a side."""

    @abstractmethod
    def identity(self, index: int) -> bytes:
        """What tells this image from others, without decoding it."""


@dataclass(frozen=True)
class ArrayStore(Store):
    pixels: Pixels  # [image, height, width, 1 or 3]

    def open(self, index: int, at_least_px: int | None = None) -> Image.Image:
        values = self.pixels[index]
        return Image.fromarray(values[..., 0] if values.shape[-1] == 1 else values)

    def identity(self, index: int) -> bytes:
        return bytes(self.pixels[index].tobytes())


class FileStore(Store):
    def __init__(self, root: Path, names: Sequence[str]) -> None:
        self.root = root
        # One buffer: workers would each copy a list of strings by merely reading it.
        encoded = [name.encode(errors="surrogateescape") for name in names]
        self._names = b"".join(encoded)
        self._starts = np.cumsum([0, *map(len, encoded)])

    def open(self, index: int, at_least_px: int | None = None) -> Image.Image:
        path = self.root / self.identity(index).decode(errors="surrogateescape")
        return decode(path, str(path), at_least_px)

    def identity(self, index: int) -> bytes:
        return self._names[self._starts[index] : self._starts[index + 1]]


@dataclass(frozen=True)
class Images:
    """Some of a store's images, and their labels."""

    store: Store
    indices: Indices
    labels: Indices

    @classmethod
    def of(cls, store: Store, labels: Sequence[int] | NDArray[np.integer]) -> "Images":
        return cls(store, np.arange(len(labels)), np.asarray(labels, np.int64))

    def __len__(self) -> int:
        return len(self.indices)

    def take(self, positions: Indices) -> "Images":
        return Images(self.store, self.indices[positions], self.labels[positions])

    def split(self, fraction: float, seed: int) -> tuple["Images", "Images"]:
        """The rest, and `fraction` of each class. A class's last image stays in the rest."""
        shuffled = np.random.default_rng(seed).permutation(len(self))
        by_class = shuffled[np.argsort(self.labels[shuffled], kind="stable")]
        held = np.zeros(len(self), bool)
        for members in np.split(by_class, np.bincount(self.labels).cumsum()[:-1]):
            held[members[: min(max(1, round(fraction * len(members))), len(members) - 1)]] = True
        if not held.any():
            raise DensenasError("There are too few images to hold some out. Add images.")
        return self.take(np.flatnonzero(~held)), self.take(np.flatnonzero(held))

    def probe(
        self, count: int = _PROBED_IMAGES, at_least_px: int | None = None
    ) -> Iterator[Image.Image]:
        """Up to `count` readable images, evenly spaced."""
        readable = 0
        for index in self.indices[:: -(-len(self) // count)]:
            try:
                yield self.store.open(index, at_least_px)
                readable += 1
            except UnreadableImageError as error:
                last = error
        if not readable:
            raise DensenasError(f"None of the images tried can be read. The last: {last}")

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.labels.tobytes())
        for index in self.indices:
            digest.update(self.store.identity(index))
        return digest.hexdigest()[:16]


class DataRecord(Record):
    """What a run stores about its data. The fingerprints cover labels and names or pixels."""

    source: str | None
    classes: int
    train_images: int
    test_images: int
    test_held_out: bool
    train_fingerprint: str
    test_fingerprint: str


@dataclass(frozen=True)
class Data:
    """`source` is what `load_data` takes to find it again."""

    train: Images
    test: Images
    class_names: tuple[str, ...]
    source: str | None = None
    test_held_out: bool = False

    @classmethod
    def of(cls, train: Images, test: Images | None, class_names: Sequence[str]) -> "Data":
        """Without test images, the same ones are held out whatever a run's seed."""
        if len(np.unique(train.labels)) < 2:
            raise DensenasError("The training images must be of at least two classes. Add some.")
        if test is None or not len(test):
            return cls(*train.split(HELD_OUT_FRACTION, 0), tuple(class_names), test_held_out=True)
        return cls(train, test, tuple(class_names))

    def first_classes(self, count: int) -> "Data":
        train, test = (s.take(np.flatnonzero(s.labels < count)) for s in (self.train, self.test))
        return replace(self, train=train, test=test, class_names=self.class_names[:count])

    def record(self) -> DataRecord:
        return DataRecord(
            source=self.source,
            classes=len(self.class_names),
            train_images=len(self.train),
            test_images=len(self.test),
            test_held_out=self.test_held_out,
            train_fingerprint=self.train.fingerprint,
            test_fingerprint=self.test.fingerprint,
        )
