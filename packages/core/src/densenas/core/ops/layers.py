"""Ops placed at a shape, and runs of them: what gets counted, built and timed."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

from densenas.core.ops.names import DESCRIPTIONS, parse_op
from densenas.core.ops.primitives import INPUT, Conv, Linear, Node, Shape, output_shape


@dataclass(frozen=True)
class Layer:
    op: str
    in_channels: int
    out_channels: int
    stride: int = 1

    def __str__(self) -> str:
        return f"{self.op} {self.in_channels}>{self.out_channels}/{self.stride}"

    @property
    def nodes(self) -> tuple[Node, ...]:
        """The primitives in running order, each with its inputs named."""
        return _nodes(self)


@cache
def _nodes(layer: Layer) -> tuple[Node, ...]:
    op = parse_op(layer.op)
    nodes = DESCRIPTIONS[op.kind](op, layer.in_channels, layer.out_channels, layer.stride)
    before = [INPUT, *(node.name for node in nodes)]
    return tuple(replace(node, inputs=node.inputs or (before[i],)) for i, node in enumerate(nodes))


@dataclass(frozen=True)
class Segment:
    """Layers in sequence on an input: one table entry, or a whole network."""

    input: Shape
    layers: tuple[Layer, ...]

    @cached_property
    def key(self) -> str:
        """The full description, under which a latency table stores it."""
        return f"{' + '.join(map(str, self.layers))} @{self.input.height}x{self.input.width}"

    def _walk(self) -> Iterator[tuple[Node, Shape]]:
        shape = self.input
        for layer in self.layers:
            shapes = {INPUT: shape}
            for node in layer.nodes:
                shape = shapes[node.name] = output_shape(node.primitive, shapes[node.inputs[0]])
                yield node, shape

    @cached_property
    def output(self) -> Shape:
        return [shape for _, shape in self._walk()][-1]

    @property
    def output_dims(self) -> tuple[int, ...]:
        """One output as runtimes shape it: logits are flat."""
        flat = isinstance(self.layers[-1].nodes[-1].primitive, Linear)
        return (self.output.channels,) if flat else tuple(self.output)

    @cached_property
    def macs(self) -> int:
        """Multiply-accumulates of convolutions and linear layers, for one image."""
        return sum(
            math.prod(node.primitive.weight_shape) * shape.height * shape.width
            for node, shape in self._walk()
            if isinstance(node.primitive, Conv | Linear)
        )

    @cached_property
    def params(self) -> int:
        """Weights, biases and the norms' scales and shifts."""
        total = 0
        for node, shape in self._walk():
            if isinstance(primitive := node.primitive, Conv | Linear):
                vectors = 2 if isinstance(primitive, Conv) and primitive.norm else 1
                total += math.prod(primitive.weight_shape) + vectors * shape.channels
        return total

    @cached_property
    def activations(self) -> int:
        """Values that the convolutions write, for one image."""
        return sum(math.prod(s) for node, s in self._walk() if isinstance(node.primitive, Conv))


@cache
def place(op: str, source: Shape, width: int, stride: int = 1) -> Segment:
    """One op on `source`. Cached, so that counts are worked out once."""
    return Segment(source, (Layer(op, source.channels, width, stride),))


class Connection(NamedTuple):
    """An edge of a space: its head layer's candidates by name, if any, and what else it runs."""

    source: int
    target: int
    head: Mapping[str, Segment]
    parts: tuple[Segment, ...] = ()
