"""Training and test images, and what a run stores about them."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image

from densenas.core.storage.records import Record, added, what_changed
from densenas.data.files.depth import FULL_16_BITS, PixelRange, range_for
from densenas.data.files.stores import Digests, Indices, Store
from densenas.data.sets.images import Images
from densenas.data.sets.leakage import lone_groups
from densenas.data.sets.settings import ReadingSettings

HELD_OUT_FRACTION = 0.15
_EARLIER = " (earlier)"


@dataclass
class _Interleaved(Store):
    """Even numbers are the first store's, and odd ones the second's."""

    stores: tuple[Store, Store]
    encoded: bool
    # It follows the second store's titles, which may be the same as the first's.
    mark: str = ""

    def open(
        self, index: int, at_least_px: int | None = None, pixel_range: PixelRange | None = None
    ) -> Image.Image:
        return self.stores[index % 2].open(index // 2, at_least_px, pixel_range)

    def identity(self, index: int) -> bytes:
        return self.stores[index % 2].identity(index // 2)

    def content(self, index: int) -> bytes:
        return self.stores[index % 2].content(index // 2)

    def name(self, index: int) -> str | None:
        return self.stores[index % 2].name(index // 2)

    def title(self, index: int) -> str:
        return self.stores[index % 2].title(index // 2) + self.mark * (index % 2)

    def own_title(self, index: int) -> str:
        return self.stores[index % 2].own_title(index // 2)


def _end_to_end(sets: Sequence[Images], groups: Sequence[Digests | None]) -> Digests | None:
    if all(own is None for own in groups):
        return None
    pairs = zip(sets, groups, strict=True)
    return np.concatenate([lone_groups(images) if own is None else own for images, own in pairs])


def together(first: Images, second: Images, mark: str = "") -> Images:
    """Their classes must have the same numbers."""
    joined = Images(
        _Interleaved(
            (first.store, second.store), first.store.encoded and second.store.encoded, mark
        ),
        np.concatenate([2 * first.indices, 2 * second.indices + 1]),
        np.concatenate([first.labels, second.labels]),
        _end_to_end((first, second), (first.named_groups, second.named_groups)),
        _end_to_end((first, second), (first.originals, second.originals)),
    )
    return first.beside(second, joined)


def _spelling(name: str) -> str:
    """Single letters may well be classes in both cases."""
    plain = re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name))
    return plain.casefold() if len(plain) > 1 else plain


def _unmarked(record: dict[str, Any]) -> dict[str, Any]:
    """The fingerprints say as much, and earlier releases stored no marks."""
    earlier = {"earlier": _unmarked(record["earlier"])} if "earlier" in record else {}
    return {key: value for key, value in record.items() if key != "held_out"} | earlier


class DataRecord(Record):
    """What a run stores about its data.

    The first two fingerprints cover labels, and names or pixels. `content_fingerprint` covers the
    class names, what every image holds, and any groups that the user named. `by_groups` and
    `grouping` name the rules of its splits, and `readers` those by which it was read. `earlier` is
    the data of the run that was fine-tuned. All of it was trained on if `keeps_earlier`, and
    otherwise only the classes that this data lacks. `held_out` marks the test images among all, if
    they were drawn here. `added_labels` is the folder of those that a model made for further
    training images.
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
    by_groups: bool = added(False)
    named_groups: int | None = added(None)
    grouping: int = added(1)
    earlier: "DataRecord | None" = added(None)
    keeps_earlier: bool = added(False)
    readers: int = added(1)
    held_out: str | None = added(None)
    labelled_by: str | None = added(None)
    added_labels: str | None = added(None)

    def in_run(self, labels: Path) -> "DataRecord":
        """`labels` is where the run keeps those that it made. They move with it."""
        paths = {"source": self.source, "added_labels": self.added_labels}
        gone = [key for key, path in paths.items() if path and not Path(path).exists()]
        own = [key for key in gone if Path(paths[key] or "").name == labels.name]
        return self.replace(**dict.fromkeys(own * labels.exists(), str(labels.resolve())))

    def changes(self, now: "DataRecord") -> str:
        """Data that has moved is still the same data. An old record says less about it."""
        ignored = {"source", "reading", "readers", "keeps_earlier", "labelled_by", "added_labels"}
        if not now.earlier:
            ignored.add("earlier")
        if not self.content_fingerprint:
            ignored.add("content_fingerprint")
        old, new = (each.model_dump(exclude=ignored) for each in (self, now))
        return what_changed(_unmarked(old), _unmarked(new))


