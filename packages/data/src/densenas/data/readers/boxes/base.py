"""What the formats of boxes share: the files of an export, and what is read from them."""

import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import PurePosixPath
from typing import ClassVar

from densenas.core.storage.files import read_text
from densenas.data.readers.reader import Reader, composed, split_of
from densenas.data.readers.tree import IMAGE_SUFFIXES, Folder

MAX_LABEL_BYTES = 2**30
# Folders of pictures that are made from the labels.
_DRAWN = re.compile(r"(^|/)(segmentation(class|object)|masks?/|.*visuali[sz]ation)", re.IGNORECASE)
_SNIFFED_FILES = 16


@dataclass(frozen=True)
class Outline:
    """The `points` of a box or a polygon, x and y in turn. `place` gives its file and its line."""

    label: str
    points: Sequence[object]
    place: Callable[[], str]


@dataclass
class Labelled:
    """`size` is the width and the height that the points are measured in, if it is stated."""

    image: str
    outlines: list[Outline] = field(default_factory=list)
    size: tuple[float, float] | None = None
    split: str | None = None
    group: str = ""


def split_in(path: str) -> str | None:
    """That of the nearest folder which names one."""
    return next(filter(None, map(split_of, reversed(PurePosixPath(path).parent.parts))), None)


def stated_size(width: object, height: object) -> tuple[float, float] | None:
    """Some tools write zeros."""
    try:
        size = float(str(width)), float(str(height))
    except ValueError:
        return None
    return size if all(0 < side < 1e9 for side in size) else None


class Export:
    """Files go by their paths from the root. `problems` name the labels that are left out."""

    def __init__(self, root: Folder, reader: Reader) -> None:
        self.root, self.reader, self.problems = root.path, reader, list[str]()
        self._folders = {f.path.relative_to(root.path): f.entries for f in root.walk()}

    @cached_property
    def images(self) -> list[str]:
        found = ((at / n).as_posix() for at, own in self._folders.items() for n in own.images)
        return sorted((name for name in found if not _DRAWN.search(name)), key=composed)

    def with_suffix(self, *suffixes: str) -> list[str]:
        found = ((at, n) for at, own in self._folders.items() for n in own.others)
        return sorted((at / n).as_posix() for at, n in found if n.lower().endswith(suffixes))

    def holding(self, suffix: str, *marks: bytes) -> list[str]:
        """The files of each folder in which one of the first few has all of these marks."""
        by_folder = defaultdict(list)
        for name in self.with_suffix(suffix):
            by_folder[PurePosixPath(name).parent].append(name)
        return [
            name
            for names in by_folder.values()
            if any(self.has(name, *marks) for name in names[:_SNIFFED_FILES])
            for name in names
        ]

    def has(self, name: str, *marks: bytes) -> bool:
        with (self.root / name).open("rb") as stream:
            content = stream.read(MAX_LABEL_BYTES).replace(b"\0", b"")  # As UTF-16 has.
        return all(mark in content for mark in marks)

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for name in self.images:
            found[_stem(name)].append(name)
        return found

    def image_for(self, file: str, stated: str | None = None) -> str | None:
        """That of a label file. Of several with its name, the one whose path is most like it."""
        stated = composed(stated or PurePosixPath(file).stem).replace("\\", "/")
        wanted, near = stated.casefold().split("/")[::-1], PurePosixPath(file).parts[:-1]
        split = split_of(PurePosixPath(file).stem) or split_in(file)

        def likeness(image: str) -> tuple[int, bool, int]:
            parts = PurePosixPath(composed(image)).parts
            alike = [a == b.casefold() for a, b in zip(wanted, parts[::-1], strict=False)]
            shared = sum(part in near for part in parts[:-1])
            return [*alike, False].index(False), split_in(image) == split, 2 * shared - len(parts)

        return max(self._by_stem.get(_stem(stated), []), key=likeness, default=None)

    def places(self, file: str, mark: str) -> Callable[[int], Callable[[], str]]:
        """For the nth box in a file whose parser tells no lines: that of the nth such mark."""

        @cache
        def found() -> tuple[str, list[int]]:
            text = read_text(self.root / file, MAX_LABEL_BYTES)
            return text, [match.start() for match in re.finditer(mark, text)]

        def place(number: int) -> str:
            text, starts = found()
            line = 1 + text.count("\n", 0, starts[min(number, len(starts) - 1)] if starts else 0)
            return f"{file}, line {line} (its box {number + 1})"

        return lambda number: lambda: place(number)


def _stem(name: str) -> str:
    last = composed(name).rpartition("/")[2].casefold()
    return last.rpartition(".")[0] if last.endswith(IMAGE_SUFFIXES) else last


class BoxFormat(ABC):
    NAME: ClassVar[str]
    # Whether an image that no label mentions is one without boxes, and not one of another set.
    UNLISTED_IS_BACKGROUND: ClassVar[bool] = True
    HAS_GROUP_FIELDS: ClassVar[bool] = False

    def __init__(self, export: Export, files: list[str]) -> None:
        self.export, self.files = export, files
        # Those that the format lists, in its order.
        self.class_names: list[str] = []
        # The images whose labels cannot be read. They must not pass for background.
        self.unknown: set[str | None] = set()

    @classmethod
    @abstractmethod
    def label_files(cls, export: Export) -> list[str]: ...

    @abstractmethod
    def read(self) -> Iterator[Labelled]: ...

    @property
    def has_own_layout(self) -> bool:
        """Whether the labels have a folder of their own. Class folders do not look like that."""
        return any(re.search(r"(^|/)(annotations|labels)/", n, re.IGNORECASE) for n in self.files)

    def listed_splits(self) -> dict[str, str] | None:
        """Each image's split, if the format lists them. Other images are then left out."""
        return None

    def image_of(self, file: str, stated: str | None = None) -> str | None:
        """A label file is named after its image, and the name in it may be out of date."""
        export = self.export
        if not (image := export.image_for(file) or (stated and export.image_for(file, stated))):
            export.problems.append(f"{file}: its image is missing.")
        return image or None

    def give_up(self, file: str, cause: object) -> None:
        self.unknown.add(self.export.image_for(file))
        self.export.problems.append(f"{file}: {cause} Its image is left out.")
