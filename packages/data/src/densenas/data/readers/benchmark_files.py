"""The IDX files of the MNIST family, and CIFAR's binary batches."""

import gzip
import math
import tarfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO, cast

import numpy as np

from densenas.core.errors import DensenasError
from densenas.data.files.stores import ArrayStore, Pixels
from densenas.data.readers.compressed import check_size, unpacked
from densenas.data.sets.dataset import Data
from densenas.data.sets.images import Images


def _find_idx(folder: Path, split: str, kind: str) -> Path | None:
    found = sorted(path for path in folder.glob(f"*{split}-{kind}[-.]idx*") if path.is_file())
    return next((path for path in found if not path.name.startswith(".")), None)


def holds_idx(folder: Path) -> bool:
    return _find_idx(folder, "train", "images") is not None


def _read_idx(path: Path, axes: int) -> Pixels:
    try:
        opener = gzip.open if path.suffix == ".gz" else open
        with cast(IO[bytes], opener(path, "rb")) as stream:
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


_CIFAR_PIXELS = 3 * 32 * 32
_MOST_BYTES = 2**28  # Either set has 185 MB.


def holds_cifar(path: Path) -> bool:
    names = ("data_batch_1.bin", "train.bin", "data_batch_1", "meta")
    return path.name.endswith(".tar.gz") or any((path / name).is_file() for name in names)


def read_cifar(path: Path) -> Data:
    """The binary version of CIFAR-10 or CIFAR-100, as its archive or unpacked."""
    try:
        files = _unpacked(path)
    except (OSError, EOFError, zlib.error, tarfile.TarError) as error:
        raise DensenasError(f"{path} is truncated or damaged ({error}). Fetch it again.") from None
    if "train.bin" in files:
        return _cifar(path, files, ["train.bin"], "test.bin", "fine_label_names.txt", 2)
    if "data_batch_1.bin" in files:
        batches = [f"data_batch_{number}.bin" for number in range(1, 6)]
        return _cifar(path, files, batches, "test_batch.bin", "batches.meta.txt", 1)
    raise DensenasError(
        f"{path} is not CIFAR's binary version. The Python version is pickled, which is never "
        "read: use --data cifar10 or cifar100. Unpack any other archive first."
    )


def _unpacked(path: Path) -> dict[str, bytes]:
    suffixes = (".bin", ".txt")
    if path.is_dir():
        found = [file for file in path.iterdir() if file.suffix in suffixes]
        _check_size(path, sum(file.stat().st_size for file in found))
        return {file.name: file.read_bytes() for file in found}
    files = {}
    with tarfile.open(path) as archive:
        for member in archive:
            _check_size(path, member.offset_data + member.size)
            is_wanted = member.name.endswith(suffixes) and member.isfile()
            if is_wanted and (stream := archive.extractfile(member)):
                files[Path(member.name).name] = stream.read()
    return files


def _check_size(path: Path, held_bytes: int) -> None:
    if held_bytes > _MOST_BYTES:
        raise DensenasError(
            f"{path} holds over {_MOST_BYTES >> 20} MB, so it is not CIFAR's binary version. "
            "Unpack any other archive first."
        )


def _cifar(
    path: Path, files: Mapping[str, bytes], train: list[str], test: str, names: str, labels: int
) -> Data:
    def content(name: str) -> bytes:
        row_bytes = 1 if name == names else labels + _CIFAR_PIXELS
        if not files.get(name) or len(files[name]) % row_bytes:
            raise DensenasError(f"{name} in {path} is missing or truncated. Fetch it again.")
        return files[name]

    def split(parts: list[str]) -> Images:
        rows = np.frombuffer(b"".join(map(content, parts)), np.uint8)
        rows = rows.reshape(-1, labels + _CIFAR_PIXELS)
        pixels = rows[:, labels:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        return Images.of(ArrayStore(np.ascontiguousarray(pixels)), rows[:, labels - 1])

    return Data.of(split(train), split([test]), content(names).decode().split())