@dataclass(frozen=True)
class Data:
    """`source` and `reading` are what `load_data` takes to find it again.

    `layout` says how it was read, and `warnings` what was left out or may be misunderstood. It is
    `as_released` if it was read as for a run that has `readers` of 1. Those took only the first
    format of boxes, let classes win over boxes, took any folder without labels for background, and
    did not know the versions of a photo.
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
    # The labels that were left out, each with its file and its line.
    bad_labels: tuple[str, ...] = ()
    # What the user calls each of the `named_groups`.
    group_names: Mapping[bytes, str] = field(default_factory=dict, repr=False)
    as_released: bool = False
    # Whether the images with odd numbers are those of an earlier run.
    has_earlier: bool = False
    # The model that labelled some of the images, if one did, and who labelled the test images.
    labelled_by: str | None = None
    scored_against: Literal["labels", "teacher"] = "labels"
    # The folder of labels for further training images, and the data without those.
    added_labels: str | None = None
    before_adding: "Data | None" = field(default=None, repr=False)

    @classmethod
    def of(cls, train: Images, test: Images | None, class_names: Sequence[str]) -> "Data":
        """Without test images, the same ones are held out whatever a run's seed."""
        train.check_learnable()
        if test is None or not len(test):
            sides = train.parted(train.for_testing(HELD_OUT_FRACTION))
            return cls(*sides, tuple(class_names), None, True, train)
        return cls(train, test, tuple(class_names))

    @property
    def pixel_range(self) -> PixelRange | None:
        """As it was given, or as the training images suggest. None stands for all 16 bits."""
        found = self.reading.pixel_range
        if found is None and self.train.store.encoded:
            found = range_for(self.train.survey["range"])
        return None if found == FULL_16_BITS else found

    def with_teachers(self, teachers: Sequence[str | None]) -> "Data":
        """`teachers` has the model that labelled each of the store's images, if one did."""
        is_tested = any(teachers[index] for index in (self.unsplit or self.test).indices)
        first = next(filter(None, teachers), None)
        return replace(self, labelled_by=first, scored_against="teacher" if is_tested else "labels")

    def scaled_to(self, pixel_range: PixelRange | None) -> "Data":
        """With that range of values, unless the user gave one."""
        if self.reading.pixel_range or pixel_range == self.pixel_range:
            return self
        return replace(self, reading=self.reading.replace(pixel_range=pixel_range or FULL_16_BITS))

    def with_test_unseen(self, trained_on: bytes | None) -> "Data":
        """No group is held out that has any of these images in it, unless all of them do."""
        if (images := self.unsplit) is None or not images.RULES["by_groups"]:
            return self
        unseen = ~images.in_group_of(images.among(trained_on))
        if not (held := np.isin(images.indices, self.test.indices) & unseen).any():
            return self
        return replace(self, train=images.where(~held), test=images.where(held))

    def spelt_as(self, known: Sequence[str]) -> "Data":
        """`dent` is the known class `Dent`, unless these images have both."""
        if self.reading.exact_labels:
            return self
        free = {_spelling(name): name for name in known if name not in self.class_names}
        names = (n if n in known else free.pop(_spelling(n), n) for n in self.class_names)
        return replace(self, class_names=tuple(names))

    def with_classes_of(self, known: Sequence[str]) -> "Data":
        """The `known` classes keep their numbers and their spelling, and any others follow them."""
        own = self.spelt_as(known).class_names
        names = tuple(dict.fromkeys([*known, *own]))
        places = {name: number for number, name in enumerate(names)}
        numbers = np.array([places[name] for name in own])
        train, test = self.train.renumbered(numbers), self.test.renumbered(numbers)
        unsplit = self.unsplit and self.unsplit.renumbered(numbers)
        return replace(self, train=train, test=test, unsplit=unsplit, class_names=names)

    @property
    def lacking_classes(self) -> Indices:
        return np.flatnonzero(self.train.class_counts(len(self.class_names)) == 0)

    def with_images_from(self, earlier: "Data", classes: Indices | None = None) -> "Data":
        """With the `earlier` images of those classes, or all new ones, each on its own side."""
        earlier = earlier.with_classes_of(self.class_names)
        here = self.train.digests.tobytes() + self.test.digests.tobytes()

        def wanted(images: Images) -> Images:
            if classes is not None:
                return images.showing(classes)
            return images.where(~images.among(here)).of_first_classes(len(self.class_names))

        train, test = wanted(earlier.train), wanted(earlier.test)
        if not (train or test):
            return self
        return replace(
            self,
            train=together(self.train, train, _EARLIER),
            test=together(self.test, test, _EARLIER),
            unsplit=None,
            group_names={**earlier.group_names, **self.group_names},
            has_earlier=True,
            labelled_by=self.labelled_by or earlier.labelled_by,
            scored_against=earlier.scored_against if self.scored_against == "labels" else "teacher",
        )

    def first_classes(self, count: int) -> "Data":
        train, test = (s.of_first_classes(count) for s in (self.train, self.test))
        return replace(
            self, train=train, test=test, class_names=self.class_names[:count], unsplit=None
        )

    def record(self) -> DataRecord:
        content = hashlib.sha256(json.dumps(self.class_names).encode())
        content.update(self.train.digests.tobytes() + self.test.digests.tobytes())
        named = [s.named_groups for s in (self.train, self.test) if s.named_groups is not None]
        content.update(b"".join(groups.tobytes() for groups in named))
        own = self.before_adding or self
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
            **self.train.RULES,
            held_out=own.unsplit.marks_of_all_but(own.train) if own.unsplit else None,
            added_labels=self.added_labels,
            labelled_by=self.labelled_by,
            readers=1 if self.as_released else 2,
            named_groups=len(np.unique(np.concatenate(named))) if named else None,
        )
