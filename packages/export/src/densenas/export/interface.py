"""What an exported file takes and gives, and how that maps onto the network's own floats."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from densenas.core.errors import DensenasError
from densenas.core.graphs.weights import Floats, PixelInput, Weights
from densenas.core.ops.layers import Segment
from densenas.core.ops.primitives import INPUT, Conv, Linear
from densenas.core.sources.model_header import Preprocessing

InputType = Literal["float", "uint8"]
# From images to each of a file's outputs.
Infer = Callable[[Floats], list[Floats]]
_LEAST_LOG_PROBABILITY = -60.0


class Interface:
    """Normalised floats in, and logits or boxes out."""

    input_type: InputType = "float"
    bgr = False

    @property
    def pixels(self) -> PixelInput | None:
        return None

    @property
    def metadata(self) -> dict[str, str]:
        return {}

    def weights(self, weights: Weights, network: Segment) -> Weights:
        return weights

    def possible(self, images: Tensor) -> Tensor:
        """The nearest images that the file can be given."""
        return images

    def comparable(self, logits: Tensor) -> Tensor:
        """As `adapted` gives them."""
        return logits

    def adapted(self, infer: Infer) -> Infer:
        """From normalised floats to logits, through the file."""
        return infer


@dataclass
class PixelInterface(Interface):
    """A resized uint8 image in."""

    how: Preprocessing
    bgr: bool
    input_type = "uint8"

    @property
    def _order(self) -> slice:
        return slice(None, None, -1 if self.bgr else 1)

    @property
    def pixels(self) -> PixelInput:
        how, order = self.how, self._order
        return PixelInput(how.frame_channels, how.mean[order], how.std[order])

    @property
    def metadata(self) -> dict[str, str]:
        colours = "grey" if self.how.frame_channels == 1 else "BGR" if self.bgr else "RGB"
        return {"input": f"uint8, batch x height x width x channels, {colours}"}

    def weights(self, weights: Weights, network: Segment) -> Weights:
        """The first convolution takes the channels in the input's order, which costs no time."""
        first = {f"0.{n.name}": n.primitive for n in network.layers[0].nodes if INPUT in n.inputs}

        def ordered(path: str, spec: Conv | Linear) -> tuple[Floats, Floats]:
            weight, bias = weights(path, spec)
            return (weight[:, self._order].copy() if path in first else weight), bias

        mixes_channels = all(isinstance(spec, Conv) and spec.groups == 1 for spec in first.values())
        if self.bgr and not mixes_channels:
            raise DensenasError(
                "This network does not begin with a plain convolution. Remove --bgr."
            )
        return ordered

    def _levels(self, images: Tensor) -> Tensor:
        mean, std = (torch.tensor(v).view(-1, 1, 1) for v in (self.how.mean, self.how.std))
        levels = 255 * (images * std + mean)
        grey = self.how.frame_channels == 1
        return (levels.mean(1, keepdim=True) if grey else levels).round().clamp(0, 255)

    def possible(self, images: Tensor) -> Tensor:
        mean, std = (torch.tensor(v).view(-1, 1, 1) for v in (self.how.mean, self.how.std))
        return (self._levels(images) / 255 - mean) / std

    def adapted(self, infer: Infer) -> Infer:
        def answers(images: Floats) -> list[Floats]:
            pixels = self._levels(torch.from_numpy(images)).byte().permute(0, 2, 3, 1).numpy()
            return infer(np.ascontiguousarray(pixels[..., self._order]))

        return answers


@dataclass
class SoftmaxInterface(PixelInterface):
    """A resized uint8 image in, and calibrated probabilities out."""

    temperature: float = 1.0

    @property
    def pixels(self) -> PixelInput:
        return replace(super().pixels, temperature=self.temperature)

    def comparable(self, logits: Tensor) -> Tensor:
        shares = (logits / self.temperature).log_softmax(1)
        return self.temperature * shares.clamp_min(_LEAST_LOG_PROBABILITY)

    def adapted(self, infer: Infer) -> Infer:
        outputs, least = super().adapted(infer), np.exp(np.float32(_LEAST_LOG_PROBABILITY))

        def answers(images: Floats) -> list[Floats]:
            shares, *more = outputs(images)
            return [np.float32(self.temperature) * np.log(shares.clip(least)), *more]

        return answers
