"""A trained model: one safetensors file with its architecture, classes and preprocessing."""

import base64
from dataclasses import dataclass, field, replace

from torch import nn

from densenas.core.errors import DensenasError
from densenas.core.networks.modules import Backbone, build_network
from densenas.core.networks.tensor_files import load_tensors, tensor_bytes
from densenas.core.sources.model_header import ModelHeader, Parent, Preprocessing, TrainingSet
from densenas.core.spaces.architecture import Architecture
from densenas.core.storage.writing import StrPath, write_atomic


@dataclass(frozen=True)
class Model:
    """`network` is a plain module from preprocessed NCHW images to logits.

    That of a detector gives maps, and its boxes count from a score of `threshold` on.
    `trained_on` holds a short digest of each training image, end to end, if they are known.
    `training_set` holds their groups and what they look like.
    The softmax of the logits over `temperature` gives calibrated probabilities.
    `foreign_sources` names the user's files that it learnt from, whose training images are unknown.
    """

    architecture: Architecture
    class_names: tuple[str, ...]
    preprocessing: Preprocessing
    network: nn.Sequential
    trained_on: bytes | None = field(default=None, repr=False)
    parent: Parent | None = None
    temperature: float = 1.0
    foreign_sources: tuple[str, ...] = ()
    training_set: TrainingSet | None = field(default=None, repr=False)
    threshold: float | None = None

    def at_size(self, input_size: int | tuple[int, int]) -> "Model":
        """The same weights, for images of another size."""
        return replace(
            self,
            architecture=self.architecture.replace(input_size=input_size),
            preprocessing=self.preprocessing.replace(input_size=input_size),
        )

    def with_part(self, architecture: Architecture, network: nn.Sequential) -> "Model":
        """A network that was cut from this one, with its classes, preprocessing and record."""
        sized = architecture.replace(classes=len(self.class_names))
        return replace(self.at_size(sized.input_size), architecture=sized, network=network)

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
            foreign_sources=self.foreign_sources,
            training_set=self.training_set,
            threshold=self.threshold,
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
        return cls.of(header, network)

    @classmethod
    def of(cls, header: ModelHeader, network: nn.Sequential) -> "Model":
        return cls(
            header.architecture,
            header.class_names,
            header.preprocessing,
            network.eval(),
            base64.b64decode(header.trained_on) if header.trained_on else None,
            header.parent,
            header.temperature,
            header.foreign_sources,
            header.training_set,
            header.threshold,
        )
