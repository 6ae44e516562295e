"""A pretrained network as a search space: every candidate is a part of it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, Self

from pydantic import Field, model_validator

from densenas.core.errors import DensenasError
from densenas.core.graphs.quantization import Int8Form, has_gains
from densenas.core.ops.families import Op
from densenas.core.ops.layers import Connection, Segment, place
from densenas.core.ops.names import parse_op
from densenas.core.ops.primitives import Shape
from densenas.core.ops.slices import WHOLE, narrowed, rectified, slices
from densenas.core.spaces.architecture import Architecture, Block, InputSize, Size
from densenas.core.spaces.base import SearchSpace
from densenas.core.spaces.sizes import rising_sizes
from densenas.core.storage.records import added

DEFAULT_SIDES_PX = (64, 96, 128, 160, 224)
# A network may leave for a classifier after this many blocks before the last one.
_EARLY_EXITS = 2
# The necks beside the parent's own: their shares of its width, and how many blocks they lack.
_NECKS = ((1, 0), (0.5, 0), (0.5, 1), (0.25, 1))
_COARSEST_STRIDE, _LEAST_NECK_WIDTH = 16, 16


class ParentSpace(SearchSpace):
    """It holds the parent's shapes, and `name` says where its weights are.

    Node 0 is the image. For each size follow a node for the fixed layers and one for each block.
    A route from the image to the tail so chooses the input size, the exit and the kind of tail.
    """

    KIND: ClassVar[str] = "parent"
    PLACES_MATTER: ClassVar[bool] = True

    blocks: tuple[Block, ...] = Field(min_length=1, max_length=128)
    input_sizes: tuple[Size, ...] = Field(min_length=1, max_length=12)
    # Whether its layers and its tail are offered only as they are, which needs few table entries.
    whole_layers: bool = added(False)

    @model_validator(mode="after")
    def _check(self) -> Self:
        rises = sorted({*self.input_sizes}) == [*self.input_sizes]
        if not rises or self.input_sizes[-1] != self.input_size:
            raise ValueError("input_sizes must rise to input_size")
        return self

    @classmethod
    def of(cls, name: str, parent: Architecture) -> "ParentSpace":
        whole = cls(**dict(parent), name=name, input_sizes=(parent.input_size,))
        return whole.at_sizes([(side, side) for side in DEFAULT_SIDES_PX])

    def at_sizes(self, sizes: Sequence[int | tuple[int, int]]) -> Self:
        return self.replace(input_size=sizes[-1], input_sizes=sizes)

    def adapt(
        self, input_size: InputSize = None, channels: int | None = None, classes: int | None = None
    ) -> Self:
        """An `input_size` becomes the only one. What is left out stays as it is."""
        if channels not in (None, self.channels):
            raise DensenasError(
                f"{self.name} takes {self.channels} channels, and images are converted for it. "
                "Remove --channels."
            )
        return super().adapt(input_size, None, classes)

    def for_images(
        self, frame: tuple[int, int], uniform: bool, grey: bool, sides_px: Sequence[int]
    ) -> Self:
        chosen = self.input_sizes != tuple((side, side) for side in DEFAULT_SIDES_PX)
        return self if chosen else self.at_sizes(rising_sizes(frame, sides_px))

    def for_boxes(self, finest_stride: int) -> Self:
        return self if self.finds_boxes else self.with_neck(finest_stride)

    def extends(self, other: SearchSpace) -> bool:
        """Its table can take in further sizes."""
        return self.blocks == dict(other)["blocks"] or super().extends(other)

    @property
    def parent_name(self) -> str:
        return self.name

    def for_int8(self, form: Int8Form | None) -> Self:
        """Without gains only ReLU can be equalised, so all activations become that. Gates go."""
        if form is None or has_gains(form):
            return self
        return self.replace(
            fixed=[layer.replace(op=rectified(layer.op)) for layer in self.fixed],
            blocks=[block.replace(ops=[*map(rectified, block.ops)]) for block in self.blocks],
            tail_op=rectified(self.tail_op),
        )

    def parent(self, input_size: InputSize = None) -> Architecture:
        """The whole network, by default at the largest size."""
        body = {name: getattr(self, name) for name in Architecture.model_fields}
        return Architecture(**body).replace(input_size=input_size or self.input_size)

    @property
    def input_shapes(self) -> tuple[Shape, ...]:
        return tuple(Shape(self.channels, *size) for size in self.input_sizes)

    def begins_with(self, part: Segment) -> bool:
        return part.layers == self.fixed_segment.layers

    @property
    def tail_index(self) -> int:
        return 1 + len(self.input_sizes) * (1 + len(self.blocks))

    def locate(self, node: int) -> tuple[tuple[int, int], int]:
        """A node's input size, and how many blocks have run by its end."""
        size, depth = divmod(node - 1, 1 + len(self.blocks))
        return self.input_sizes[size], depth

    def _parts(self, node: int) -> list[Segment]:
        """The parent's own layers in that node."""
        size, depth = self.locate(node)
        counts = [1, *(len(block.ops) for block in self.blocks)]
        return self.parent(size).segments[sum(counts[:depth]) : sum(counts[: depth + 1])]

    def shape(self, node: int) -> Shape:
        return self._parts(node)[-1].output if node else self.input_shape

    def stack(self, node: int) -> list[Mapping[str, Segment]]:
        return [self._candidates(part) for part in self._parts(node)[1:]] if node else []

    def _candidates(self, part: Segment) -> dict[str, Segment]:
        [layer] = part.layers
        ops = {WHOLE: layer.op} if self.whole_layers else slices(layer)
        return {
            name: place(op, part.input, layer.out_channels, layer.stride)
            for name, op in ops.items()
        }

    def _tails(self, node: int) -> list[tuple[str, int | None]]:
        """The op and the width of each tail that may follow the node."""
        depth = self.locate(node)[1]
        if self.whole_layers:
            return [(self.tail_op, self.tail_width)] * (depth == len(self.blocks))
        if self.finds_boxes:
            return self._necks(depth)
        if depth < len(self.blocks):
            if depth < max(1, len(self.blocks) - _EARLY_EXITS):
                return []
            # The next block's expansion makes a trained tail.
            op = parse_op(self.blocks[depth].ops[0])
            expands = op.kind in ("ir", "uib")
            return [(str(Op("tail", act=op.act)), op.inner_width) if expands else ("tail", None)]
        own, op = [(self.tail_op, self.tail_width)], parse_op(self.tail_op)
        if op.inner_width:
            headless = str(Op("tail", act=op.act))
            return own + [(headless, narrowed(op.inner_width, share)) for share in (1, 0.5)]
        return own + [(self.tail_op, narrowed(w, s)) for s in (0.5, 0.25) if (w := self.tail_width)]

    def _necks(self, depth: int) -> list[tuple[str, int | None]]:
        """They follow the last block, or the last one before the last stride."""
        strided = [index for index, block in enumerate(self.blocks) if block.stride > 1]
        if depth not in (len(self.blocks), *strided[-1:]):
            return []
        own, width = parse_op(self.tail_op), self.tail_width or 0
        return [
            (
                str(replace(own, finest_stride=stride, depth=max(own.depth - fewer, 1))),
                max(round(share * width), min(width, _LEAST_NECK_WIDTH)),
            )
            for stride in (own.finest_stride, min(2 * own.finest_stride, _COARSEST_STRIDE))
            for share, fewer in _NECKS
        ]

    def _closing(self, node: int, op: str, width: int | None) -> tuple[Segment, Segment]:
        size, depth = self.locate(node)
        part = self.parent(size).replace(blocks=self.blocks[:depth], tail_op=op, tail_width=width)
        tail, head = part.segments[-2:]
        return tail, head

    @property
    def connections(self) -> list[Connection]:
        starts = range(1, self.tail_index, 1 + len(self.blocks))
        found = [Connection(0, node, {}, tuple(self._parts(node))) for node in starts]
        for node in range(1, self.tail_index):
            if self.locate(node)[1] < len(self.blocks):
                found.append(Connection(node, node + 1, self._candidates(self._parts(node + 1)[0])))
            for op, width in dict.fromkeys(self._tails(node)):
                found.append(Connection(node, self.tail_index, {}, self._closing(node, op, width)))
        return found

    def segments(self) -> list[Segment]:
        found = [part for c in self.connections for part in (*c.parts, *c.head.values())]
        found += [p for n in range(self.tail_index) for row in self.stack(n) for p in row.values()]
        return list(dict.fromkeys(found))

    def assemble(self, path: Sequence[tuple[Connection, Sequence[str]]]) -> Architecture:
        (first, _), *middle, (last, _) = path
        [tail] = last.parts[0].layers
        op, width = ("tail", None) if tail.op == "pool" else (tail.op, tail.out_channels)
        op = str(replace(parse_op(op), lateral_widths=()))  # Those follow from the blocks.
        blocks = [
            block.replace(ops=ops) for block, (_, ops) in zip(self.blocks, middle, strict=False)
        ]
        parent = self.parent(self.locate(first.target)[0])
        return parent.replace(blocks=blocks, tail_op=op, tail_width=width)
