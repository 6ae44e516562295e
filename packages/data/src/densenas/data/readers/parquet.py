"""Parquet files with a column of encoded images, as Hugging Face data sets keep them."""

import hashlib
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from densenas.core.errors import DensenasError, require
from densenas.data.files.depth import PixelRange
from densenas.data.files.image_files import decode
from densenas.data.files.stores import Indices, Store
from densenas.data.readers.columns import LABEL_COLUMNS
from densenas.data.readers.compressed import scratch_file
from densenas.data.readers.groups import group_in_path, split_data
from densenas.data.readers.listing import number_classes
from densenas.data.readers.reader import Reader, merge_splits, some, split_of
from densenas.data.readers.tree import Folder
from densenas.data.sets.dataset import Data
from densenas.data.sets.images import Images


class _BlobStore(Store):
    """Encoded images end to end in a scratch file, since Parquet cannot be read row by row."""

    encoded = True

    def __init__(self, file: IO[bytes], index: Indices) -> None:
        file.write(b"\0")  # An empty file cannot be mapped.
        file.flush()
        self._bytes, self.index = np.memmap(file, np.uint8, "r"), index  # Start, length, checksum.

    def open(
        self, index: int, at_least_px: int | None = None, pixel_range: PixelRange | None = None
    ) -> Image.Image:
        return decode(io.BytesIO(self._encoded(index)), self.title(index), at_least_px, pixel_range)

    def _encoded(self, index: int) -> bytes:
        start, length, _ = self.index[index]
        return bytes(self._bytes[start : start + length].tobytes())

    def content(self, index: int) -> bytes:
        return hashlib.sha256(self._encoded(index)).digest()  # As for the same image in a file.

    def identity(self, index: int) -> bytes:
        return bytes(self.index[index, 1:].tobytes())


def _own_files(folder: Folder) -> list[Path]:
    inner = (f for f in folder.entries.folders if f.name == "data" or split_of(f.name))
    names = ((f.path, name) for f in (folder, *inner) for name in f.entries.others)
    return sorted(path / name for path, name in names if name.lower().endswith(".parquet"))


def parquet_files(root: Folder) -> list[Path]:
    """Those of one configuration, such as `plain_text`, however deep it lies."""
    found: dict[Path, list[Path]] = {}
    for folder in root.walk():
        if not found.keys() & folder.path.parents and (files := _own_files(folder)):
            found[folder.path] = files
    if len(found) > 1:
        raise DensenasError(
            f"{root.path} has several sets of Parquet files: {some(sorted(found))}. Give --data "
            "one of them."
        )
    return next(iter(found.values()), [])


def _rows(parquet: Any, file: Path, reader: Reader) -> Iterator[tuple[bytes, str, str]]:
    """Each image, its label and its group."""
    source = parquet.ParquetFile(file)
    schema = source.schema_arrow
    image = next((field.name for field in schema if "binary" in str(field.type)), None)
    wanted = [reader.settings.label_column] if reader.settings.label_column else LABEL_COLUMNS
    label = next((name for name in wanted if name in schema.names), None)
    if image is None or label is None:
        raise DensenasError(
            f"{file} has the columns {schema.names}. It needs one of image bytes, and one named "
            "label or by --label-column."
        )
    group, pattern = reader.settings.group_column, reader.settings.group_pattern
    if group and group not in schema.names:
        raise DensenasError(f"{file} has no column '{group}'. Choose one of {schema.names}.")
    used = [*dict.fromkeys(filter(None, (image, label, group)))]
    if ignored := [name for name in schema.names if name not in used]:
        reader.warnings.append(
            f"These Parquet columns are ignored: {some(ignored)}. Give --label-column or "
            "--group-column to use one."
        )
    info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    names = info.get("features", {}).get(label, {}).get("names")
    for batch in source.iter_batches(256, columns=used):
        for row in batch.to_pylist():
            content, value = row[image], row[label]
            if isinstance(value, list):
                raise DensenasError(f"{file} has several labels an image. Give each one class.")
            # Such sets mark an unlabelled image with -1.
            if value is not None and not (names and value == -1):
                stored = content if isinstance(content, dict) else {"bytes": content}
                cell = "" if row.get(group) is None else str(row[group])
                part = group_in_path(pattern, stored.get("path") or "") if pattern else cell
                yield stored["bytes"] or b"", str(names[value] if names else value), part


def read_parquet(files: list[Path], reader: Reader) -> Data:
    """A file's name, or else its folder's, says which split it is."""
    parquet = require("pyarrow.parquet", "Install pyarrow, or the [parquet] extra.")
    index: list[tuple[int, int, int]] = []
    listing: dict[str, list[tuple[int, str]]] = {}
    groups: list[str] = []
    with scratch_file() as stream:
        for file in files:
            split = split_of(file.stem) or split_of(file.parent.name) or "train"
            split = split if files[1:] and not reader.settings.no_splits else "train"
            try:
                for content, label, group in _rows(parquet, file, reader):
                    groups.append(group)
                    listing.setdefault(split, []).append((len(index), label))
                    index.append((stream.tell(), stream.write(content), zlib.crc32(content)))
            except (ValueError, IndexError) as error:
                raise DensenasError(f"{file} is truncated or damaged ({error}).") from None
        store = _BlobStore(stream, np.array(index, np.int64))
    counts = ", ".join(f"{len(rows):,} {split}" for split, rows in listing.items())
    reader.layout.append(f"The Parquet files hold labelled images: {counts}.")
    splits = merge_splits(listing)
    class_names, labels = number_classes(*splits, reader)
    rows = [row for each in splits for row, _ in each]
    images = Images(store, np.array(rows, np.int64), np.concatenate(labels))
    return split_data(images, len(splits[1]), class_names, [groups[row] for row in rows], reader)
