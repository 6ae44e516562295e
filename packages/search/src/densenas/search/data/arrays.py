"""Images that are already in memory: MedMNIST's `.npz`, and map-style data sets."""

import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL import Image
from torch import Tensor

from densenas.core.errors import DensenasError
from densenas.search.data.decoding import UnreadableImageError, plain
from densenas.search.data.folders import merge_splits, number_classes
from densenas.search.data.images import ArrayStore, Data, Images, Pixels, Store


def _arrays(path: Path, stored: Any, split: str) -> list[tuple[Pixels, list[str]]]:
    if f"{split}_images" not in stored and split != "train":
        return []
    if not {f"{split}_images", f"{split}_labels"} <= stored.keys():
        raise DensenasError(
            f"{path} holds {list(stored)}. It needs {split}_images and {split}_labels."
        )
    pixels, labels = stored[f"{split}_images"], stored[f"{split}_labels"]
    pixels = pixels[..., None] if pixels.ndim == 3 else pixels
    if pixels.dtype != np.uint8 or pixels.ndim != 4 or pixels.shape[-1] not in (1, 3):
        raise DensenasError(
            f"{split}_images in {path} is {pixels.dtype} {pixels.shape}. Save 2D images as uint8 "
            "[N, height, width] or [N, height, width, 3]."
        )
    if labels.size != len(pixels):
        raise DensenasError(
            f"{split}_labels in {path} has the shape {labels.shape}. Give one class for each of "
            f"the {len(pixels)} images."
        )
    return [(pixels, [str(label) for label in labels.ravel().tolist()])]


def read_npz(path: Path) -> Data:
    try:
        with np.load(path, allow_pickle=False) as stored:
            splits = merge_splits({s: _arrays(path, stored, s) for s in ("train", "val", "test")})
        stores = [ArrayStore(np.concatenate([p for p, _ in parts])) for parts in splits if parts]
    except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise DensenasError(
            f"{path} is truncated, or holds more than plain arrays of one image size "
            f"({type(error).__name__}). Save it again with numpy.savez."
        ) from None
    train, test = ([(0, name) for _, names in parts for name in names] for parts in splits)
    class_names, labels = number_classes(train, test)
    sets = [Images.of(store, numbers) for store, numbers in zip(stores, labels, strict=False)]
    return Data.of(sets[0], sets[1] if test else None, class_names)


class MapDataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


@dataclass(frozen=True)
class _DatasetStore(Store):
    dataset: MapDataset

    def open(self, index: int, at_least_px: int | None = None) -> Image.Image:
        try:
            image = self.dataset[int(index)][0]
        except OSError as error:
            raise UnreadableImageError(f"Cannot read image {index}: {error}.") from None
        if isinstance(image, Image.Image):
            return plain(image)
        if isinstance(image, Tensor):
            image = (image.movedim(0, -1) if image.dim() == 3 else image).numpy(force=True)
        if image.dtype.kind == "f" and image.min() >= 0 and image.max() <= 1:
            image = (255 * image).round().astype(np.uint8)
        image = image[..., 0] if image.ndim == 3 and image.shape[-1] == 1 else image
        if image.dtype != np.uint8 or image.shape[2:] not in ((), (3,), (4,)):
            raise DensenasError(
                f"Image {index} is {image.dtype} {image.shape}. Give PIL images, HWC arrays or CHW "
                "tensors, as uint8 or from 0 to 1, and leave normalising out of the transform."
            )
        return plain(Image.fromarray(image))

    def identity(self, index: int) -> bytes:
        return int(index).to_bytes(8)


def data_from_datasets(
    train: MapDataset, test: MapDataset | None = None, class_names: Sequence[str] | None = None
) -> Data:
    """From data sets of (image, class number) pairs.

    Their `targets` and `classes` are used where they have them, as torchvision's do.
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
