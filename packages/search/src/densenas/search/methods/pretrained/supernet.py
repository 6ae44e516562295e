"""The supernet of a pretrained space: each candidate is a slice of the parent's weights."""

from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor, nn

from densenas.core.ops.layers import Layer
from densenas.core.ops.primitives import Node
from densenas.core.spaces.encoding import Choice, Encoding
from densenas.core.spaces.parent import ParentSpace
from densenas.search.data.augmentation import resized_batch
from densenas.search.supernet.model import Ops, Supernet, run_candidates
from densenas.search.supernet.shared_weights import SharedWeights, network_from

# The last convolution of a branch, in each family.
CLOSING = ("project", "second", "restore")


class ParentWeights(SharedWeights):
    """Each candidate has its own closing convolution, to make up for what that candidate lacks."""

    def __init__(self, users: Sequence[Layer], eps: float) -> None:
        super().__init__(users, True, True, eps)

    def _name(self, layer: Layer, node: Node) -> str:
        return f"{layer.op}-{node.name}" if node.name in CLOSING else super()._name(layer, node)


class ParentSupernet(Supernet):
    """All input sizes share one set of weights for each of the parent's layers.

    `own` names those sets, in running order. Any other tail has a classifier of its own.
    """

    def __init__(self, encoding: Encoding) -> None:
        super().__init__()
        space = encoding.space
        assert isinstance(space, ParentSpace)
        self.encoding, self.space = encoding, space
        parent = space.parent().whole.layers
        self.own = [f"layer{index}" for index in range(len(parent))]
        users = {name: [layer] for name, layer in zip(self.own, parent, strict=True)}
        firsts = np.cumsum([len(space.fixed), *(len(block.ops) for block in space.blocks)]).tolist()
        # The weights of each searched layer, and of what else an edge runs.
        self.of_layer: dict[int, str] = {}
        self.of_edge: list[list[tuple[str, Layer]]] = []
        for edge, (source, _, _, parts) in enumerate(encoding.connections):
            depth = space.locate(source)[1] if source else 0
            for index, layer in enumerate(encoding.layers_of[edge], firsts[depth]):
                self.of_layer[layer] = self.own[index]
                users[self.own[index]] += [part.layers[0] for part in encoding.candidates[layer]]
            layers, names = [layer for part in parts for layer in part.layers], self.own
            if source and parts:
                tail = self.own[-2] if depth == len(space.blocks) else f"exit{depth}"
                whole = tuple(layers) == parent[-2:]
                names = [
                    tail,
                    self.own[-1] if whole else f"classifier{depth}-{layers[1].in_channels}",
                ]
            self.of_edge.append(list(zip(names, layers, strict=False)))
            for name, one in self.of_edge[-1]:
                users.setdefault(name, []).append(one)
        self.shared = {
            n: ParentWeights([*dict.fromkeys(u)], space.norm_eps) for n, u in users.items()
        }
        self.banks = nn.ModuleDict(self.shared)

    def sized(self, images: Tensor, choice: Choice) -> Tensor:
        return resized_batch(images, self.encoding.connections[choice.edges[0]].parts[0].input[1:])

    def forward(
        self,
        images: Tensor,
        edges: Sequence[int],
        ops: Ops,
        mix: Tensor | None = None,
        p: Tensor | None = None,
    ) -> Tensor:
        """Along one route, or its beginning. `mix` [layer] weighs the first op of each pair."""
        x, firsts = (
            self.sized(images, Choice(tuple(edges), ())),
            () if mix is None else mix.unbind(),
        )
        for edge in edges:
            for name, one in self.of_edge[edge]:
                x = self.shared[name](x, one)
            for layer in self.encoding.layers_of[edge]:
                x = run_candidates(
                    self.encoding, self.shared[self.of_layer[layer]], layer, ops, firsts, x
                )
        return x

    def uses(self, choice: Choice) -> Iterator[tuple[ParentWeights, Layer]]:
        """The chosen network's layers in running order, each with its weights."""
        encoding, ops = self.encoding, dict(choice.ops)
        for edge in choice.edges:
            yield from ((self.shared[name], one) for name, one in self.of_edge[edge])
            for layer in encoding.layers_of[edge]:
                if ops[layer] != encoding.skip:
                    yield (
                        self.shared[self.of_layer[layer]],
                        encoding.candidates[layer][ops[layer]].layers[0],
                    )

    def inherit(self, choice: Choice) -> nn.Sequential:
        return network_from(
            [weights for weights, _ in self.uses(choice)], self.encoding.architecture(choice)
        )
