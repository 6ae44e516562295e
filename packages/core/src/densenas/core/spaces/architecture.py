"""An architecture: one network, as data."""

from itertools import accumulate
from operator import mul
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from densenas.core.ops.layers import Layer, Segment, place
from densenas.core.ops.names import TAIL_PATTERN, FixedOpName, OpName
from densenas.core.ops.primitives import Shape
from densenas.core.storage.records import Document, Record, added

MAX_SIDE_PX = 4096
MAX_WIDTH = 16384
MAX_CLASSES = 100_000


def _square(value: Any) -> Any:
    return (value, value) if isinstance(value, int) else value


Side = Annotated[int, Field(ge=1, le=MAX_SIDE_PX)]
Size = Annotated[tuple[Side, Side], BeforeValidator(_square)]
InputSize = int | tuple[int, int] | None
Width = Annotated[int, Field(ge=1, le=MAX_WIDTH)]


class FixedLayer(Record):
    op: FixedOpName
    width: Width
    stride: Literal[1, 2] = 1


class FixedParts(Record):
    """What a space and its architectures have in common: the input, the stem and the tail."""

    input_size: Size
    channels: int = Field(ge=1, le=64)
    classes: int = Field(ge=2, le=MAX_CLASSES)
    fixed: tuple[FixedLayer, ...] = Field(min_length=1, max_length=8)
    tail_width: Width | None = None
    tail_op: str = added("tail", pattern=f"^{TAIL_PATTERN}$")
    norm_eps: float = Field(default=1e-5, gt=0)

    @property
    def input_shape(self) -> Shape:
        return Shape(self.channels, *self.input_size)

    @property
    def input_shapes(self) -> tuple[Shape, ...]:
        return (self.input_shape,)

    @property
    def fixed_segment(self) -> Segment:
        widths = [self.channels, *(layer.width for layer in self.fixed)]
        layers = (Layer(f.op, widths[i], f.width, f.stride) for i, f in enumerate(self.fixed))
        return Segment(self.input_shape, tuple(layers))

    def closing_segments(self, source: Shape) -> tuple[Segment, Segment]:
        """The tail (its convolution, if any, and pooling) and the classifier."""
        op = self.tail_op if self.tail_width else "pool"
        tail = place(op, source, self.tail_width or source.channels)
        return tail, place("classifier", tail.output, self.classes)


class Block(Record):
    """The first op is the head layer and carries the stride; the rest are stacking layers."""

    width: Width
    stride: Literal[1, 2]
    ops: tuple[OpName, ...] = Field(min_length=1, max_length=64)

    def __str__(self) -> str:
        return f"{self.width}/{self.stride}: {' '.join(self.ops)}"


class Architecture(FixedParts, Document):
    FORMAT: ClassVar[str] = "densenas-architecture"

    blocks: tuple[Block, ...] = Field(max_length=128)

    def __str__(self) -> str:
        return " | ".join(map(str, self.blocks))

    def same_body(self, other: "Architecture | None") -> bool:
        """Equal but for the class count, which training takes from its data."""
        return other is not None and self == other.replace(classes=self.classes)

    @property
    def segments(self) -> list[Segment]:
        """The parts that a latency table prices, in running order."""
        parts = [self.fixed_segment]
        for block in self.blocks:
            for index, op in enumerate(block.ops):
                parts.append(place(op, parts[-1].output, block.width, 1 if index else block.stride))
        return [*parts, *self.closing_segments(parts[-1].output)]

    @property
    def whole(self) -> Segment:
        layers = tuple(layer for part in self.segments for layer in part.layers)
        return Segment(self.input_shape, layers)

    @property
    def body(self) -> tuple[Layer, ...]:
        """The layers before the head, which is the last one and belongs to the task."""
        return self.whole.layers[:-1]

    @property
    def trunk(self) -> tuple[Layer, ...]:
        """The layers that give feature maps: the body without its tail."""
        return self.body[:-1]

    def first(self, count: int) -> Segment:
        """That many layers, from the input on."""
        return Segment(self.input_shape, self.whole.layers[:count])

    def layers_down_to(self, reduction: int) -> int:
        """How many layers give maps that are at most that many times smaller than the input."""
        strides = (layer.stride for layer in self.trunk)
        return sum(total <= reduction for total in accumulate(strides, mul))

    @property
    def macs(self) -> int:
        return sum(part.macs for part in self.segments)

    @property
    def params(self) -> int:
        return sum(part.params for part in self.segments)
