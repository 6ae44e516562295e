"""A trained model: one safetensors file with its architecture, classes and preprocessing."""

import base64
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal

from pydantic import Field
from torch import nn

from densenas.core.arch import Architecture, Size
from densenas.core.errors import DensenasError
from densenas.core.files import Document, Record, StrPath, added, write_atomic
from densenas.core.network import Backbone, build_network
from densenas.core.tensor_files import load_tensors, tensor_bytes


class Preprocessing(Record):
    """Resize, scale to 0–1, subtract `mean` and divide by `std`.

    Without `crop_fraction` the whole frame is resized to `input_size`. With it, the
    largest centred region of that aspect ratio is shrunk by the fraction, then resized.
    `pixel_range` holds the values that become black and white in images of more than 8 bits.
    """

    input_size: Size
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_fraction: float | None = Field(default=None, gt=0, le=1)
    interpolation: Literal["bilinear", "bicubic"] = added("bilinear")
    pixel_range: tuple[float, float] | None = added(None)

    def normalised_as(self, other: "Preprocessing") -> "Preprocessing":
        """As weights that were trained with `other` expect their images."""
        return self.replace(mean=other.mean, std=other.std, interpolation=other.interpolation)


class Parent(Record):
    """The pretrained network that weights descend from. A folder has no `revision`."""

    name: str
    revision: str | None
    licence: str | None


class ModelHeader(Document):
    FORMAT: ClassVar[str] = "densenas-model"

    architecture: Architecture
    class_names: tuple[str, ...]
    preprocessing: Preprocessing
    trained_on: str | None = added(None)  # `Model.trained_on`, in Base64.
    parent: Parent | None = added(None)
    temperature: float = added(1.0, gt=0)


@dataclass(frozen=True)
class Model:
    """`network` is a plain module from preprocessed NCHW images to logits.

    `trained_on` holds a short digest of each training image, end to end, if they are known.
    The softmax of the logits over `temperature` gives calibrated probabilities.
    """

    architecture: Architecture
    class_names: tuple[str, ...]
    preprocessing: Preprocessing
    network: nn.Sequential
    trained_on: bytes | None = field(default=None, repr=False)
    parent: Parent | None = None
    temperature: float = 1.0

    def at_size(self, input_size: int | tuple[int, int]) -> "Model":
        """The same weights, for images of another size."""
        return replace(
            self,
            architecture=self.architecture.replace(input_size=input_size),
            preprocessing=self.preprocessing.replace(input_size=input_size),
        )

    def backbone(self) -> Backbone:
        """The feature extractor, sharing this model's weights."""
        return Backbone(self.architecture, self.network)

    def save(self, path: StrPath) -> None:
        write_atomic(path, self.to_bytes())

    def to_bytes(self, checksum: bool = True) -> bytes:
        header = ModelHeader(
            architecture=self.architecture,
            class_names=self.class_names,
            preprocessing=self.preprocessing,
            trained_on=base64.b64encode(self.trained_on).decode() if self.trained_on else None,
            parent=self.parent,
            temperature=self.temperature,
        )
        return tensor_bytes(header, self.network.state_dict(), checksum)

    @classmethod
    def load(cls, path: StrPath) -> "Model":
        """The stored model, on the CPU and in evaluation mode."""
        header, tensors = load_tensors(path, ModelHeader)
        network = build_network(header.architecture)
        try:
            network.load_state_dict(tensors)
        except RuntimeError:
            raise DensenasError(
                f"The weights in {path} do not fit its architecture. Restore it, or train again."
            ) from None
        return cls(
            header.architecture,
            header.class_names,
            header.preprocessing,
            network.eval(),
            base64.b64decode(header.trained_on) if header.trained_on else None,
            header.parent,
            header.temperature,
        )
