"""What a search needs from a supernet."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from densenas.core.spaces.encoding import Choice, Encoding
from densenas.search.supernet.shared_weights import SharedWeights

# For each layer that runs, one op column or a pair.
Ops = Mapping[int, Sequence[int]]


class Supernet(nn.Module, ABC):
    encoding: Encoding

    @abstractmethod
    def forward(
        self,
        images: Tensor,
        edges: Sequence[int],
        ops: Ops,
        mix: Tensor | None = None,
        p: Tensor | None = None,
    ) -> Tensor:
        """Logits along `edges`, in order: one path, or many with `p` [edge] to weigh them.

        `mix` [layer] is the weight of the first op in each layer's pair.
        """

    @abstractmethod
    def inherit(self, choice: Choice) -> nn.Sequential:
        """The chosen network with the supernet's weights. Its norm statistics are still unset."""

    def either_end(self, rng: np.random.Generator) -> AbstractContextManager[None]:
        """While it is open, narrow candidates may take other channels than the first."""
        return nullcontext()

    def sized(self, images: Tensor, choice: Choice) -> Tensor:
        """The images as the chosen network takes them."""
        return images

    def run_choice(self, images: Tensor, choice: Choice) -> Tensor:
        return self.forward(images, choice.edges, {layer: (op,) for layer, op in choice.ops})


def run_candidates(
    encoding: Encoding,
    weights: SharedWeights,
    layer: int,
    ops: Ops,
    firsts: Sequence[Tensor],
    x: Tensor,
) -> Tensor:
    """One op of a searched layer, or a pair, of which the first has the weight `firsts[layer]`."""
    outputs: list[Tensor] = [
        x if op == encoding.skip else weights(x, encoding.candidates[layer][op].layers[0])
        for op in ops[layer]
    ]
    if len(outputs) == 1:
        return outputs[0]
    return torch.addcmul(outputs[1], outputs[0] - outputs[1], firsts[layer])
