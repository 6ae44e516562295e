"""CIFAR's binary batches."""

import tarfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from densenas.core.errors import DensenasError
from densenas.search.data.dataset import Data
from densenas.search.data.images import Images
from densenas.search.data.stores import ArrayStore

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
            if (
                member.name.endswith(suffixes)
                and member.isfile()
                and (stream := archive.extractfile(member))
            ):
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
