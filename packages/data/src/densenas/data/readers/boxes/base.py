"""What the formats of boxes share: their interface, their limits, and what they give."""

import json
import math
import re
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple
from xml.etree import ElementTree

from densenas.core.errors import DensenasError
from densenas.data.readers.boxes.export import Export, split_in, stem_of
from densenas.data.readers.reader import split_of

# COCO's own training file has 470 MB, 860,000 boxes, and 4 million lists and objects.
MAX_SET_BYTES, MOST_BOXES_IN_FILE, _MOST_ITEMS = 640 * 2**20, 2_000_000, 10_000_000
MOST_BOXES_IN_IMAGE = 5000


class LimitError(DensenasError):
    """A file is larger than any that is read."""


class Lines:
    """Where each box stands in a file whose parser tells no lines: at the nth `mark`."""

    def __init__(self, export: Export, file: str, mark: str) -> None:
        self._path, self._file, self._mark = export.root / file, file, mark

    @cached_property
    def _numbers(self) -> list[int]:
        text = self._path.read_text("utf-8", "replace")
        breaks = [match.start() for match in re.finditer("\n", text)]
        return [1 + bisect_left(breaks, m.start()) for m in re.finditer(self._mark, text)] or [1]

    def __call__(self, number: int) -> str:
        line = self._numbers[min(number, len(self._numbers) - 1)]
        return f"{self._file}, line {line} (its box {number + 1})"


class Outline(NamedTuple):
    """The `points` of a box or a polygon, x and y in turn. `place(number)` gives its file and line.

    In a crowd, a find is neither right nor false. One without a label is that for every class.
    """

    label: str
    points: Sequence[Any]
    place: Callable[[int], str]
    number: int
    is_crowd: bool = False
    # How sure the model was that drew it, if one did.
    score: float | None = None


@dataclass
class Labelled:
    """What one `file` says of an image.

    `size` is the width and the height that the points are measured in, if it is stated. `classes`
    are those that the file has boxes of, if other files may have the rest.
    """

    image: str
    file: str
    outlines: list[Outline] = field(default_factory=list)
    size: tuple[float, float] | None = None
    split: str | None = None
    group: str = ""
    classes: frozenset[str] | None = None
    # Whether the points are known to be on the upright image, whatever size is stated.
    is_upright: bool = False
    # The model that drew the boxes, if one did.
    teacher: str | None = None


SHARES = (1.0, 1.0)


def stated_size(width: object, height: object) -> tuple[float, float] | None:
    """Some tools write zeros."""
    try:
        size = float(str(width)), float(str(height))
    except ValueError:
        return None
    return size if all(0 < side < 1e9 for side in size) else None


def turned_box(left: float, top: float, right: float, bottom: float, degrees: float) -> list[float]:
    """The corners of the box around one that is turned about its centre."""
    if not degrees % 180:
        return [left, top, right, bottom]
    cos, sin = (abs(f(math.radians(degrees))) for f in (math.cos, math.sin))
    width, height, x, y = right - left, bottom - top, (left + right) / 2, (top + bottom) / 2
    across, down = (width * cos + height * sin) / 2, (width * sin + height * cos) / 2
    return [x - across, y - down, x + across, y + down]


class BoxFormat(ABC):
    """`files` are those that it recognised. `class_names` are those that it lists, in its order."""

    NAME: ClassVar[str]
    SUFFIXES: ClassVar[tuple[str, ...]]
    # Whether one file lists the images. Otherwise each has its own, or none if it shows nothing.
    LISTS_IMAGES: ClassVar[bool] = True
    HAS_GROUP_FIELDS: ClassVar[bool] = False
    MAX_BYTES: ClassVar[int] = MAX_SET_BYTES
    # What a file has once for each box.
    BOX_MARK: ClassVar[str]

    def __init__(self, export: Export, files: list[str]) -> None:
        self.export, self.files, self.class_names = export, files, list[str]()

    @classmethod
    @abstractmethod
    def recognises(cls, content: bytes) -> bool:
        """Whether a file holds boxes in this format."""

    @property
    def is_present(self) -> bool:
        return bool(self.files)

    def take_unrecognised(self, files: Sequence[str]) -> None:
        """Those of its suffixes may be its own too, but empty or damaged."""
        own = [file for file in files if not self.LISTS_IMAGES and self.export.images_for(file)]
        self.files = sorted([*self.files, *own])

    @abstractmethod
    def read(self) -> Iterator[Labelled]: ...

    @property
    def has_own_layout(self) -> bool:
        """Whether the labels have a place of their own. Class folders do not look like that."""
        return any(re.search(r"(^|/)(annotations|labels)/", n, re.IGNORECASE) for n in self.files)

    @property
    def listed_splits(self) -> dict[str, str] | None:
        """Each image's split, if the format lists them. Other images are then left out."""
        return None

    def content(self, file: str) -> bytes:
        """Parsing takes many times a file's size in memory, so the limits come first."""
        path = self.export.root / file
        most = MOST_BOXES_IN_FILE if self.LISTS_IMAGES else MOST_BOXES_IN_IMAGE
        if path.stat().st_size > self.MAX_BYTES:
            limit = f"{self.MAX_BYTES >> 20} MB"
        elif (content := path.read_bytes()).count(self.BOX_MARK.encode()) > most:
            limit = f"{most:,} boxes"
        elif len(content) > _MOST_ITEMS and sum(map(content.count, b"[{<")) > _MOST_ITEMS:
            limit = f"{_MOST_ITEMS:,} lists, objects or tags"
        else:
            return content
        fix = "Divide it into several." if self.LISTS_IMAGES else "Cut its image into tiles."
        raise LimitError(f"{file} is over the limit of {limit} for {self.NAME}'s format. {fix}")

    def json(self, file: str, trimmed: Callable[[dict[str, Any]], Any] | None = None) -> Any:
        try:
            return json.loads(self.content(file), object_hook=trimmed)
        except (ValueError, RecursionError) as error:
            raise DensenasError(
                f"{file} is cut off, or is not JSON in UTF-8 ({error}). Export it again."
            ) from None

    def xml(self, file: str) -> ElementTree.Element:
        try:
            return ElementTree.fromstring(self.content(file))
        except (ElementTree.ParseError, ValueError, LookupError) as error:
            raise DensenasError(f"{file} is not valid XML ({error}). Export it again.") from None

    def labelled(self, file: str, paths: Sequence[str]) -> list[Labelled | None]:
        """One without boxes for each image that a file lists, or None if that is missing."""
        found, split = self.export.listed_images(file, paths), split_of(stem_of(file))
        missing = (path for path, image in zip(paths, found, strict=True) if not image)
        self.export.problems += [f"{file}: its image {path} is missing." for path in missing]
        split = split or split_in(file)
        return [Labelled(image, file, split=split) if image else None for image in found]

    def image_of(self, file: str, stated: str | None = None, advice: str = "") -> str | None:
        if not (image := self.export.image_for(file, stated)):
            self.export.problems.append(f"{file}: its image is missing.{advice}")
        return image

    def give_up(self, file: str, cause: object) -> None:
        """Its image must not pass for background."""
        if isinstance(cause, LimitError):
            raise cause
        self.export.unknown.update(self.export.images_for(file))
        said = cause if isinstance(cause, DensenasError) else f"{file}: {cause}"
        self.export.problems.append(f"{said} Its image is left out.")
