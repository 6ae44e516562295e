"""Labelled images, wherever they are kept."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from densenas.core.errors import DensenasError
from densenas.core.files import Record, added, what_changed
from densenas.search.data.copies import copy_groups, exact_groups
from densenas.search.data.decoding import UnreadableImageError
from densenas.search.data.depth import FULL_16_BITS, PixelRange, range_for
from densenas.search.data.reading import ReadingSettings
from densenas.search.data.stores import DIGEST, Digests, Indices, Store, digest
from densenas.search.data.survey import Survey, survey

_PROBED_IMAGES = 64
HELD_OUT_FRACTION = 0.15


def _highest_of(groups: Indices, values: NDArray[np.generic]) -> NDArray[np.float64]:
    """For each item, the highest value in its group."""
    highest = np.zeros(groups.max() + 1)
    np.maximum.at(highest, groups, values)
    return highest[groups]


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
        for name in vars(self).keys() & {"digests", "survey", "groups"}:
            vars(part)[name] = vars(self)[name][positions]
        return part

    def _parted(self, held: NDArray[np.bool_]) -> tuple["Images", "Images"]:
        if not held.any():
            raise DensenasError(
                "There are too few different images to hold some out. Add images that are not "
                "copies."
            )
        return self.take(np.flatnonzero(~held)), self.take(np.flatnonzero(held))

    def split(
        self, fraction: float, seed: int, by_copies: bool = False
    ) -> tuple["Images", "Images"]:
        """The rest, and `fraction` of each class. A class's last image stays in the rest.

        With `by_copies`, an image's copies go where it does.
        """
        groups = self.groups if by_copies else np.arange(len(self))
        shuffled = np.random.default_rng(seed).permutation(len(self))
        shuffled = shuffled[np.isin(shuffled, np.unique(groups, return_index=True)[1])]
        by_class = shuffled[np.argsort(self.labels[shuffled], kind="stable")]
        held = np.zeros(len(self), bool)
        for members in np.split(by_class, np.bincount(self.labels[shuffled]).cumsum()[:-1]):
            held[members[: min(max(1, round(fraction * len(members))), len(members) - 1)]] = True
        return self._parted(np.isin(groups, groups[held]))

    def hold_out(self, fraction: float, salt: bytes = b"") -> tuple["Images", "Images"]:
        """The rest, and about `fraction`. An image's own name or content decides its side.

        So it stays there when others come and go, unless that would empty its class or the part
        that is held out. Copies stay together, and are held out only if each of them would be.
        """
        names = [self.store.name(index) for index in self.indices]
        keys = (
            self.digests.tolist()
            if None in names
            else [str(name).encode(errors="surrogateescape") for name in names]
        )
        hashes = np.array([digest(salt + key) for key in keys], DIGEST)
        draws = hashes.view(np.uint8).reshape(len(self), -1) @ 256.0 ** -np.arange(1, 7)
        draws = _highest_of(self.groups, draws)
        if np.mean(draws <= fraction) < fraction / 2:
            # Most images have copies. The highest of n draws, to the power n, is uniform again.
            distinct = np.bincount(
                self.groups[np.unique(hashes, return_index=True)[1]],
                minlength=self.groups.max() + 1,
            )
            draws **= distinct[self.groups]
        spare = _highest_of(self.groups, draws == _highest_of(self.labels, draws)) == 0
        return self._parted(spare & (draws <= max(fraction, draws[spare].min(initial=1))))

    @cached_property
    def digests(self) -> Digests:
        """Of each image's content."""
        return self.store.digests(self.indices)

    @cached_property
    def survey(self) -> Survey:
        return survey(self.store, self.indices, self.digests)

    @cached_property
    def groups(self) -> Indices:
        """A number for each image, which its copies share."""
        return _groups(self)

    def probe(
        self,
        count: int = _PROBED_IMAGES,
        at_least_px: int | None = None,
        pixel_range: PixelRange | None = None,
    ) -> Iterator[Image.Image]:
        """Up to `count` readable images, evenly spaced."""
        readable = 0
        for index in self.indices[:: -(-len(self) // count)]:
            try:
                yield self.store.open(index, at_least_px, pixel_range)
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


def _groups(*sets: Images) -> Indices:
    """Images in an array have one size, so only exact copies are looked for among those."""
    if sets[0].store.encoded:
        return copy_groups(np.concatenate([images.survey for images in sets]))
    return exact_groups(np.concatenate([images.digests for images in sets]))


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
    reading: ReadingSettings = added(ReadingSettings())
    pixel_range: tuple[float, float] | None = added(None)

    def changes(self, now: "DataRecord") -> str:
        """Data that has moved is still the same data. An old record says less about it."""
        ignored = {
            "source",
            "reading",
            *([] if self.content_fingerprint else ["content_fingerprint"]),
        }
        return what_changed(self.model_dump(exclude=ignored), now.model_dump(exclude=ignored))


@dataclass(frozen=True)
class Data:
    """`source` and `reading` are what `load_data` takes to find it again.

    `layout` says how it was read, and `warnings` what was left out or may be misunderstood.
    """

    train: Images
    test: Images
    class_names: tuple[str, ...]
    source: str | None = None
    test_held_out: bool = False
    # All images, if some of them were held out.
    unsplit: Images | None = field(default=None, repr=False)
    reading: ReadingSettings = field(default_factory=ReadingSettings)
    layout: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @classmethod
    def of(cls, train: Images, test: Images | None, class_names: Sequence[str]) -> "Data":
        """Without test images, the same ones are held out whatever a run's seed."""
        if len(np.unique(train.labels)) < 2:
            raise DensenasError("The training images must be of at least two classes. Add some.")
        if test is None or not len(test):
            return cls(*train.hold_out(HELD_OUT_FRACTION), tuple(class_names), None, True, train)
        return cls(train, test, tuple(class_names))

    @cached_property
    def groups(self) -> Indices:
        """For the training and then the test images, a number that copies share."""
        return _groups(self.train, self.test)

    @property
    def pixel_range(self) -> PixelRange | None:
        """As it was given, or as the training images suggest. None stands for all 16 bits."""
        found = self.reading.pixel_range
        if found is None and self.train.store.encoded:
            found = range_for(self.train.survey["range"])
        return None if found == FULL_16_BITS else found

    def split_by_position(self) -> "Data":
        """As the first release held images out. Its runs and models must keep their split."""
        if self.unsplit is None:
            return self
        train, test = self.unsplit.split(HELD_OUT_FRACTION, 0)
        return replace(self, train=train, test=test)

    def split_as(self, records: Sequence[DataRecord]) -> "Data":
        """Split and scaled as in the record that has these training images, if one does."""
        data, known = self, {record.train_fingerprint: record for record in reversed(records)}
        if any(r.test_held_out for r in records) and self.train.fingerprint not in known:
            old = self.split_by_position()
            data = old if old.train.fingerprint in known else self
        same = known.get(data.train.fingerprint)
        if same and not data.reading.pixel_range and same.pixel_range != data.pixel_range:
            stored = same.pixel_range or FULL_16_BITS
            return replace(data, reading=data.reading.replace(pixel_range=stored))
        return data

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
            reading=self.reading,
            pixel_range=self.pixel_range,
        )
