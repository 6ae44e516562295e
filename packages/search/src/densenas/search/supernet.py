"""The supernet: every block, connection and candidate op of a space, with their weights."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from densenas.core.convolution import convolve
from densenas.core.layers import Layer
from densenas.core.network import build_network, run_nodes
from densenas.core.ops import find_op
from densenas.core.paths import Choice, Layout
from densenas.core.primitives import Conv, Linear, Node

# For each layer that runs, one op column or a pair.
Ops = Mapping[int, Sequence[int]]


class MixedLayer(nn.Module):
    """A layer's candidates. With `share`, each family holds one set of weights, and a candidate
    uses the centre of its kernels, and its first channels or, while `from_end`, its last.
    Norms always use batch statistics.
    """

    def __init__(self, candidates: Sequence[Layer], share: bool, affine: bool, eps: float) -> None:
        super().__init__()
        self.nodes, self.eps = [layer.nodes for layer in candidates], eps
        self.from_end = False
        self.owners = [find_op(layer.op).family if share else layer.op for layer in candidates]
        specs: dict[str, list[Conv | Linear]] = {}
        for owner, nodes in zip(self.owners, self.nodes, strict=True):
            for node in nodes:
                if isinstance(node.primitive, Conv | Linear):
                    specs.setdefault(f"{owner}-{node.name}", []).append(node.primitive)
        for name, users in specs.items():
            shape = [max(sizes) for sizes in zip(*(s.weight_shape for s in users), strict=True)]
            bound = math.prod(shape[1:]) ** -0.5
            self._add(f"{name}-weight", torch.empty(shape).uniform_(-bound, bound))
            spec = users[0]
            normed = isinstance(spec, Conv) and spec.norm
            if affine or not normed:
                self._add(f"{name}-bias", torch.zeros(shape[0]))
            if affine and isinstance(spec, Conv) and normed:
                self._add(f"{name}-scale", torch.full(shape[:1], 0.0 if spec.ends_branch else 1.0))

    def _add(self, name: str, values: Tensor) -> None:
        self.register_parameter(name, nn.Parameter(values))

    def weights(self, op: int, node: Node) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Views of the weight, the norm's scale and the bias that `node` uses."""
        assert isinstance(node.primitive, Conv | Linear)
        name, shape = f"{self.owners[op]}-{node.name}", node.primitive.weight_shape
        weight: Tensor = getattr(self, f"{name}-weight")
        for axis, size in enumerate(shape):
            if spare := weight.shape[axis] - size:
                weight = weight.narrow(
                    axis, spare // 2 if axis > 1 else spare * self.from_end, size
                )
        scale, bias = (
            v
            if v is None or len(v) == shape[0]
            else v.narrow(0, -shape[0] * self.from_end, shape[0])
            for v in (getattr(self, f"{name}-scale", None), getattr(self, f"{name}-bias", None))
        )
        return weight, scale, bias

    def _weighted(self, op: int, node: Node, x: Tensor) -> Tensor:
        weight, scale, bias = self.weights(op, node)
        if not isinstance(spec := node.primitive, Conv):
            return functional.linear(x.flatten(1), weight, bias)
        x = convolve(x, weight, None if spec.norm else bias, spec.stride, spec.groups)
        if spec.norm:
            x = functional.batch_norm(x, None, None, scale, bias, training=True, eps=self.eps)
        return x

    def forward(self, x: Tensor, op: int = 0) -> Tensor:
        """The column after the last candidate is skip."""
        if op == len(self.nodes):
            return x
        return run_nodes(self.nodes[op], x, partial(self._weighted, op))


