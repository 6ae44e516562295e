"""Sheets of images and labels: one, or one for each split."""

import csv
import io
import posixpath
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from densenas.core.errors import DensenasError
from densenas.core.storage.files import as_written, read_text
from densenas.data.readers.columns import NoLabelColumnError, find_columns, is_header, names_columns
from densenas.data.readers.groups import unmerged
from densenas.data.readers.listing import from_listing
from densenas.data.readers.locator import Locator
from densenas.data.readers.reader import Listing, Reader, composed, some, split_of
from densenas.data.readers.tree import IMAGE_SUFFIXES, Folder
from densenas.data.sets.dataset import Data

LIST_SUFFIXES = (".csv", ".tsv", ".txt", ".lst")
_MAX_BYTES, _HEAD_BYTES, _MOST_TITLE_LINES = 2**30, 2**16, 10


def _title_lines(text: str) -> int:
    """How many lines stand above a header that names its columns."""
    for number, line in enumerate(text[:_HEAD_BYTES].split("\n")[:_MOST_TITLE_LINES]):
        cells = [cell.strip('" \r') for cell in re.split("[\t;,]", line)]
        if any(cell.lower().endswith(IMAGE_SUFFIXES) for cell in cells):
            break
        if names_columns(cells):
            return number
    return 0


def sheet_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each row that holds something, with its line number."""
    text = read_text(path, _MAX_BYTES)
    title = _title_lines(text)
    text = "\n" * title + text.split("\n", title)[-1]
    first = text.lstrip().partition("\n")[0]
    # Spreadsheets use semicolons where the comma is the decimal mark.
    delimiter = max("\t;,", key=first.count)
    if path.suffix.lower() in (".txt", ".lst") and " " in first and delimiter not in first:
        rows: Iterator[list[str]] = (line.rsplit(None, 1) for line in text.split("\n"))
    else:
        rows = csv.reader(
            io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True
        )
    number = 0
    try:
        for number, row in enumerate(rows, 1):
            cells = [cell.strip() for cell in row]
            if any(cells) and not (number == 1 and cells[0].lower() == "sep="):
                yield number, cells
    except csv.Error as error:
        raise DensenasError(f"{path}, row {number + 1}: {error}. Check its quotes.") from None


class _Entry(NamedTuple):
    label: str
    split: str
    group: str
    teacher: str


def _entries(path: Path, split: str, reader: Reader) -> Iterator[tuple[int, str, _Entry]]:
    """Each image's row, and its path from the sheet's folder. `split` is the default."""
    numbered = list(sheet_rows(path))
    header = numbered.pop(0)[1] if numbered and is_header(numbered[0][1]) else None
    if not numbered:
        raise DensenasError(f"{path} is empty. List a path and a label on each line.")
    width = len(header or numbered[0][1])
    rows = [cells + [""] * (width - len(cells)) for _, cells in numbered]
    columns, locator, unmarked = find_columns(path, header, rows, reader), Locator(path.parent), 0
    needed = [columns.image, *([] if columns.labels[1:] else columns.labels)]
    needed += [] if columns.split is None else [columns.split]
    groups = unmerged(["" if columns.group is None else row[columns.group] for row in rows], reader)
    for (number, _), cells, group in zip(numbered, rows, groups, strict=True):
        if any(cells[width:]) or not all(cells[i] for i in needed):
            raise DensenasError(
                f"{path}, row {number}: a cell is empty, missing or extra. Complete the row, and "
                "put quotes around a name that holds the separator."
            )
        if columns.split is not None:
            if (value := cells[columns.split]) not in columns.splits:
                raise DensenasError(
                    f"{path}, row {number}: '{value}' is not train, val or test. Correct it, or "
                    "give --no-splits."
                )
            split = columns.splits[value]
        labels = columns.labels_of(cells)
        if labels[1:]:
            raise DensenasError(
                f"{path}, row {number}: {some(labels)} are all marked. Give each image one class."
            )
        unmarked += not labels
        teacher = "" if columns.teacher is None else cells[columns.teacher]
        for label in map(composed, labels if columns.teacher is None else map(as_written, labels)):
            name = cells[columns.image].replace("\\", "/").removeprefix("./")
            yield number, locator.find(name, label, split), _Entry(label, split, group, teacher)
    if unmarked:
        reader.warnings.append(f"{unmarked:,} rows of {path} mark no class, and are left out.")
    if locator.searched:
        reader.layout.append(
            f"{locator.searched:,} of its images were found by name, below {path.parent}."
        )


def read_lists(root: Path, sheets: Mapping[Path, str], reader: Reader) -> Data:
    """`sheets` lie in or below `root`, each with the split of the rows that name none."""
    seen: dict[str, _Entry] = {}
    for path, default in sheets.items():
        prefix = "".join(f"{part}/" for part in path.parent.relative_to(root).parts)
        try:
            for number, name, entry in _entries(path, default, reader):
                if seen.setdefault(posixpath.join(prefix, name), entry) != entry:
                    raise DensenasError(
                        f"{path}, row {number}: {name} is listed twice, with different labels, "
                        "splits or groups. Keep one."
                    )
        except NoLabelColumnError:
            if default == "train":
                raise
            reader.warnings.append(f"{path} has no labels, and is left out.")
    listing: Listing = {}
    for name in sorted(seen, key=composed):
        listing.setdefault(seen[name].split, []).append((name, seen[name].label))
    data = from_listing(root, listing, reader, {name: entry.group for name, entry in seen.items()})
    teachers = {name: entry.teacher for name, entry in seen.items() if entry.teacher}
    if not teachers:
        return data
    titles = map(data.train.store.title, range(len(data.train) + len(data.test)))
    return data.with_teachers([*map(teachers.get, titles)])


def sheets_in(folder: Folder) -> list[Path]:
    """Kaggle's example of a submission has made-up labels."""
    names = (n for n in folder.entries.others if "submission" not in n.lower())
    return sorted(folder.path / name for name in names if name.lower().endswith((".csv", ".tsv")))


def find_sheets(top: Folder, reader: Reader) -> dict[Path, str]:
    """Those in `top` that are named after splits, or its only one, or those in its splits."""
    own = sheets_in(top)
    named = {path: split for path in own if (split := split_of(path.stem))}
    inner = {p: s for f in top.entries.folders if (s := split_of(f.name)) for p in sheets_in(f)}
    found = next((each for each in (named, inner) if "train" in each.values()), None)
    found = found or dict.fromkeys(own, "train")
    if len(set(found.values())) < len(found):
        raise DensenasError(
            f"{top.path} has several sheets: {some(p.relative_to(top.path) for p in found)}. Give "
            "--data the one with the labels."
        )
    return dict.fromkeys(found, "train") if reader.settings.no_splits else found
