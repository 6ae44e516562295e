"""YOLO: a text file for each image, with a line for each box or polygon, in shares of the frame."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from statistics import fmean
from typing import NamedTuple

from densenas.core.errors import DensenasError
from densenas.data.readers.boxes.base import SHARES, BoxFormat, Labelled, Outline
from densenas.data.readers.boxes.export import Description, Names, folder_of, lies_in
from densenas.data.readers.boxes.yolo_sets import NAME_FILES, NameFiles, splits_of

# A class number and four more. DOTA's rows have eight numbers, and then a name.
_LINE = re.compile(
    rb"(?m)^(?:\xef\xbb\xbf)?[ \t]*(?!(?:\S+ ){8}[A-Za-z])\d[-+.\deE]*(?:[ \t,]+[-+.\deE]+){4}"
)


class _Row(NamedTuple):
    line: int
    label: float
    values: list[float]


def _numbers(line: str) -> list[float]:
    """Commas either part the numbers, or stand for decimal points between spaces."""
    cells = line.split(",")
    with suppress(ValueError):
        return [*map(float, cells if cells[4:] else line.split())]
    return []


def _may_be_key_points(rows: list[list[float]]) -> bool:
    """Whether the further points lie in the box that the first four values would be."""

    def inside(values: list[float], x: float, y: float) -> bool:
        return abs(x - values[0]) <= 0.6 * values[2] and abs(y - values[1]) <= 0.6 * values[3]

    def holds_its_points(v: list[float], step: int) -> bool:
        points = zip(v[4::step], v[5::step], strict=True)
        return all(inside(v, x, y) for x, y in points if x or y)

    steps = [step for step in (2, 3) if (len(rows[0]) - 4) % step == 0]
    fits = any(fmean(holds_its_points(v, step) for v in rows) > 0.9 for step in steps)
    # A polygon's second corner would lie among its others.
    return fits and fmean(inside(v, v[2], v[3]) for v in rows) < 0.5


def _begin_with_a_box(rows: list[list[float]], file: str) -> bool:
    """Whether long rows are boxes with more behind them, and no polygons. All rows tell that."""
    if any(len(v) == 5 and not (0 <= v[4] <= 1 or v[4].is_integer()) for v in rows):
        raise DensenasError(
            f"The rows of {file} and its like have a sixth column that is no confidence. It may be "
            "an angle. Export turned boxes by their four corners."
        )
    long = [values for values in rows if values[5:]]
    if len({*map(len, long)}) != 1:
        return False
    if len(long[0]) == 6 and all(values[5].is_integer() for values in long):
        return True  # A confidence, and the number of a track.
    if len(long[0]) % 3 == 1 and all({*values[6::3]} <= {0, 1, 2} for values in long):
        return True  # Key points, each with its visibility.
    if _may_be_key_points(long):
        raise DensenasError(
            f"The rows of {file} and its like may be polygons, or boxes with key points. If they "
            "have key points, give the set's YAML its kpt_shape."
        )
    return False


def _points(row: _Row, names: Names, begins_with_box: bool) -> list[float] | str:
    """Or why it has none."""
    if not row.label.is_integer() or row.label < 0 or (names and str(int(row.label)) not in names):
        return f"there is no class number {row.label:g}"
    values = row.values
    if len(values) in (4, 5) or (values[4:] and begins_with_box):
        x, y, width, height = values[:4]
        if min(width, height) < 0:
            return "its width or its height is negative"
        values = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    if max(values, default=0) > 2:
        return "its values are not shares of the image, from 0 to 1"
    return values


class Yolo(BoxFormat):
    NAME, SUFFIXES, BOX_MARK = "YOLO", (".txt",), "\n"
    LISTS_IMAGES, MAX_BYTES = False, 16 * 2**20

    @classmethod
    def recognises(cls, content: bytes) -> bool:
        return bool(_LINE.search(content[:4096]))

    @property
    def is_present(self) -> bool:
        """Any table of numbers looks like this."""
        return any(
            re.search("(?i)(^|/)labels/", f) or self.export.images_for(f) for f in self.files
        )

    def take_unrecognised(self, files: Sequence[str]) -> None:
        super().take_unrecognised([file for file in files if not file.endswith(NAME_FILES)])

    @property
    def has_own_layout(self) -> bool:
        return bool(self.export.descriptions) or super().has_own_layout

    @cached_property
    def listed_splits(self) -> dict[str, str] | None:
        found: dict[str, str] = {}
        for each in self.export.descriptions:
            found |= splits_of(self.export, each)
        return found or None

    def _description_of(self, folder: str) -> Description | None:
        every = self.export.descriptions
        above = [each for each in every if lies_in(folder, folder_of(each.file))]
        return next(iter(above or every[: len(every) == 1]), None)

    def _rows(self, file: str) -> list[_Row] | None:
        """None if it has lines, but none that can be read."""
        try:
            lines = self.content(file).decode("utf-8-sig").splitlines()
        except (UnicodeDecodeError, OSError):
            self.give_up(file, "it cannot be read as UTF-8 text. Save it as that.")
            return None
        rows = []
        for number, line in enumerate(lines, 1):
            if values := _numbers(line):
                rows.append(_Row(number, values[0], values[1:]))
            elif line.strip():
                self.export.problems.append(
                    f"{file}, line {number}: it is not a class number and coordinates, with "
                    "spaces and decimal points."
                )
        return rows if rows or not "".join(lines).strip() else None

    def _refuse_counting_from_1(self, files: dict[str, list[_Row]], names: Names) -> None:
        used = {row.label for rows in files.values() for row in rows}
        if "0" in names and 0 not in used and max(used, default=0) == len(names):
            raise DensenasError(
                f"{next(iter(files))} and its like count their classes up to {len(names)}, and "
                f"{len(names)} are named. They may count from 1, or from 0 with a name missing. "
                "Make the numbers count from 0, or add that name."
            )

    def _labelled(
        self, files: dict[str, list[_Row]], names: Names, has_key_points: bool
    ) -> Iterator[Labelled]:
        """Those that go by the same names."""
        self._refuse_counting_from_1(files, names)
        self.class_names += names.values()
        every = [row.values for rows in files.values() for row in rows]
        are_boxes = has_key_points or _begin_with_a_box(every, next(iter(files)))
        for file, rows in files.items():
            one = Labelled(self.export.images_for(file)[0], file, size=SHARES)
            place = partial("{}, line {}".format, file)
            for row in rows:
                if isinstance(points := _points(row, names, are_boxes), str):
                    self.export.problems.append(f"{place(row.line)}: {points}.")
                else:
                    label = str(int(row.label))
                    one.outlines.append(Outline(names.get(label, label), points, place, row.line))
            if one.outlines or not rows:
                yield one
            else:
                self.export.unknown.add(one.image)

    def read(self) -> Iterator[Labelled]:
        name_files, listed = NameFiles(self.export), self.listed_splits

        @cache
        def kind_of(folder: str) -> tuple[tuple[tuple[str, str], ...], bool]:
            described = self._description_of(folder)
            names = name_files.names_for(folder, described)
            return (*names.items(),), bool(described and described.has_key_points)

        alike: dict[tuple[tuple[tuple[str, str], ...], bool], dict[str, list[_Row]]] = {}
        for file in self.files:
            if not (image := self.image_of(file)):
                continue
            if listed and image not in listed:
                yield Labelled(image, file)  # It is named as being in no split.
            elif (rows := self._rows(file)) is None:
                self.export.unknown.add(image)
            else:
                alike.setdefault(kind_of(folder_of(file)), {})[file] = rows
        for (names, has_key_points), files in alike.items():
            yield from self._labelled(files, dict(names), has_key_points)
