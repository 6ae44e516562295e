"""A trained model: one safetensors file with its architecture, classes and preprocessing."""

import base64
from dataclasses import dataclass, field, replace

from torch import nn

from densenas.core.errors import DensenasError
from densenas.core.networks.modules import Backbone, build_network
from densenas.core.networks.novelty import Novelty, WithNovelty
from densenas.core.networks.tensor_files import load_tensors, tensor_bytes
from densenas.core.ops.layers import NOVELTY
from densenas.core.sources.model_header import (
    ModelHeader,
    OperatingPoint,
    Parent,
    Preprocessing,
    TrainingSet,
)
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
    `novelty` tells the images that are unlike its own, and `operating_point` the parts that pass.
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
    novelty: Novelty | None = field(default=None, repr=False)
    operating_point: OperatingPoint | None = None

    @property
    def with_novelty(self) -> WithNovelty | None:
        whole = self.architecture.whole
        return WithNovelty(self.network, whole, self.novelty) if self.novelty else None

    def at_size(self, input_size: int | tuple[int, int]) -> "Model":
        """The same weights, for images of another size. What was fitted at this one is left out."""
        if (sized := self.architecture.replace(input_size=input_size)) == self.architecture:
            return self
        how = self.preprocessing.replace(input_size=input_size)
        return replace(
            self, architecture=sized, preprocessing=how, novelty=None, operating_point=None
        )

    def deciding_by(self, point: OperatingPoint) -> "Model":
        """A detector's boxes count from the same score, so that a rejected part shows them."""
        threshold = None if self.threshold is None else point.reject_from
        return replace(self, operating_point=point, threshold=threshold)

    def with_subnet(self, architecture: Architecture, network: nn.Sequential) -> "Model":
        """A network that was cut from this one, with its classes, preprocessing and record."""
        sized = architecture.replace(classes=len(self.class_names))
        part = replace(self.at_size(sized.input_size), architecture=sized, network=network)
        return replace(part, novelty=None, operating_point=None)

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
            has_novelty=self.novelty is not None,
            operating_point=self.operating_point,
        )
        tensors = self.network.state_dict() | (self.novelty.tensors if self.novelty else {})
        return tensor_bytes(header, tensors, checksum)

    @classmethod
    def load(cls, path: StrPath) -> "Model":
        """The stored model, on the CPU and in evaluation mode."""
        header, tensors = load_tensors(path, ModelHeader)
        network, novelty = build_network(header.architecture), Novelty.among(tensors)
        try:
            network.load_state_dict({k: v for k, v in tensors.items() if NOVELTY not in k})
        except RuntimeError:
            raise DensenasError(
                f"The weights in {path} do not fit its architecture. Restore it, or train again."
            ) from None
        return replace(cls.of(header, network), novelty=novelty)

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
            operating_point=header.operating_point,
        )
