"""The supernet of a dense space: every block, connection and candidate op, with their weights."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from densenas.core.ops.layers import Laterals, Layer
from densenas.core.spaces.dense import Space
from densenas.core.spaces.encoding import Choice, Encoding
from densenas.search.settings import SearchSettings
from densenas.search.shared_weights import SharedNetwork, SharedWeights, network_from

# For each layer that runs, one op column or a pair.
Ops = Mapping[int, Sequence[int]]


def _run_candidates(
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


class Supernet(SharedNetwork):
    """When one path runs at a time, blocks that differ only in width share their weights too.

    Otherwise a path that is drawn more often is better trained, wins, and is drawn more often
    still. A path's n-th block at a resolution takes that resolution's n-th set of weights.
    """

    def __init__(self, encoding: Encoding, settings: SearchSettings) -> None:
        super().__init__()
        self.encoding, space = encoding, encoding.space
        assert isinstance(space, Space)
        self._space = space
        self._nested = settings.share_weights and settings.paths == "sampled"
        self._reductions = [0, *(block.reduction for block in space.blocks)]
        self._fixed = [(f"fixed{n}", layer) for n, layer in enumerate(space.fixed_segment.layers)]
        self._closing: dict[int, list[tuple[str, Layer]]] = {}
        users: dict[str, list[Layer]] = defaultdict(list)
        visits: dict[int, set[int]] = defaultdict(set, {0: {-1}})
        for edge, (source, target) in enumerate(encoding.edges):
            if target == encoding.tail:
                tail, last = (part.layers[0] for part in encoding.connections[edge].parts)
                place = self._reductions[source] if self._nested else source
                self._closing[edge] = [
                    (f"tail{place}", tail),
                    (f"classifier{last.in_channels}", last),
                ]
                continue
            for visit in {self._next_visit(edge, before) for before in visits[source]}:
                visits[target].add(visit)
                for layer, name in self._weight_names(edge, visit):
                    users[name] += [part.layers[0] for part in encoding.candidates[layer]]
        for name, one in (
            *self._fixed,
            *(pair for pairs in self._closing.values() for pair in pairs),
        ):
            users[name].append(one)
        how = settings.share_weights, settings.affine_norm, space.norm_eps
        self._weights = {
            name: SharedWeights(dict.fromkeys(users[name]), *how) for name in sorted(users)
        }
        # Stored supernets hold their tensors under this name.
        self.banks = nn.ModuleDict(self._weights)

    def _next_visit(self, edge: int, visit: int) -> int:
        return 0 if self._space.stride(*self.encoding.edges[edge]) == 2 else visit + 1

    def _weight_names(self, edge: int, visit: int) -> Iterator[tuple[int, str]]:
        encoding = self.encoding
        reduction = self._reductions[encoding.edges[edge][1]]
        for slot, layer in enumerate(encoding.layers_of[edge]):
            part = encoding.candidates[layer][0]
            # A residual branch starts at zero, so it cannot serve as a plain head.
            kind = "same" if part.input == part.output else "new"
            yield layer, f"{reduction}-{visit}-{slot}-{kind}" if self._nested else f"layer{layer}"

    def _weights_along(self, edges: Sequence[int]) -> dict[int, SharedWeights]:
        found: dict[int, SharedWeights] = {}
        visit = -1
        for edge in edges:
            if edge in self.encoding.heads:
                visit = self._next_visit(edge, visit)
                found |= {
                    layer: self._weights[name] for layer, name in self._weight_names(edge, visit)
                }
        return found

    def forward(
        self,
        images: Tensor,
        edges: Sequence[int],
        ops: Ops,
        mix: Tensor | None = None,
        p: Tensor | None = None,
    ) -> Tensor:
        """Outputs along `edges`, in order: one path, or many with `p` [edge] to weigh them.

        `mix` [layer] is the weight of the first op in each layer's pair.
        """
        encoding, shared = self.encoding, self._weights_along(edges)
        firsts, edge_weights = (() if t is None else t.unbind() for t in (mix, p))

        def run(layer: int, x: Tensor) -> Tensor:
            return _run_candidates(encoding, shared[layer], layer, ops, firsts, x)

        def run_given(use: tuple[str, Layer], x: Tensor) -> Tensor:
            result: Tensor = self._weights[use[0]](x, use[1], *laterals.read_by(use[1], x))
            return result

        x, block, laterals = images, 0, Laterals[Tensor]()
        for use in self._fixed:
            x = run_given(use, x)
        # What has arrived at a block, or at a classifier.
        arriving: dict[int | tuple[str, Layer], Tensor] = {}
        for edge in edges:
            source, target = encoding.edges[edge]
            if source != block:
                if self._reductions[source] > self._reductions[block]:
                    laterals.kept.append(x)
                x, block = arriving.pop(source), source
                for index in encoding.stacks[source]:
                    x = run(index, x)
            ends = target == encoding.tail
            y = run_given(self._closing[edge][0], x) if ends else run(encoding.heads[edge], x)
            # p is normalised at the source and applied at the destination.
            y = y * edge_weights[edge] if edge_weights else y
            key = self._closing[edge][1] if ends else target
            arriving[key] = arriving[key] + y if key in arriving else y
        first, *others = (run_given(k, y) for k, y in arriving.items() if isinstance(k, tuple))
        return sum(others, first)

    def run_choice(self, images: Tensor, choice: Choice) -> Tensor:
        return self.forward(images, choice.edges, {layer: (op,) for layer, op in choice.ops})

    @contextmanager
    def either_end(self, rng: np.random.Generator) -> Iterator[None]:
        """Let narrow candidates train either end of the shared channels, at random.

        If they always took the first, those would be the best trained, and narrow ops would win.
        """
        shared = self._weights.values()
        for weights, from_end in zip(shared, (rng.random(len(shared)) < 0.5).tolist(), strict=True):
            weights.from_end = from_end
        yield
        for weights in shared:
            weights.from_end = False

    @torch.no_grad()
    def inherit(self, choice: Choice) -> nn.Sequential:
        encoding, shared = self.encoding, self._weights_along(choice.edges)
        architecture = encoding.architecture(choice)
        donors = [
            *(self._weights[name] for name, _ in self._fixed),
            *(shared[layer] for layer, op in choice.ops if op != encoding.skip),
            *(self._weights[name] for name, _ in self._closing[choice.edges[-1]]),
        ]
        return network_from(donors, architecture)
