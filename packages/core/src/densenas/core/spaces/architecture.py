"""An architecture: one network, as data."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from operator import mul
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from densenas.core.ops.detector import BOX_VALUES, HEAD
from densenas.core.ops.families import Op
from densenas.core.ops.layers import Layer, Segment, place
from densenas.core.ops.names import TAIL_PATTERN, FixedOpName, OpName, parse_op
from densenas.core.ops.primitives import Shape
from densenas.core.storage.records import Document, Record, added

MAX_SIDE_PX = 4096
MAX_WIDTH = 16384
MAX_CLASSES = 100_000
NECK_WIDTH, WIDE_NECK_WIDTH, NECK_DEPTH = 64, 128, 2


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
    """What a space and its architectures have in common: the input, the stem and the tail.

    The tail of a detector is a neck.
    """

    input_size: Size
    channels: int = Field(ge=1, le=64)
    classes: int = Field(ge=1, le=MAX_CLASSES)
    fixed: tuple[FixedLayer, ...] = Field(min_length=1, max_length=8)
    tail_width: Width | None = None
    tail_op: str = added("tail", pattern=f"^{TAIL_PATTERN}$")
    norm_eps: float = Field(default=1e-5, gt=0)

    @model_validator(mode="after")
    def _check_ending(self) -> Self:
        if self.finds_boxes and not self.tail_width:
            raise ValueError("a neck needs a tail_width")
        if self.classes < 2 and not self.finds_boxes:
            raise ValueError("classes: a classifier needs at least 2")
        return self

    @property
    def finest_stride(self) -> int:
        """That of the finest map which its neck reads. It is 0 for a classifier."""
        return parse_op(self.tail_op).finest_stride

    @property
    def finds_boxes(self) -> bool:
        return bool(self.finest_stride)

    def with_neck(self, finest_stride: int, width: int = NECK_WIDTH) -> Self:
        op = Op("neck", finest_stride=finest_stride, depth=NECK_DEPTH)
        return self.replace(tail_op=str(op), tail_width=width)

    def at_stride(self, finest_stride: int) -> Self:
        return self.replace(
            tail_op=str(replace(parse_op(self.tail_op), finest_stride=finest_stride))
        )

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

    def closing_segments(
        self, source: Shape, finer: Sequence[Shape] = (), tail_width: int | None = None
    ) -> tuple[Segment, Segment]:
        """The tail (its convolution, if any, and pooling) and the classifier, or a neck and a head.

        A neck needs the `finer` maps: the last one at each stride, from the image on.
        """
        tail_width = tail_width or self.tail_width
        width = tail_width or source.channels
        if not self.finds_boxes:
            tail = place(self.tail_op if tail_width else "pool", source, width)
            return tail, self.head_on(tail.output)
        laterals = tuple(finer[self.finest_stride.bit_length() - 1 :])
        widths = tuple(shape.channels for shape in reversed(laterals))
        op = replace(parse_op(self.tail_op), lateral_widths=widths)
        neck = place(str(op), source, width, 1, laterals)
        return neck, self.head_on(neck.output)

    def head_on(self, source: Shape) -> Segment:
        if self.finds_boxes:
            return place(HEAD, source, self.classes + BOX_VALUES)
        return place("classifier", source, self.classes)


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
        return other is not None and dict(self) == dict(other) | {"classes": self.classes}

    @property
    def segments(self) -> list[Segment]:
        """The parts that a latency table prices, in running order."""
        parts = [self.fixed_segment]
        for block in self.blocks:
            for index, op in enumerate(block.ops):
                parts.append(place(op, parts[-1].output, block.width, 1 if index else block.stride))
        finer = [shape for part in parts for shape in part.left_behind] if self.finds_boxes else ()
        return [*parts, *self.closing_segments(parts[-1].output, finer)]

    @property
    def whole(self) -> Segment:
        layers = tuple(layer for part in self.segments for layer in part.layers)
        return Segment(self.input_shape, layers)

    @property
    def shipped(self) -> Segment:
        """All that a newly trained model's file runs, and so all that a budget must cover."""
        return replace(self.whole, novelty=True)

    @property
    def body(self) -> tuple[Layer, ...]:
        """The layers before the head, which is the last one and belongs to the task."""
        return self.whole.layers[:-1]

    @property
    def trunk(self) -> tuple[Layer, ...]:
        """The layers that give feature maps: the body without its tail."""
        return self.body[:-1]

    @property
    def embedding(self) -> tuple[Layer, ...]:
        """The layers that give the features of a whole picture. A neck is not one of them."""
        return self.trunk if self.finds_boxes else self.body

    def first(self, count: int) -> Segment:
        """That many layers, from the input on."""
        return Segment(self.input_shape, self.whole.layers[:count])

    def layers_down_to(self, reduction: int) -> int:
        """How many layers give maps that are at most that many times smaller than the input.

        It counts no further than the finest map that a neck reads.
        """
        reduction = min(reduction, self.finest_stride or reduction)
        strides = (layer.stride for layer in self.trunk)
        return sum(total <= reduction for total in accumulate(strides, mul))

    @property
    def macs(self) -> int:
        return sum(part.macs for part in self.segments)

    @property
    def params(self) -> int:
        return sum(part.params for part in self.segments)
