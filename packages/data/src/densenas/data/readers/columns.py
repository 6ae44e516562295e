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


def find_columns(
    path: Path, header: list[str] | None, rows: list[list[str]], reader: Reader
) -> Columns:
    """`rows` are all as long as the header. Without one, the path and the label come first."""
    headings = header or ["path", "label", *map(str, range(3, len(rows[0]) + 1))]
    keys, settings = [*map(heading_key, headings)], reader.settings
    # pandas writes its row numbers under no heading.
    free = [i for i, key in enumerate(keys) if key and not key.startswith("unnamed:")]

    def take(indices: Iterable[int]) -> int | None:
        if (index := next((i for i in indices if i in free), None)) is not None:
            free.remove(index)
        return index

    def called(*names: str) -> int | None:
        return take(keys.index(name) for name in names if name in keys)

    def given(name: str | None) -> int | None:
        if name is not None and heading_key(name) not in keys:
            raise DensenasError(f"{path} has no column '{name}'. Choose one of {headings[:20]}.")
        return None if name is None else called(heading_key(name))

    def values(index: int) -> set[str]:
        return {row[index] for row in rows} - {""}

    label, split = given(settings.label_column), given(settings.split_column)
    group = given(settings.group_column)
    if (image := called(*_PATH_COLUMNS)) is None:
        files = [i for i in free if rows[0][i].lower().endswith(IMAGE_SUFFIXES)]
        ids = [
            i for i in free if re.fullmatch(_ID_COLUMN, keys[i]) and keys[i] not in LABEL_COLUMNS
        ]
        # A patient's id repeats, and an image's does not.
        image = take(files or sorted(ids, key=lambda i: (-len(values(i)), keys[i] == "id")))
    if image is None:
        raise DensenasError(
            f"{path} begins with {headings[:6]}. Give it the columns path, label and perhaps "
            "split, under those names or in that order, with no title above them."
        )
    label = called(*LABEL_COLUMNS) if label is None else label
    splits: dict[str, str] = {}
    if not settings.no_splits:
        named = called(*_SPLIT_COLUMNS) if split is None else split
        # Among one-hot columns, a bare "train" is a class.
        rest = [
            i
            for i in free
            if label is not None or split_and_rest(keys[i])[1] or not split_of(keys[i])
        ]
        for index in rest if named is None else [named]:
            found = _as_splits(headings[index], values(index), named is not None)
            if found or named is not None:
                split, splits = index, found or {}
                take([index])
                break
    labels = [] if label is None else [label]
    if label is None:
        marks = [i for i in free if (own := values(i)) and {*map(str.lower, own)} <= {*_TRUTH}]
        labels = marks if marks[1:] else list(free)
        if not labels or not any(map(values, labels)):
            raise NoLabelColumnError(f"{path} has no column of labels. Add one named label.")
        if labels[1:] and not marks[1:]:
            raise DensenasError(
                f"{path} has no column named label. Give --label-column, with one of "
                f"{[headings[i] for i in labels[:20]]}."
            )
    columns = Columns(headings, image, labels, None if settings.no_splits else split, splits, group)
    _describe(path, columns, [headings[i] for i in free if i not in labels], reader)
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
