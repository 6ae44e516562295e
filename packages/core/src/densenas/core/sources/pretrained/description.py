"""What someone else's model takes and gives, as its file or its user says."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from densenas.core.errors import DensenasError
from densenas.core.sources.model_header import Preprocessing
from densenas.core.sources.pretrained.class_names import listed_names
from densenas.core.spaces.architecture import Size
from densenas.core.storage.records import Record
from densenas.core.storage.writing import StrPath

# The names that training scripts have for each field.
_SAVED_AS = {
    "mean": ("mean", "image_mean", "img_mean", "norm_mean", "pixel_mean"),
    "std": ("std", "image_std", "img_std", "norm_std", "pixel_std"),
    "input_size": ("input_size", "img_size", "image_size", "imgsz", "val_crop_size", "crop_size"),
    "crop_fraction": ("crop_pct", "crop_fraction"),
}
_SIDES_PX = range(16, 4097)


class ModelFile(Record):
    """A checkpoint or an ONNX classifier, and what its file does not say, or says wrongly."""

    path: str
    """The file. Our own files need nothing else."""
    mean: tuple[float, ...] | None = None
    """What is subtracted from each channel, for values from 0 to 1. A uint8 input needs none."""
    std: tuple[float, ...] | None = None
    """What each channel is then divided by."""
    input_size: Size | None = None
    """One side, or (height, width), if the file takes any size."""
    crop_fraction: float | None = Field(default=None, gt=0, le=1)
    """The share of the centre that it sees. By default, the whole frame."""
    classes: tuple[str, ...] | None = None
    """The names of its outputs. By default those in the file, or else the data's."""
    bgr: bool = False
    """Whether it takes OpenCV's order of colours. `mean` and `std` are always in RGB's."""

    def __str__(self) -> str:
        return self.path

    @property
    def is_onnx(self) -> bool:
        return self.path.lower().endswith(".onnx")

    def flag(self, field: str) -> str:
        word = field.removeprefix("input_").removesuffix("_fraction")
        return f"--{'onnx' if self.is_onnx else 'checkpoint'}-{word}"

    def completed(self, facts: Mapping[str, Any], channels: int, outputs: int) -> "ModelFile":
        """With what the file stores beside its weights, wherever the user has said nothing."""
        saved = {key.rpartition(".")[2]: value for key, value in facts.items() if value is not None}
        stored = ModelFile(path=self.path)
        for field, keys in _SAVED_AS.items():
            for key in (key for key in keys if key in saved and getattr(stored, field) is None):
                # A script may mean something else by the same word.
                with suppress(DensenasError, TypeError, ValueError):
                    stored = stored.replace(**{field: _read(field, saved[key], channels)})
        found = stored._from_0_to_1().model_dump(include={*_SAVED_AS})
        file = self.replace(**{k: v for k, v in found.items() if getattr(self, k) is None})
        if self.classes and not len({*self.classes}) == len(self.classes) == outputs:
            raise DensenasError(
                f"{self} tells {outputs} classes apart. Give as many different names in "
                f"{self.flag('classes')}."
            )
        listed = (names for names in listed_names(facts) if len(names) == outputs)
        return file.replace(classes=self.classes or next(listed, None))

    def _from_0_to_1(self) -> "ModelFile":
        """A mean and a deviation share their unit. One of over 1 is for pixels from 0 to 255."""
        if not max(map(abs, (*(self.mean or ()), *(self.std or ()))), default=0) > 1:
            return self
        if 0 < max(self.mean or (0,)) <= 1:  # They disagree, so the user must say.
            return self.replace(mean=None, std=None)
        return self.replace(
            **{k: v and [each / 255 for each in v] for k, v in self if k in ("mean", "std")}
        )

    def preprocessing(self, defaults: Mapping[str, Any], channels: int) -> Preprocessing:
        known = {**defaults, **self.model_dump(include={*_SAVED_AS}, exclude_none=True)}
        if missing := [key for key in ("mean", "std", "input_size") if key not in known]:
            usual = (
                f" Most models have {self.flag('mean')} 0.485,0.456,0.406 {self.flag('std')} "
                "0.229,0.224,0.225."
            )
            raise DensenasError(
                f"{self} does not say how it takes its images. Give "
                f"{' and '.join(map(self.flag, missing))}.{usual * ('mean' in missing)}"
            )
        how = Preprocessing.parse(known, str(self))
        fits = channels in (how.frame_channels, len(how.mean))
        if not (fits and len(how.mean) == len(how.std) and all(how.std)):
            raise DensenasError(
                f"{self} takes {channels} channels. Give that many in {self.flag('mean')} and "
                f"{self.flag('std')}, with no 0 in the second."
            )
        return how


def _read(field: str, saved: Any, channels: int) -> object:
    parts = saved.strip("[]()").split(",") if isinstance(saved, str) else saved
    values = np.asarray(parts, float).ravel()
    if field == "crop_fraction":
        return values.item()
    if field == "input_size":
        sides = [int(side) for side in values if side in _SIDES_PX]  # Without the channels.
        return (sides[0], sides[-1]) if sides else None
    if len(values) != channels and np.ndim(parts) == 0:
        return None
    return np.broadcast_to(values, channels).tolist()


_DESCRIBED: ContextVar[tuple[ModelFile, ...]] = ContextVar("described", default=())


@contextmanager
def describing(*files: ModelFile) -> Iterator[None]:
    """Inside this block, each file is read as it is described, wherever its path is given."""
    token = _DESCRIBED.set((*files, *_DESCRIBED.get()))
    try:
        yield
    finally:
        _DESCRIBED.reset(token)


def description_of(source: StrPath | ModelFile) -> ModelFile:
    if isinstance(source, ModelFile):
        return source
    same = (f for f in _DESCRIBED.get() if Path(f.path).resolve() == Path(source).resolve())
    return next(same, ModelFile(path=str(source)))
