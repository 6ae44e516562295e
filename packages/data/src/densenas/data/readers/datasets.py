"""Map-style data sets, such as those of torch and torchvision."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from PIL import Image

from densenas.core.errors import DensenasError, log
from densenas.data.files.depth import PixelRange
from densenas.data.files.image_files import UnreadableImageError, in_memory, plain
from densenas.data.files.stores import DIGEST, Digests, Indices, Store, digest
from densenas.data.sets.dataset import Data
from densenas.data.sets.images import Images


class MapDataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


@contextmanager
def _random_states_kept() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@dataclass(frozen=True)
class _DatasetStore(Store):
    dataset: MapDataset

    def open(
        self, index: int, at_least_px: int | None = None, pixel_range: PixelRange | None = None
    ) -> Image.Image:
        try:
            image = self.dataset[int(index)][0]
        except OSError as error:
            raise UnreadableImageError(f"Cannot read image {index}: {error}.") from None
        if isinstance(image, Image.Image):  # A data set's own transform decides which way is up.
            return plain(image, pixel_range)
        return in_memory(image, f"image {index}", pixel_range)

    def identity(self, index: int) -> bytes:
        return int(index).to_bytes(8)

    def content(self, index: int) -> bytes:
        # A random transform must give the same pixels each time that they are compared.
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        try:
            return self.open(index).tobytes()
        except UnreadableImageError:
            return self.identity(index)

    def digests(self, indices: Indices) -> Digests:
        with _random_states_kept():
            if all(self.content(index) == self.content(index) for index in indices[:8]):
                return super().digests(indices)
        log.warning(
            "This Dataset gives other pixels each time it is read, so a change of its images "
            "cannot be noticed. Use a new folder, or force=True, when you change them."
        )
        return np.array([digest(self.identity(index)) for index in indices], DIGEST)


def data_from_datasets(
    train: MapDataset, test: MapDataset | None = None, class_names: Sequence[str] | None = None
) -> Data:
    """Take images from data sets of (image, class number) pairs.

    Their `targets` and `classes` are used where they have them, as torchvision's do. Without
    `test`, some training images are held out. Raises `DensenasError` if an item is not an image and
    a class number.
    """

    def images(dataset: MapDataset) -> Images:
        targets = getattr(dataset, "targets", None)
        if targets is None or getattr(dataset, "target_transform", None):
            targets = [dataset[index][1] for index in range(len(dataset))]
        try:
            numbers = [int(np.asarray(target).item()) for target in targets]
        except (TypeError, ValueError):
            raise DensenasError("Each item must be an image and one class number.") from None
        return Images.of(_DatasetStore(dataset), numbers)

    sets = [images(dataset) for dataset in (train, test) if dataset is not None]
    labels = np.concatenate([part.labels for part in sets])
    names = class_names or getattr(train, "classes", None) or range(labels.max(initial=0) + 1)
    if labels.min(initial=0) < 0 or labels.max(initial=0) >= len(names):
        raise DensenasError(f"Labels must be from 0 to {len(names) - 1}. Check `class_names`.")
    return Data.of(sets[0], sets[1] if sets[1:] else None, [str(name) for name in names])
