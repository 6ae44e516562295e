"""A trained model: one safetensors file with its architecture, classes and preprocessing."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import safetensors.torch
from pydantic import Field
from torch import Tensor, nn

from densenas.core.arch import Architecture, Size
from densenas.core.errors import DensenasError
from densenas.core.files import Document, Record, StrPath, write_atomic
from densenas.core.network import Backbone, build_network

_HEADER_KEY = "densenas"
D = TypeVar("D", bound=Document)


class Preprocessing(Record):
    """Resize, scale to 0–1, subtract `mean` and divide by `std`.

    Without `crop_fraction` the whole frame is resized (bilinear) to `input_size`. With it, the
    largest centred region of that aspect ratio is shrunk by the fraction, then resized.
    """

    input_size: Size
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_fraction: float | None = Field(default=None, gt=0, le=1)


class _ModelHeader(Document):
    FORMAT: ClassVar[str] = "densenas-model"

    architecture: Architecture
    class_names: tuple[str, ...]
    preprocessing: Preprocessing


@dataclass(frozen=True)
class Model:
    """`network` is a plain module from preprocessed NCHW images to logits."""

    architecture: Architecture
    class_names: tuple[str, ...]
    preprocessing: Preprocessing
    network: nn.Sequential

    def backbone(self) -> Backbone:
        """The feature extractor, sharing this model's weights."""
        return Backbone(self.architecture, self.network)

    def save(self, path: StrPath) -> None:
        write_atomic(path, self.to_bytes())

    def to_bytes(self) -> bytes:
        header = _ModelHeader(
            architecture=self.architecture,
            class_names=self.class_names,
            preprocessing=self.preprocessing,
        )
        return tensor_bytes(header, self.network.state_dict())

    @classmethod
    def load(cls, path: StrPath) -> "Model":
        """The stored model, on the CPU and in evaluation mode."""
        header, tensors = load_tensors(path, _ModelHeader)
        network = build_network(header.architecture)
        try:
            network.load_state_dict(tensors)
        except RuntimeError:
            raise DensenasError(
                f"The weights in {path} do not fit its architecture. Restore it, or train again."
            ) from None
        return cls(header.architecture, header.class_names, header.preprocessing, network.eval())


def tensor_bytes(header: Document, tensors: Mapping[str, Tensor]) -> bytes:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    return safetensors.torch.save(plain, {_HEADER_KEY: json.dumps(header.to_dict())})


def load_tensors(path: StrPath, kind: type[D]) -> tuple[D, dict[str, Tensor]]:
    try:
        with safetensors.safe_open(path, "pt") as stored:
            values = json.loads((stored.metadata() or {}).get(_HEADER_KEY, "null"))
            names = stored.keys()
            return kind.from_dict(values, str(path)), {n: stored.get_tensor(n) for n in names}
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise DensenasError(
            f"{path} is missing, truncated or not a safetensors file ({error}). "
            "Restore it, or make it again."
        ) from None
