"""Which of a sheet's columns hold the images, their labels and their splits."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from densenas.core.errors import DensenasError
from densenas.data.readers.reader import Reader, some, split_and_rest, split_of, visible
from densenas.data.readers.tree import IMAGE_SUFFIXES

LABEL_COLUMNS = (
    *("label", "labels", "class", "class_name", "category", "target", "fine_label"),
    *("label_name", "classname", "class_id", "label_id", "category_id", "classes", "choice"),
)
_PATH_COLUMNS = (
    *("path", "file", "filename", "file_name", "filepath", "file_path", "image", "image_path"),
)
_ID_COLUMN = "(.*_)?(id|img|fname)(_.*)?|(image|img|file|photo)s?_?(id|name)?s?|name"
_SPLIT_COLUMNS = ("split", "set", "subset", "partition")
_TRUTH = {
    **dict.fromkeys(("1", "1.0", "true", "yes", "y", "t"), True),
    **dict.fromkeys(("0", "0.0", "false", "no", "n", "f"), False),
}
_NUMBERED_SPLITS = {"0": "train", "1": "val", "2": "test"}


class NoLabelColumnError(DensenasError):
    """A sheet lists images, and nothing else that could be their labels."""


def heading_key(heading: str) -> str:
    return "_".join(filter(None, map(visible, re.split("[ _-]", heading.lower()))))


def names_columns(cells: list[str]) -> bool:
    """Whether these are surely headings, and no title."""
    keys = [*filter(None, map(heading_key, cells))]
    names_images = any(key in _PATH_COLUMNS or re.fullmatch(_ID_COLUMN, key) for key in keys)
    return len(keys) > 1 and names_images and not any(map(str.isdecimal, keys[1:2]))


def is_header(first: list[str]) -> bool:
    begins_with_file = Path(first[0]).suffix and len(first) > 1
    return not begins_with_file or any(heading_key(cell) in LABEL_COLUMNS for cell in first)


@dataclass(frozen=True)
class Columns:
    """`labels` is one column, or one for each class. `splits` maps a column's values to splits."""

    headings: list[str]
    image: int
    labels: list[int]
    split: int | None
    splits: dict[str, str]
    group: int | None
    # In a sheet of a model's answers, that which names the model.
    teacher: int | None

    def labels_of(self, cells: list[str]) -> list[str]:
        if len(self.labels) == 1:
            return [cells[self.labels[0]]]
        marked = (self.headings[i] for i in self.labels if _TRUTH.get(cells[i].lower()))
        # Roboflow has a column for the images that nobody labelled.
        return [name for name in marked if name != "Unlabeled"]


def _as_splits(heading: str, values: set[str], named: bool) -> dict[str, str] | None:
    """What each value means, if the column can be one of splits."""
    if (split := split_of(heading)) and all(value.lower() in _TRUTH for value in values):
        other = "test" if split == "train" else "train"
        return {value: split if _TRUTH[value.lower()] else other for value in values}
    if named and values <= _NUMBERED_SPLITS.keys():
        return _NUMBERED_SPLITS
    if not named and len(values) > 8:
        return None
    found = {value: split for value in values if (split := split_of(value))}
    return found if named or found.keys() == values else None


