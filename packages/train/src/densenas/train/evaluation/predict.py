"""A trained model's answers for image files, folders of them, and images in memory."""

import io
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from densenas.core.errors import DensenasError
from densenas.core.networks.model import Model
from densenas.core.sources.pretrained.description import ModelFile
from densenas.core.storage.writing import StrPath, write_new
from densenas.data.files.image_files import (
    UnreadableImageError,
    decode,
    in_memory,
)
from densenas.data.files.videos import frame_name, is_video, sampled_frames
from densenas.data.readers.tree import Folder
from densenas.train.tasks.classification.task import Classified
from densenas.train.tasks.detection.drawing import draw_boxes
from densenas.train.tasks.detection.task import Detected
from densenas.train.tasks.results import Answer
from densenas.train.teachers.predictor import Predictor, load_predictor

AnyImage = StrPath | Image.Image | NDArray[np.generic] | Tensor
_TRIED_FRAMES = 8


def _sources(images: AnyImage | Iterable[AnyImage]) -> Iterator[tuple[str, AnyImage]]:
    """Each image or video, with its name."""
    one_array = isinstance(images, np.ndarray | Tensor) and images.ndim < 4
    alone = one_array or isinstance(images, str | os.PathLike | Image.Image)
    for number, source in enumerate(cast(Iterable[AnyImage], [images] if alone else images)):
        if not isinstance(source, str | os.PathLike):
            yield f"image {number}", source
        elif not (root := Path(source)).is_dir():
            yield str(source), source
        elif names := sorted(Folder(root).images(root, with_videos=True)):
            yield from ((str(root / name), root / name) for name in names)
        else:
            raise DensenasError(f"{root} holds no images. Check the path.")


def _frames(
    model: Predictor, images: AnyImage | Iterable[AnyImage]
) -> Iterator[tuple[str, Image.Image | UnreadableImageError]]:
    """Each with the name that its answer gets."""
    pixel_range = model.preprocessing.pixel_range
    for name, source in _sources(images):
        try:
            if not isinstance(source, str | os.PathLike):
                yield name, in_memory(source, name, pixel_range)
            elif is_video(name):
                frames = sampled_frames(Path(source))
                yield from ((frame_name(name, number), frame) for number, frame in frames)
            else:
                yield name, decode(Path(source), name, None, pixel_range)
        except UnreadableImageError as error:
            yield name, error


def _answer(model: Predictor, name: str, image: Image.Image, top: int) -> Answer:
    (outputs, unknown), task, point = model.outputs_for(image), model.task, model.operating_point
    passes = point and not unknown and bool(task.defect_scores(outputs, model) < point.reject_from)
    answer = task.answer(model, name, outputs, image.size, top)
    return answer.replace(unknown=unknown, passes=passes)


def answers(model: Predictor, images: AnyImage | Iterable[AnyImage], top: int = 5) -> Iterator[Any]:
    """Those of the model's task, in order."""
    frames = _frames(model, images)
    first = [*islice(frames, _TRIED_FRAMES if model.detector else 0)]
    model = model.tried_on(image for _, image in first if isinstance(image, Image.Image))
    for name, image in chain(first, frames):
        try:
            if isinstance(image, UnreadableImageError):
                raise image
            yield _answer(model, name, image, top)
        except UnreadableImageError as error:
            refused = model.task.no_answer(name, str(error))
            yield refused.replace(passes=False if model.operating_point else None)


def classify(
    model: Model | StrPath | ModelFile, images: AnyImage | Iterable[AnyImage], top: int = 5
) -> list[Classified]:
    """Classify images.

    Args:
        model: A model, its file or its run, a checkpoint, or an ONNX file.
        images: Files, videos, folders, PIL images, HWC arrays or CHW tensors, or one of those.
            Arrays and tensors are RGB or grey, as uint8, as uint16 or from 0 to 1.
        top: How many classes to list for each.

    Returns:
        An answer for each image, in order. A folder gives one for each image in or below it, in
        the order of their paths. An image that is unreadable, or whose values lie far outside the
        model's range, has an `error`. One that is unlike the training images is `unknown`.

    Raises:
        DensenasError: The model is missing or damaged, a folder holds no images, or an array is no
            image.
    """
    if (found := load_predictor(model)).threshold is not None:
        raise DensenasError("This model finds boxes. Call `detect`.")
    return [*answers(found, images, top)]


def detect(
    model: Model | StrPath | ModelFile, images: AnyImage | Iterable[AnyImage]
) -> list[Detected]:
    """Find the boxes that reach the model's threshold. The arguments are those of `classify`.

    Returns:
        An answer for each image, in order, with its boxes in that image's own pixels.

    Raises:
        DensenasError: The model is missing, damaged or a classifier, a folder holds no images, or
            an array is no image.
    """
    if (found := load_predictor(model)).threshold is None:
        raise DensenasError("This model is a classifier, and finds no boxes. Call `classify`.")
    return [*answers(found, images)]


def save_drawings(
    model: Predictor, files: Sequence[StrPath], found: Sequence[Detected], folder: Path, force: bool
) -> None:
    """A copy of each image with its boxes, under the part of its path that tells it apart."""
    paths = [Path(os.path.normpath(Path(one.image).absolute())) for one in found]
    common = os.path.commonpath([path.parent for path in paths])
    for one, path, (_, frame) in zip(found, paths, _frames(model, files), strict=True):
        if isinstance(frame, Image.Image) and not one.error:
            image = frame.convert("RGB")
            draw_boxes(image, ((box.xyxy, f"{box.label} {box.score:.0%}") for box in one.boxes))
            image.info = {}
            image.save(content := io.BytesIO(), "JPEG", quality=90)
            write_new(folder / f"{path.relative_to(common)}.boxes.jpg", content.getvalue(), force)
