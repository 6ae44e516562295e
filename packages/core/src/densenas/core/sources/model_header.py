"""What a model's file says beside its weights."""

from typing import ClassVar, Literal

from pydantic import Field

from densenas.core.spaces.architecture import Architecture, Size
from densenas.core.storage.documents import Document
from densenas.core.storage.records import Record, added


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
