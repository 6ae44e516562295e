"""A CSV or list file of image paths and labels."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

from densenas.core.errors import DensenasError
from densenas.core.files import read_text
from densenas.search.data.images import Data
from densenas.search.data.readers.listing import SPLITS, Listing, composed, from_listing

LIST_SUFFIXES = (".csv", ".tsv", ".txt", ".lst")
LABEL_COLUMNS = ("label", "labels", "class", "class_name", "category", "target", "fine_label")
_PATH_COLUMNS = (
    "path",
    "file",
    "filename",
    "file_name",
    "filepath",
    "file_path",
    "image",
    "image_path",
)
_MAX_BYTES = 2**30


def _rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each row that holds something, with its line number."""
    text = read_text(path, _MAX_BYTES)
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


def _columns(path: Path, first: list[str]) -> list[int] | None:
    """The path, label and split columns that a header names; None if `first` is an image's row."""
    names = [cell.lower().replace(" ", "_") for cell in first]
    found = [
        next((names.index(name) for name in wanted if name in names), None)
        for wanted in (_PATH_COLUMNS, LABEL_COLUMNS, ("split", "set", "subset"))
    ]
    if None not in found[:2]:
        return [index for index in found if index is not None]
    if Path(first[0]).suffix and len(first) in (2, 3):
        return None
    raise DensenasError(
        f"{path} begins with {first[:6]}. Give it the columns path, label and perhaps split, "
        "under those names or in that order."
    )


def read_list(path: Path) -> Data:
    """Paths are relative to the file's folder."""
    rows = list(_rows(path))
    if not rows:
        raise DensenasError(f"{path} is empty. List a path and a label on each line.")
    header = _columns(path, rows[0][1])
    columns, width = header or list(range(len(rows[0][1]))), len(rows[0][1])
    seen: dict[str, tuple[str, str]] = {}
    for number, cells in rows[bool(header) :]:
        if len(cells) <= max(columns) or any(cells[width:]) or not all(cells[i] for i in columns):
            raise DensenasError(
                f"{path}, row {number}: a cell is empty, missing or extra. Complete the row, and "
                "put quotes around a name that holds the separator."
            )
        name, label, split = [*(cells[index] for index in columns), "train"][:3]
        if split.lower() not in SPLITS:
            raise DensenasError(f"{path}, row {number}: '{split}' is not train, val or test.")
        name, entry = name.replace("\\", "/"), (composed(label), SPLITS[split.lower()])
        if seen.setdefault(name.removeprefix("./"), entry) != entry:
            raise DensenasError(
                f"{path}, row {number}: {name} is listed twice, with different labels or splits. "
                "Keep one."
            )
    listing: Listing = {}
    for name in sorted(seen, key=composed):
        label, split = seen[name]
        listing.setdefault(split, []).append((name, label))
    return from_listing(path.parent, listing)
