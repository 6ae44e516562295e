"""Any ONNX classifier, as a module from our normalised images to logits."""

import json
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from densenas.core.errors import DensenasError
from densenas.core.sources.model_header import Preprocessing
from densenas.core.spaces.architecture import Size
from densenas.core.storage.records import Record
from densenas.latency.backends.onnxruntime.runtime import plain_session
from densenas.latency.measuring.shipped import check_whole

_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(uint8)": np.uint8}


class OnnxFile(Record):
    """An ONNX classifier, and what its metadata does not say. Our own files need only the path."""

    path: str
    """The file."""
    mean: tuple[float, ...] | None = None
    """What is subtracted from each channel, for values from 0 to 1. A uint8 input needs none."""
    std: tuple[float, ...] | None = None
    """What each channel is then divided by."""
    input_size: Size | None = None
    """One side, or (height, width), if the file takes any size."""
    crop_fraction: float | None = Field(default=None, gt=0, le=1)
    """The share of the centre that it sees. By default, the whole frame."""
    classes: tuple[str, ...] | None = None
    """The names of its outputs. By default, the data's classes in their order."""
    bgr: bool = False
    """Whether it takes OpenCV's order of colours. `mean` and `std` are always in RGB's."""

    def __str__(self) -> str:
        return self.path


class _OnnxNetwork(nn.Module):
    def __init__(self, session: Any, how: Preprocessing, channels_last: bool, bgr: bool) -> None:
        super().__init__()
        self._session, [self._input] = session, session.get_inputs()
        self._how, self._channels_last, self._bgr = how, channels_last, bgr

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def forward(self, images: Tensor) -> Tensor:
        x, dims, dtype = images.numpy(force=True), self._input.shape, _TYPES[self._input.type]
        if dtype is np.uint8:
            mean, std = (np.reshape(v, (-1, 1, 1)) for v in (self._how.mean, self._how.std))
            x = (255 * (x * std + mean)).round().clip(0, 255)
        x = (x[:, ::-1] if self._bgr else x)[:, : dims[3 if self._channels_last else 1]]
        x = np.ascontiguousarray(x.transpose(0, 2, 3, 1) if self._channels_last else x, dtype)
        size = dims[0] if isinstance(dims[0], int) and dims[0] > 0 else len(x)
        batches = np.resize(x, (-(-len(x) // size), size, *x.shape[1:]))
        outputs = [self._session.run(None, {self._input.name: batch})[0] for batch in batches]
        found = np.concatenate(outputs, dtype=np.float32)[: len(x)].reshape(len(x), -1)
        if found.min() >= 0 and np.allclose(found.sum(1), 1, atol=1e-2):  # It ends in a softmax.
            found = np.log(found.clip(1e-20))
        return torch.from_numpy(found).to(images.device)


def _preprocessing(
    file: OnnxFile, stored: str | None, channels: int, size: list[Any], takes_pixels: bool
) -> Preprocessing:
    known: dict[str, object] = json.loads(stored) if stored else {}
    if takes_pixels and not known:
        known = {"mean": [0] * channels, "std": [1] * channels}
    known |= file.model_dump(
        include={"mean", "std", "input_size", "crop_fraction"}, exclude_none=True
    )
    if all(isinstance(side, int) and side > 0 for side in size):
        known["input_size"] = size
    if missing := [key for key in ("mean", "std", "input_size") if key not in known]:
        flags = " and ".join(f"--onnx-{key.removeprefix('input_')}" for key in missing)
        raise DensenasError(
            f"{file} does not say how it takes its images. Give {flags}. Most models have "
            "--onnx-mean 0.485,0.456,0.406 --onnx-std 0.229,0.224,0.225."
        )
    how = Preprocessing.parse(known, str(file))
    if (
        len(how.mean) != len(how.std)
        or how.frame_channels != channels != len(how.mean)
        or not all(how.std)
    ):
        raise DensenasError(
            f"{file} takes {channels} channels. Give that many in --onnx-mean and --onnx-std."
        )
    return how


def read_onnx(file: OnnxFile) -> tuple[nn.Module, tuple[str, ...], Preprocessing, float]:
    """Its network, its classes, its preprocessing and its temperature."""
    if not (path := Path(file.path)).is_file():
        raise DensenasError(f"No file {path}. Check the path.")
    check_whole(path)
    session = plain_session(path)
    inputs, stored = session.get_inputs(), session.get_modelmeta().custom_metadata_map
    dims = inputs[0].shape if len(inputs) == 1 and inputs[0].type in _TYPES else []
    if len(dims) != 4 or not {dims[1], dims[3]} & {1, 3}:
        raise DensenasError(
            f"{path} is no image classifier: it must take one batch of grey or colour images."
        )
    last = dims[1] not in (1, 3)
    channels, size = (dims[3], dims[1:3]) if last else (dims[1], dims[2:])
    ours = stored if session.get_modelmeta().producer_name == "densenas" else {}
    how = _preprocessing(file, ours.get("preprocessing"), channels, size, "uint8" in inputs[0].type)
    network = _OnnxNetwork(session, how, last, file.bgr or ours.get("input", "").endswith("BGR"))
    count = network(torch.zeros(1, len(how.mean), *how.input_size)).shape[1]
    names = file.classes or json.loads(ours.get("class_names", "[]")) or [*map(str, range(count))]
    if len({*names}) != count:
        raise DensenasError(f"{path} has {count} outputs. Give as many different --onnx-classes.")
    return network, tuple(names), how, float(ours.get("temperature", 1))
