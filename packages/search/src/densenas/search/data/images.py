"""Labelled images, wherever they are kept."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from densenas.core.errors import DensenasError
from densenas.core.files import Record, added, what_changed
from densenas.search.data.decoding import UnreadableImageError
from densenas.search.data.stores import DIGEST, Digests, Indices, Store, digest

_PROBED_IMAGES = 64
HELD_OUT_FRACTION = 0.15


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
        part = Images(self.store, self.indices[positions], self.labels[positions])
        if "digests" in vars(self):
            vars(part)["digests"] = self.digests[positions]
        return part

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

    def hold_out(self, fraction: float) -> tuple["Images", "Images"]:
        """The rest, and about `fraction`. An image's own name or content decides its side.

        So it stays there when others come and go, unless that would empty its class or the part
        that is held out.
        """
        names = [self.store.name(index) for index in self.indices]
        keys = (
            self.digests
            if None in names
            else np.array(
                [digest(str(name).encode(errors="surrogateescape")) for name in names], DIGEST
            )
        )
        draws = keys.view(np.uint8).reshape(len(self), -1) @ 256.0 ** -np.arange(1, 7)
        highest = np.zeros(self.labels.max() + 1)
        np.maximum.at(highest, self.labels, draws)
        spare = draws < highest[self.labels]
        if not spare.any():
            raise DensenasError("There are too few images to hold some out. Add images.")
        held = spare & (draws <= max(fraction, draws[spare].min()))
        return self.take(np.flatnonzero(~held)), self.take(np.flatnonzero(held))

    @cached_property
    def digests(self) -> Digests:
        """Of each image's content."""
        return self.store.digests(self.indices)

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
        total = hashlib.sha256(self.labels.tobytes())
        for index in self.indices:
            total.update(self.store.identity(index))
        return total.hexdigest()[:16]


class DataRecord(Record):
    """What a run stores about its data.

    The first two fingerprints cover labels, and names or pixels. `content_fingerprint` covers the
    class names and what every image holds.
    """

    source: str | None
    classes: int
    train_images: int
    test_images: int
    test_held_out: bool
    train_fingerprint: str
    test_fingerprint: str
    content_fingerprint: str | None = added(None)

    def changes(self, now: "DataRecord") -> str:
        """Data that has moved is still the same data. An old record says less about it."""
        ignored = {"source"} if self.content_fingerprint else {"source", "content_fingerprint"}
        return what_changed(self.model_dump(exclude=ignored), now.model_dump(exclude=ignored))


@dataclass(frozen=True)
class Data:
    """`source` is what `load_data` takes to find it again."""

    train: Images
    test: Images
    class_names: tuple[str, ...]
    source: str | None = None
    test_held_out: bool = False
    # All images, if some of them were held out.
    unsplit: Images | None = field(default=None, repr=False)

    @classmethod
    def of(cls, train: Images, test: Images | None, class_names: Sequence[str]) -> "Data":
        """Without test images, the same ones are held out whatever a run's seed."""
        if len(np.unique(train.labels)) < 2:
            raise DensenasError("The training images must be of at least two classes. Add some.")
        if test is None or not len(test):
            return cls(*train.hold_out(HELD_OUT_FRACTION), tuple(class_names), None, True, train)
        return cls(train, test, tuple(class_names))

    def split_by_position(self) -> "Data":
        """As the first release held images out. Its runs and models must keep their split."""
        if self.unsplit is None:
            return self
        train, test = self.unsplit.split(HELD_OUT_FRACTION, 0)
        return replace(self, train=train, test=test)

    def split_as(self, records: Iterable[DataRecord]) -> "Data":
        """Split by position if that gives the training images of one of the `records`."""
        others = {r.train_fingerprint for r in records if r.test_held_out}
        if others and self.train.fingerprint not in others:
            old = self.split_by_position()
            return old if old.train.fingerprint in others else self
        return self

    def first_classes(self, count: int) -> "Data":
        train, test = (s.take(np.flatnonzero(s.labels < count)) for s in (self.train, self.test))
        return replace(
            self, train=train, test=test, class_names=self.class_names[:count], unsplit=None
        )

    def record(self) -> DataRecord:
        content = hashlib.sha256(json.dumps(self.class_names).encode())
        content.update(self.train.digests.tobytes() + self.test.digests.tobytes())
        return DataRecord(
            source=self.source,
            classes=len(self.class_names),
            train_images=len(self.train),
            test_images=len(self.test),
            test_held_out=self.test_held_out,
            train_fingerprint=self.train.fingerprint,
            test_fingerprint=self.test.fingerprint,
            content_fingerprint=content.hexdigest()[:16],
        )
