"""Edge Impulse's export, whose labels are in files called `info.labels`."""

from pathlib import Path

from pydantic import ConfigDict

from densenas.core.storage.files import read_json
from densenas.core.storage.records import Record
from densenas.data.readers.listing import from_listing
from densenas.data.readers.reader import Listing, Reader, composed, split_of
from densenas.data.readers.tree import Folder
from densenas.data.sets.dataset import Data

INFO = "info.labels"
_MAX_BYTES = 2**28


class _Open(Record):
    model_config = ConfigDict(extra="ignore")


class _Label(_Open):
    label: str | None = None


class _File(_Open):
    path: str
    category: str = ""
    label: _Label = _Label()


class _Info(_Open):
    files: tuple[_File, ...]


def info_files(root: Folder) -> list[Path]:
    """That of the whole export, or else those of its splits."""
    for top in root.wrappers():
        for folders in ([top], [each for each in top.children if split_of(each.name)]):
            if found := [each.path / INFO for each in folders if INFO in each.entries.others]:
                return found
    return []


def read_impulse(root: Path, paths: list[Path], reader: Reader) -> Data:
    found: dict[str, tuple[str, str]] = {}
    unlabelled = 0
    for path in paths:
        files = _Info.parse(read_json(path, _MAX_BYTES), str(path)).files
        for file in files:
            name = (path.parent.relative_to(root) / file.path.replace("\\", "/")).as_posix()
            split = split_of(file.category) or split_of(path.parent.name) or "train"
            if file.label.label:
                found[name] = composed(file.label.label), split
            unlabelled += not file.label.label
    if unlabelled:
        reader.warnings.append(f"{unlabelled:,} images have no label in {INFO}, and are left out.")
    reader.layout.append(f"The labels are in Edge Impulse's {INFO}.")
    splits = {split for _, split in found.values()}
    has_splits, listing = "train" in splits and not reader.settings.no_splits, Listing()
    for name, (label, split) in sorted(found.items()):
        listing.setdefault(split if has_splits else "train", []).append((name, label))
    return from_listing(root, listing, reader)
