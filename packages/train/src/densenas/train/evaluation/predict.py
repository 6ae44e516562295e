"""A trained model's answers for image files, folders of them, and images in memory."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from densenas.core.errors import DensenasError
from densenas.core.networks.model import Model
from densenas.core.networks.model_files import answering, load_model
from densenas.core.storage.records import Record
from densenas.core.storage.writing import StrPath
from densenas.data.image_files import (
    UnreadableImageError,
    decode,
    in_memory,
    resized,
)
from densenas.data.readers.tree import Folder

AnyImage = StrPath | Image.Image | NDArray[np.generic] | Tensor


class Classified(Record):
    """`probabilities` holds the likeliest classes, best first. An unreadable image has `error`."""

    image: str
    label: str | None
    probabilities: dict[str, float]
    error: str | None = None


def _each(images: AnyImage | Iterable[AnyImage]) -> Iterator[tuple[str, AnyImage]]:
    """Each image, with the name that its answer gets."""
    one_array = isinstance(images, np.ndarray | Tensor) and images.ndim < 4
    alone = one_array or isinstance(images, str | os.PathLike | Image.Image)
    for number, source in enumerate(cast(Iterable[AnyImage], [images] if alone else images)):
        if not isinstance(source, str | os.PathLike):
            yield f"image {number}", source
        elif not (root := Path(source)).is_dir():
            yield str(source), source
        elif names := sorted(Folder(root).images(root)):
            yield from ((str(root / name), root / name) for name in names)
        else:
            raise DensenasError(f"{root} holds no images. Check the path.")


@torch.no_grad()
def classify(
    model: Model | StrPath, images: AnyImage | Iterable[AnyImage], top: int = 5
) -> list[Classified]:
    """Classify images.

    Args:
        model: A model, its file or its run.
        images: Files, folders, PIL images, HWC arrays or CHW tensors, or one of those. Arrays and
            tensors are RGB or grey, as uint8, as uint16 or from 0 to 1.
        top: How many classes to list for each.

    Returns:
        An answer for each image, in order. A folder gives one for each image in or below it, in
        the order of their paths. An image that is unreadable, or whose values lie far outside the
        model's range, has an `error`.

    Raises:
        DensenasError: The model is missing or damaged, a folder holds no images, or an array is no
            image.
    """
    model = answering(model if isinstance(model, Model) else load_model(model))
    settings, names = model.preprocessing, model.class_names
    results = []
    for path, source in _each(images):
        try:
            if isinstance(source, str | os.PathLike):
                image = decode(Path(source), path, None, settings.pixel_range)
            else:
                image = in_memory(source, path, settings.pixel_range)
            pixels = torch.tensor(resized(image, settings)) / 255
        except UnreadableImageError as error:
            results.append(Classified(image=path, label=None, probabilities={}, error=str(error)))
            continue
        values = (pixels - torch.tensor(settings.mean)) / torch.tensor(settings.std)
        shares = (model.network(values.permute(2, 0, 1)[None])[0] / model.temperature).softmax(0)
        best = {names[i]: float(shares[i]) for i in shares.argsort(descending=True)[: max(top, 1)]}
        results.append(Classified(image=path, label=next(iter(best)), probabilities=best))
    return results
