"""How unlike its training images an image is, in torch. The graphs' writers do the same."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from densenas.core.graphs.weights import Floats, Weights
from densenas.core.ops.layers import NOVELTY, Segment
from densenas.core.ops.primitives import Conv, Linear
from densenas.core.sources.model_header import FLAT_LEVELS, Preprocessing


class Novelty(nn.Module):
    """From the pooled features of a network's taps to a score, which is above 1 if unknown."""

    weight: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)

    @classmethod
    def random(cls, network: Segment) -> "Novelty":
        """For timing."""
        shape, generator = network.novelty_map.weight_shape, torch.Generator().manual_seed(0)
        return cls(torch.randn(shape, generator=generator) / shape[1], torch.zeros(shape[0]))

    @classmethod
    def among(cls, tensors: Mapping[str, Tensor]) -> "Novelty | None":
        """That of a stored file's tensors, if it has one."""
        found = [tensors.get(f"{NOVELTY}.{name}") for name in ("weight", "bias")]
        return None if found[0] is None or found[1] is None else cls(found[0], found[1])

    @property
    def tensors(self) -> dict[str, Tensor]:
        return self.state_dict(prefix=f"{NOVELTY}.")

    def beside(self, weights: Weights) -> Weights:
        """Its own and those of its network, for a graph."""

        def both(path: str, spec: Conv | Linear) -> tuple[Floats, Floats]:
            own = self.weight.numpy(force=True), self.bias.numpy(force=True)
            return own if path == NOVELTY else weights(path, spec)

        return both

    def forward(self, features: Tensor) -> Tensor:
        return nn.functional.linear(features, self.weight, self.bias).square().sum(1)


def with_features(network: nn.Module, whole: Segment, images: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs of `Layers` or an `Int8Network`, and what its `Novelty` reads."""
    means, taps = [], whole.novelty_taps

    def watch(number: int, maps: Tensor) -> None:
        if number in taps:
            means.append(maps.mean((2, 3)))

    return network(images, watch), torch.cat(means, 1)


class WithNovelty(nn.Module):
    """It gives a network's outputs, and each image's novelty."""

    def __init__(self, network: nn.Module, whole: Segment, novelty: Novelty) -> None:
        super().__init__()
        self.network, self.novelty, self._whole = network, novelty, whole

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        outputs, features = with_features(self.network, self._whole, images)
        return outputs, self.novelty(features)


def is_flat(images: Tensor, how: Preprocessing) -> Tensor:
    """For each normalised image, whether it has one colour, as a dead or covered camera gives.

    No fit can promise to tell those, so they are unknown whatever their novelty.
    """
    ranges = (images.amax((2, 3)) - images.amin((2, 3))) * images.new_tensor(how.std).abs()
    return 255 * ranges.amax(1) < FLAT_LEVELS + 0.5