class _Unassigned:
    """The columns that have no role yet."""

    def __init__(self, path: Path, headings: list[str], rows: list[list[str]]) -> None:
        self._path, self._headings, self._rows = path, headings, rows
        self._keys = [*map(heading_key, headings)]
        # pandas writes its row numbers under no heading.
        self.free = [
            i for i, key in enumerate(self._keys) if key and not key.startswith("unnamed:")
        ]

    def _take(self, indices: Iterable[int]) -> int | None:
        if (index := next((i for i in indices if i in self.free), None)) is not None:
            self.free.remove(index)
        return index

    def _values(self, index: int) -> set[str]:
        return {row[index] for row in self._rows} - {""}

    def called(self, *names: str) -> int | None:
        return self._take(self._keys.index(name) for name in names if name in self._keys)

    def given(self, name: str | None) -> int | None:
        if name is not None and heading_key(name) not in self._keys:
            raise DensenasError(
                f"{self._path} has no column '{name}'. Choose one of {self._headings[:20]}."
            )
        return None if name is None else self.called(heading_key(name))

    def image(self) -> int:
        if (found := self.called(*_PATH_COLUMNS)) is not None:
            return found
        free, keys = self.free, self._keys
        files = [i for i in free if self._rows[0][i].lower().endswith(IMAGE_SUFFIXES)]
        ids = [
            i for i in free if re.fullmatch(_ID_COLUMN, keys[i]) and keys[i] not in LABEL_COLUMNS
        ]
        # A patient's id repeats, and an image's does not.
        ids.sort(key=lambda i: (-len(self._values(i)), keys[i] == "id"))
        if (found := self._take(files or ids)) is None:
            raise DensenasError(
                f"{self._path} begins with {self._headings[:6]}. Give it the columns path, label "
                "and perhaps split, under those names or in that order, with no title above them."
            )
        return found

    def split(self, given: int | None, has_label: bool) -> tuple[int | None, dict[str, str]]:
        named, keys = self.called(*_SPLIT_COLUMNS) if given is None else given, self._keys
        # Among one-hot columns, a bare "train" is a class.
        rest = [
            i for i in self.free if has_label or split_and_rest(keys[i])[1] or not split_of(keys[i])
        ]
        for index in rest if named is None else [named]:
            found = _as_splits(self._headings[index], self._values(index), named is not None)
            if found or named is not None:
                self._take([index])
                return index, found or {}
        return None, {}

    def labels(self) -> list[int]:
        """The only column that is left, or one of marks for each class."""
        values = self._values
        marks = [i for i in self.free if (own := values(i)) and {*map(str.lower, own)} <= {*_TRUTH}]
        found = marks if marks[1:] else list(self.free)
        if not any(map(values, found)):
            raise NoLabelColumnError(f"{self._path} has no column of labels. Add one named label.")
        if found[1:] and not marks[1:]:
            raise DensenasError(
                f"{self._path} has no column named label. Give --label-column, with one of "
                f"{[self._headings[i] for i in found[:20]]}."
            )
        return found


def find_columns(
    path: Path, header: list[str] | None, rows: list[list[str]], reader: Reader
) -> Columns:
    """`rows` are all as long as the header. Without one, the path and the label come first."""
    headings = header or ["path", "label", *map(str, range(3, len(rows[0]) + 1))]
    left, settings = _Unassigned(path, headings, rows), reader.settings
    label, split = left.given(settings.label_column), left.given(settings.split_column)
    group, image = left.given(settings.group_column), left.image()
    label = left.called(*LABEL_COLUMNS) if label is None else label
    split, splits = (None, {}) if settings.no_splits else left.split(split, label is not None)
    is_answers = label is not None and {"score", "teacher"} <= {*map(heading_key, headings)}
    _, teacher = (left.called("score"), left.called("teacher")) if is_answers else (None, None)
    labels = left.labels() if label is None else [label]
    columns = Columns(headings, image, labels, split, splits, group, teacher)
    _describe(path, columns, [headings[i] for i in left.free if i not in labels], reader)
    return columns


def _describe(path: Path, columns: Columns, ignored: list[str], reader: Reader) -> None:
    headings = columns.headings
    image, labels = headings[columns.image], some(headings[i] for i in columns.labels)
    text = f"In {path}, the images are in the column '{image}', and the labels in {labels}."
    if columns.split is not None:
        meanings = ", ".join(
            f"{value} is {split}" for value, split in sorted(columns.splits.items())
        )
        said = f"The splits are in '{headings[columns.split]}': {meanings}."
        if columns.splits is _NUMBERED_SPLITS:
            reader.warnings.append(f"{said} If those are not splits, give --no-splits.")
        text += f" {said}"
    reader.layout.append(text)
    if ignored:
        reader.warnings.append(
            f"In {path}, these columns are ignored: {some(ignored)}. Give --label-column or "
            "--split-column to use one, or --group-column if it says which part an image shows."
        )
