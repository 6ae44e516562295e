"""The subnets of a pretrained network: their routes, and their weights as slices of its own.

A route has an input size, an exit and a tail.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor, nn

from densenas.core.ops.layers import Layer
from densenas.core.ops.primitives import Node
from densenas.core.spaces.encoding import Choice, Costs, Encoding
from densenas.core.spaces.parent import ParentSpace
from densenas.data.batches.augmentation import resized_batch, size_at_scale
from densenas.search.shared_weights import SharedNetwork, SharedWeights, network_from, run_shared


def whole_choice(encoding: Encoding, route: Sequence[int]) -> Choice:
    """Nothing along the route is changed: a layer's first column is the parent's own op."""
    return Choice(tuple(route), tuple((n, 0) for edge in route for n in encoding.layers_of[edge]))


def routes_by_size(encoding: Encoding) -> list[list[tuple[int, ...]]]:
    """For each input size. The first of each ends in the parent's own tail."""
    return [
        [route for route in encoding.routes() if route[0] == edge] for edge in encoding.leaving[0]
    ]


def routes_for(encoding: Encoding, costs: Costs, target: float) -> list[tuple[int, ...]]:
    """Those that can cost `target`, and the whole parent at the largest size that costs less."""
    cheapest = (
        np.where(encoding.allowed, costs.ops, np.inf).min(1) @ encoding.incidence.T + costs.edges
    )
    found, under = [], []
    for routes in routes_by_size(encoding):
        for route in routes:
            low, high = (
                costs.fixed + cheapest[list(route)].sum(),
                costs.of(whole_choice(encoding, route)),
            )
            if route == routes[0] and high <= target:
                under = [route]
            elif low <= target and high >= 0.95 * target:
                found.append(route)
    return under + found or [min(encoding.routes(), key=lambda r: cheapest[list(r)].sum())]


# The last convolution of a branch, in each family.
CLOSING = ("project", "second", "restore")


class ParentWeights(SharedWeights):
    """Each candidate has its own closing convolution, to make up for what that candidate lacks."""

    def __init__(self, users: Sequence[Layer], eps: float) -> None:
        super().__init__(users, True, True, eps)

    def _name(self, layer: Layer, node: Node) -> str:
        return f"{layer.op}-{node.name}" if node.name in CLOSING else super()._name(layer, node)


class Subnets(SharedNetwork):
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
                if space.finds_boxes and not whole:  # Necks differ too much to be slices.
                    names = [
                        f"{kind}{depth}-{layers[0].op}-{layers[0].out_channels}"
                        for kind in ("neck", "head")
                    ]
            self.of_edge.append(list(zip(names, layers, strict=False)))
            for name, one in self.of_edge[-1]:
                users.setdefault(name, []).append(one)
        self.shared = {
            n: ParentWeights([*dict.fromkeys(u)], space.norm_eps) for n, u in users.items()
        }
        self.banks = nn.ModuleDict(self.shared)

    def sized(self, images: Tensor, choice: Choice) -> Tensor:
        own = self.encoding.connections[choice.edges[0]].parts[0].input[1:]
        return resized_batch(images, size_at_scale(images, self.space.input_size, own))

    def run_choice(self, images: Tensor, choice: Choice) -> Tensor:
        return run_shared(self.uses(choice), self.sized(images, choice))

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
