"""A trained model's answers for image files, folders of them, and images in memory."""

import io
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from densenas.core.errors import DensenasError
from densenas.core.networks.model import Model
from densenas.core.networks.model_files import answering, load_model
from densenas.core.storage.writing import StrPath, write_new
from densenas.data.image_files import (
    UnreadableImageError,
    decode,
    in_memory,
    resized,
)
from densenas.data.readers.tree import Folder
from densenas.train.tasks import task_of
from densenas.train.tasks.classification import Classified
from densenas.train.tasks.detection import Detected
from densenas.train.tasks.drawing import draw_boxes

AnyImage = StrPath | Image.Image | NDArray[np.generic] | Tensor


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


def _as_model(model: Model | StrPath) -> Model:
    return answering(model if isinstance(model, Model) else load_model(model))


def answers(model: Model, images: AnyImage | Iterable[AnyImage], top: int = 5) -> Iterator[Any]:
    """Those of the model's task, in order."""
    settings, task = model.preprocessing, task_of(model.architecture)
    for path, source in _each(images):
        try:
            if isinstance(source, str | os.PathLike):
                image = decode(Path(source), path, None, settings.pixel_range)
            else:
                image = in_memory(source, path, settings.pixel_range)
            pixels = torch.tensor(resized(image, settings)) / 255
        except UnreadableImageError as error:
            yield task.no_answer(path, str(error))
            continue
        values = (pixels - torch.tensor(settings.mean)) / torch.tensor(settings.std)
        with torch.no_grad():
            outputs = model.network(values.permute(2, 0, 1)[None])
        yield task.answer(model, path, outputs, image.size, top)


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
    if (model := _as_model(model)).architecture.finds_boxes:
        raise DensenasError("This model finds boxes. Call `detect`.")
    return [*answers(model, images, top)]


def detect(model: Model | StrPath, images: AnyImage | Iterable[AnyImage]) -> list[Detected]:
    """Find the boxes that reach the model's threshold. The arguments are those of `classify`.

    Returns:
        An answer for each image, in order, with its boxes in that image's own pixels.

    Raises:
        DensenasError: The model is missing, damaged or a classifier, a folder holds no images, or
            an array is no image.
    """
    if not (model := _as_model(model)).architecture.finds_boxes:
        raise DensenasError("This model is a classifier, and finds no boxes. Call `classify`.")
    return [*answers(model, images)]


def save_drawings(model: Model, found: Sequence[Detected], folder: Path, force: bool) -> None:
    """A copy of each image file with its boxes, under the part of its path that tells it apart."""
    paths = [Path(os.path.normpath(Path(one.image).absolute())) for one in found]
    common = os.path.commonpath([path.parent for path in paths])
    for one, path in zip(found, paths, strict=True):
        if not one.error:
            image = decode(path, one.image, None, model.preprocessing.pixel_range).convert("RGB")
            draw_boxes(image, ((box.xyxy, f"{box.label} {box.score:.0%}") for box in one.boxes))
            image.info = {}
            image.save(content := io.BytesIO(), "JPEG", quality=90)
            write_new(folder / f"{path.relative_to(common)}.boxes.jpg", content.getvalue(), force)
