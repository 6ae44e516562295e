"""The IDX files of the MNIST family."""

import gzip
import math
import zlib
from pathlib import Path
from typing import IO, cast

from densenas.core.errors import DensenasError
from densenas.search.data.dataset import Data
from densenas.search.data.images import Images
from densenas.search.data.readers.unpacking import check_size, unpacked
from densenas.search.data.stores import ArrayStore, Pixels


def _find_idx(folder: Path, split: str, kind: str) -> Path | None:
    found = sorted(path for path in folder.glob(f"*{split}-{kind}[-.]idx*") if path.is_file())
    return next((path for path in found if not path.name.startswith(".")), None)


def holds_idx(folder: Path) -> bool:
    return _find_idx(folder, "train", "images") is not None


def _read_idx(path: Path, axes: int) -> Pixels:
    try:
        with cast(
            IO[bytes], gzip.open(path) if path.suffix == ".gz" else path.open("rb")
        ) as stream:
            if stream.read(4) != bytes([0, 0, 8, axes]):
                raise DensenasError(
                    f"{path} is truncated, or not an IDX file of bytes. Fetch it again."
                )
            dims = [int.from_bytes(stream.read(4)) for _ in range(axes)]
            check_size(path, math.prod(dims), dims[0])
            return unpacked([(stream, math.prod(dims))]).reshape(dims)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DensenasError(f"{path} is truncated or damaged ({error}). Fetch it again.") from None


def read_idx(folder: Path, class_names: tuple[str, ...] | None = None) -> Data:
    def split(name: str) -> Images | None:
        images, labels = _find_idx(folder, name, "images"), _find_idx(folder, name, "labels")
        if images is None:
            return None
        if labels is None:
            raise DensenasError(f"{images} has no labels file beside it. Add that file.")
        pixels, values = _read_idx(images, 3), _read_idx(labels, 1)
        if len(pixels) != len(values):
            raise DensenasError(
                f"{images} has {len(pixels)} images, and {labels.name} {len(values)} labels. "
                "Fetch both again."
            )
        return Images.of(ArrayStore(pixels[..., None]), values)

    train, test = split("train"), split("t10k") or split("test")
    if not train:
        raise DensenasError(f"{folder} holds no training images. Check the path.")
    classes = 1 + max(int(part.labels.max()) for part in (train, test) if part)
    return Data.of(train, test, class_names or [str(label) for label in range(classes)])
