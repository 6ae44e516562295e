"""Data sets by name: bundled, installed by the system, or downloaded once."""

import hashlib
import http.client
import urllib.request
from collections.abc import Callable
from pathlib import Path

from densenas.core.errors import DensenasError
from densenas.core.progress import Progress
from densenas.core.storage.files import cache_folder
from densenas.core.storage.writing import write_atomic
from densenas.data.readers.benchmark_files import holds_idx, read_cifar, read_idx
from densenas.data.sets.dataset import Data

SAMPLE = Path(__file__).parent.with_name("sample")
DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
_FASHION_URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
_FASHION_MD5 = {
    "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
}
_FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_CIFAR_URL = "https://www.cs.toronto.edu/~kriz"


def download(url: str, md5: str, path: Path) -> Path:
    """Fetch `url` unless `path` already holds it. The checksums are the publishers' own."""

    def intact(content: bytes) -> bool:
        return hashlib.md5(content, usedforsecurity=False).hexdigest() == md5

    if path.exists() and intact(path.read_bytes()):
        return path
    fix = f"Try again, or fetch it yourself and save it as {path}."
    content = bytearray()
    try:
        with (
            urllib.request.urlopen(url, timeout=60) as response,
            Progress(f"Downloading {path.name}", (response.length or 0) >> 20, "MB") as bar,
        ):
            while chunk := response.read(2**20):
                content += chunk
                bar.update(len(chunk) >> 20)
    except (OSError, http.client.HTTPException) as error:
        raise DensenasError(f"Cannot download {url} ({error}). {fix}") from None
    if not intact(bytes(content)):
        raise DensenasError(f"What came from {url} does not match its checksum. {fix}")
    write_atomic(path, bytes(content))
    return path


def _fashion_mnist() -> Data:
    folder = DEBIAN_FASHION_MNIST
    if not holds_idx(folder):
        folder = cache_folder() / "fashion-mnist"
        for name, md5 in _FASHION_MD5.items():
            download(f"{_FASHION_URL}/{name}", md5, folder / name)
    return read_idx(folder, _FASHION_CLASSES)


def _cifar(name: str, md5: str) -> Data:
    return read_cifar(download(f"{_CIFAR_URL}/{name}", md5, cache_folder() / name))


NAMED: dict[str, Callable[[], Data]] = {
    "sample": lambda: read_idx(SAMPLE, _FASHION_CLASSES),
    "fashion-mnist": _fashion_mnist,
    "cifar10": lambda: _cifar("cifar-10-binary.tar.gz", "c32a1d4ab5d03f1284b67883e8d87530"),
    "cifar100": lambda: _cifar("cifar-100-binary.tar.gz", "03b5dce01913d631647c71ecec9e9cb8"),
}
