"""Ops placed at a shape, and runs of them: what gets counted, built and timed."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Generic, NamedTuple, TypeVar

from densenas.core.ops.detector import BOX_VALUES, HEAD, MOST_BOXES, ROW_VALUES
from densenas.core.ops.names import DESCRIPTIONS, parse_op
from densenas.core.ops.primitives import (
    INPUT,
    Conv,
    Linear,
    Node,
    Shape,
    ends_network,
    lateral_name,
    output_shape,
)

T = TypeVar("T")
# A file's second output, and the name of its weights. Above 1, an image is unknown.
NOVELTY = "novelty"
# Its matrix is read once for each image, so a weight costs as much as about ten MACs do.
_MACS_FOR_EACH_NOVELTY_WEIGHT, _NOVELTY_ROWS = 400, (32, 256)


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

    @property
    def lateral_count(self) -> int:
        return len(parse_op(self.op).lateral_widths)


class Laterals(Generic[T]):
    """The maps that strided layers have left behind, the finest first. A neck reads the last few.

    Whatever goes through layers in order keeps one of these: of tensors, of shapes or of names.
    """

    def __init__(self, kept: Iterable[T] = ()) -> None:
        self.kept = list(kept)

    def read_by(self, layer: Layer, x: T) -> list[T]:
        """Its inputs beside `x`. It must be asked once for each layer."""
        if layer.stride > 1:
            self.kept.append(x)
        return self.kept[::-1][: layer.lateral_count]

    def inputs(self, layer: Layer, x: T) -> dict[str, T]:
        return named_inputs(x, self.read_by(layer, x))


def named_inputs(x: T, laterals: Iterable[T]) -> dict[str, T]:
    return {INPUT: x} | {lateral_name(index): each for index, each in enumerate(laterals)}


@cache
def _nodes(layer: Layer) -> tuple[Node, ...]:
    op = parse_op(layer.op)
    nodes = DESCRIPTIONS[op.kind](op, layer.in_channels, layer.out_channels, layer.stride)
    before = [INPUT, *(node.name for node in nodes)]
    return tuple(replace(node, inputs=node.inputs or (before[i],)) for i, node in enumerate(nodes))


@dataclass(frozen=True)
class Segment:
    """Layers in sequence on an input: one table entry, or a whole network.

    `laterals` are the finer maps that a neck reads, if the layers that make them are left out.
    A whole network with `novelty` also says how unlike its training images an image is. That is the
    sum of the squares of `novelty_map`, which reads the means of the channels of `novelty_taps`.
    """

    input: Shape
    layers: tuple[Layer, ...]
    laterals: tuple[Shape, ...] = ()
    novelty: bool = False

    @cached_property
    def key(self) -> str:
        """The full description, under which a latency table stores it."""
        sizes = (f"{shape.height}x{shape.width}" for shape in (self.input, *self.laterals[::-1]))
        return (
            f"{' + '.join([*map(str, self.layers), *[NOVELTY] * self.novelty])} @{','.join(sizes)}"
        )

    @cached_property
    def shapes(self) -> list[dict[str, Shape]]:
        """For each layer, those of its inputs and then of its nodes."""
        shape, laterals, found = self.input, Laterals(self.laterals), []
        for layer in self.layers:
            found.append(shapes := laterals.inputs(layer, shape))
            for node in layer.nodes:
                shape = shapes[node.name] = output_shape(node.primitive, shapes[node.inputs[0]])
        return found

    def _walk(self) -> Iterator[tuple[Node, Shape]]:
        for layer, shapes in zip(self.layers, self.shapes, strict=True):
            yield from ((node, shapes[node.name]) for node in layer.nodes)

    @property
    def left_behind(self) -> list[Shape]:
        """The inputs of its strided layers."""
        pairs = zip(self.layers, self.shapes, strict=True)
        return [shapes[INPUT] for layer, shapes in pairs if layer.stride > 1]

    @cached_property
    def output(self) -> Shape:
        return [shape for _, shape in self._walk()][-1]

    @property
    def ends_network(self) -> bool:
        return ends_network(self.layers[-1].nodes[-1].primitive)

    @property
    def picks_boxes(self) -> bool:
        return self.layers[-1].op == HEAD

    @property
    def novelty_taps(self) -> tuple[int, ...]:
        """The numbers of the layers that give the last three sizes of map before the tail."""
        trunk = self.layers[:-2]
        ends = [number - 1 for number, layer in enumerate(trunk) if number and layer.stride > 1]
        return *ends[-2:], len(trunk) - 1

    @property
    def novelty_map(self) -> Linear:
        width = sum(self.layers[number].out_channels for number in self.novelty_taps)
        affordable = self.macs // (_MACS_FOR_EACH_NOVELTY_WEIGHT * width)
        return Linear(width, min(width + 1, max(affordable, _NOVELTY_ROWS[0]), _NOVELTY_ROWS[1]))

    @property
    def output_dims(self) -> tuple[int, ...]:
        """One output as runtimes shape it: logits are flat, and boxes are rows."""
        channels, height, width = self.output
        if self.picks_boxes:
            return min(MOST_BOXES, (channels - BOX_VALUES) * height * width), ROW_VALUES
        return (channels,) if self.ends_network else tuple(self.output)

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
def place(
    op: str, source: Shape, width: int, stride: int = 1, laterals: tuple[Shape, ...] = ()
) -> Segment:
    """One op on `source`. Cached, so that counts are worked out once."""
    return Segment(source, (Layer(op, source.channels, width, stride),), laterals)


class Connection(NamedTuple):
    """An edge of a space: its head layer's candidates by name, if any, and what else it runs."""

    source: int
    target: int
    head: Mapping[str, Segment]
    parts: tuple[Segment, ...] = ()