class Supernet(nn.Module):
    def __init__(self, layout: Layout, share: bool, affine: bool) -> None:
        super().__init__()
        self.layout, space = layout, layout.space
        make = partial(MixedLayer, share=share, affine=affine, eps=space.norm_eps)
        self.fixed = nn.ModuleList(make([layer]) for layer in space.fixed_segment.layers)
        self.layers = nn.ModuleList(
            make([segment.layers[0] for segment in row]) for row in layout.candidates
        )
        self.tails, self.classifiers = nn.ModuleDict(), nn.ModuleDict()
        for source, target in layout.edges:
            if target == layout.tail:
                tail, classifier = space.closing_segments(space.shape(source))
                self.tails[str(source)] = make(tail.layers)
                self.classifiers[str(tail.output.channels)] = make(classifier.layers)

    def forward(
        self,
        images: Tensor,
        edges: Iterable[int],
        ops: Ops,
        mix: Tensor | None = None,
        p: Tensor | None = None,
    ) -> Tensor:
        """Logits along `edges`, in order: one path, or many with `p` [edge] to weigh them.

        `mix` [layer] is the weight of the first op in each layer's pair.
        """
        layout = self.layout
        firsts, edge_weights = (() if t is None else t.unbind() for t in (mix, p))

        def run(layer: int, x: Tensor) -> Tensor:
            outputs: list[Tensor] = [self.layers[layer](x, op) for op in ops[layer]]
            if len(outputs) == 1:
                return outputs[0]
            return torch.addcmul(outputs[1], outputs[0] - outputs[1], firsts[layer])

        x, block = images, 0
        for layer in self.fixed:
            x = layer(x)
        arriving: dict[int, Tensor] = {}
        pooled: dict[int, Tensor] = {}
        for edge in edges:
            source, target = layout.edges[edge]
            if source != block:
                x, block = arriving.pop(source), source
                for index in layout.stacks[source]:
                    x = run(index, x)
            ends = target == layout.tail
            y = self.tails[str(source)](x) if ends else run(layout.heads[edge], x)
            # p is normalised at the source and applied at the destination.
            y = y * edge_weights[edge] if edge_weights else y
            sums, key = (pooled, y.shape[1]) if ends else (arriving, target)
            sums[key] = sums[key] + y if key in sums else y
        first, *others = (self.classifiers[str(width)](y) for width, y in pooled.items())
        logits: Tensor = sum(others, first)
        return logits

    @contextmanager
    def either_end(self, rng: np.random.Generator) -> Iterator[None]:
        """Let narrow candidates train either end of the shared channels, at random.

        If they always took the first, those would be the best trained, and narrow ops would win.
        """
        layers = [layer for layer in self.layers if isinstance(layer, MixedLayer)]
        for layer, from_end in zip(layers, (rng.random(len(layers)) < 0.5).tolist(), strict=True):
            layer.from_end = from_end
        yield
        for layer in layers:
            layer.from_end = False

    def run_choice(self, images: Tensor, choice: Choice) -> Tensor:
        return self.forward(images, choice.edges, {layer: (op,) for layer, op in choice.ops})

    @torch.no_grad()
    def inherit(self, choice: Choice) -> nn.Sequential:
        """The chosen network with the supernet's weights. Its norm statistics are still unset."""
        layout = self.layout
        architecture = layout.architecture(choice)
        last_block = layout.edges[choice.edges[-1]][0]
        donors = [
            *((layer, 0) for layer in self.fixed),
            *((self.layers[layer], op) for layer, op in choice.ops if op != layout.skip),
            (self.tails[str(last_block)], 0),
            (self.classifiers[str(architecture.segments[-1].input.channels)], 0),
        ]
        with torch.random.fork_rng(devices=[]):
            network = build_network(architecture)
        for index, (donor, op) in enumerate(donors):
            assert isinstance(donor, MixedLayer)
            for node in donor.nodes[op]:
                if isinstance(node.primitive, str):
                    continue
                weight, scale, bias = donor.weights(op, node)
                own_weight, *vectors = network.get_submodule(f"{index}.{node.name}").parameters()
                own_weight.copy_(weight)
                vectors[-1].copy_(torch.zeros(1) if bias is None else bias)
                if len(vectors) == 2:
                    vectors[0].copy_(torch.ones(1) if scale is None else scale)
        return network
