"""A densely connected search space, and its presets."""

import math
from collections.abc import Generator, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from densenas.core.ops.layers import Connection, Segment, place
from densenas.core.ops.names import SKIP, OpName
from densenas.core.ops.primitives import Shape
from densenas.core.spaces.architecture import Architecture, Block, FixedParts, Width
from densenas.core.spaces.base import SearchSpace
from densenas.core.spaces.sizes import shaped_like
from densenas.core.storage.files import read_toml
from densenas.core.storage.records import Record, added

MAX_BLOCKS = 64
MAX_OPS = 32
MAX_STACKING = 32
_PRESETS = Path(__file__).with_name("presets")
# Images up to this size are thumbnails. A network takes them as they are.
SMALL_PX = 64
# The preset for detectors.
BOXES = "boxes"
_NECK_WIDTH = 32


class SpaceBlock(Record):
    """`reduction` is how many times smaller than the input image the block's maps are.

    `ops` are the candidates of its layers, in place of the space's.
    """

    width: Width
    reduction: int = Field(ge=1)
    stacking: int = Field(default=3, ge=0, le=MAX_STACKING)
    stage: int | None = Field(default=None, ge=0)
    ops: tuple[OpName, ...] | None = added(None, min_length=1, max_length=MAX_OPS)


class Space(SearchSpace):
    """Block 0 is the fixed layers, `blocks` are 1 to n, and index n + 1 is the tail."""

    KIND: ClassVar[str] = "dense"

    ops: tuple[OpName, ...] = Field(min_length=1, max_length=MAX_OPS)
    max_jump: int = Field(ge=1)
    blocks: tuple[SpaceBlock, ...] = Field(min_length=1, max_length=MAX_BLOCKS)
    # The search may give the tail, or the neck, one of these in place of `tail_width`.
    other_tail_widths: tuple[Width, ...] = added((), max_length=4)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if any(len(set(ops)) < len(ops) for ops in (self.ops, *(b.ops or () for b in self.blocks))):
            raise ValueError("an op is listed twice in 'ops': remove one")
        if len({block.stage is None for block in self.blocks}) > 1:
            raise ValueError("give 'stage' for every block or for none")
        for index, block in enumerate(self.blocks, 1):
            what = f"block {index} (width {block.width}, reduction {block.reduction})"
            rule = (
                f"A connection spans at most max_jump = {self.max_jump} blocks and one stage, and "
                "keeps or doubles the reduction: change one of these, or remove the block"
            )
            if not any(target == index for _, target in self.edges):
                raise ValueError(f"{what} is unreachable. {rule}")
            if not any(source == index for source, _ in self.edges):
                raise ValueError(f"{what} leads nowhere. {rule}")
        return self

    def __iter__(self) -> Generator[tuple[str, Any], None, None]:
        # Leave out cached properties, which pydantic would pass on to `replace`.
        return ((name, getattr(self, name)) for name in type(self).model_fields)

    @property
    def tail_index(self) -> int:
        return len(self.blocks) + 1

    @cached_property
    def _reductions(self) -> list[int]:
        return [math.prod(f.stride for f in self.fixed), *(b.reduction for b in self.blocks)]

    @cached_property
    def edges(self) -> tuple[tuple[int, int], ...]:
        """Every (source, target) connection, in order of source."""
        stages = [0, *(block.stage or 0 for block in self.blocks)]
        stages.append(stages[-1] + (self.blocks[0].stage is not None))
        sizes = self._reductions
        return tuple(
            (i, j)
            for i in range(self.tail_index)
            for j in range(i + 1, min(i + self.max_jump, self.tail_index) + 1)
            if stages[j] - stages[i] <= 1
            and (j == self.tail_index or sizes[j] in (sizes[i], 2 * sizes[i]))
            and (j == self.tail_index or sizes[j] == sizes[i] or self._may_halve(i))
        )

    def _last_at(self, reduction: int) -> int:
        return max(block for block, own in enumerate(self._reductions) if own == reduction)

    def _may_halve(self, block: int) -> bool:
        """A neck must read the same widths on every path, or its cost would depend on the path."""
        reduction = self._reductions[block]
        return not 0 < self.finest_stride <= reduction or block == self._last_at(reduction)

    def _closings(self, block: int) -> list[tuple[Segment, Segment]]:
        """What may end a path that leaves for the tail there."""
        passed = sorted({each for each in self._reductions if each < self._reductions[block]})
        finer = [*self.fixed_segment.left_behind, *(self.shape(self._last_at(r)) for r in passed)]
        widths = dict.fromkeys((self.tail_width, *self.other_tail_widths))
        return [self.closing_segments(self.shape(block), finer, width) for width in widths]

    def for_boxes(self, finest_stride: int) -> Self:
        return self if self.finds_boxes else self.with_neck(finest_stride, _NECK_WIDTH)

    def own_ops(self, node: int) -> tuple[str, ...]:
        return (self.blocks[node - 1].ops or ()) if node else ()

    def begins_with(self, part: Segment) -> bool:
        return part.input == self.input_shape

    def ops_of(self, block: int) -> tuple[str, ...]:
        return self.own_ops(block) or self.ops

    def shape(self, block: int) -> Shape:
        width = self.blocks[block - 1].width if block else self.fixed[-1].width
        return self.input_shape.through(width, self._reductions[block])

    def stride(self, source: int, target: int) -> int:
        return self._reductions[target] // self._reductions[source]

    def head(self, source: int, target: int, op: str) -> Segment:
        width = self.blocks[target - 1].width
        return place(op, self.shape(source), width, self.stride(source, target))

    def stacking(self, block: int, op: str) -> Segment:
        return place(op, self.shape(block), self.blocks[block - 1].width)

    def stack(self, block: int) -> list[Mapping[str, Segment]]:
        count = self.blocks[block - 1].stacking if block else 0
        return [{op: self.stacking(block, op) for op in self.ops_of(block)} for _ in range(count)]

    @property
    def connections(self) -> list[Connection]:
        found = []
        for i, j in self.edges:
            if j == self.tail_index:
                found += [Connection(i, j, {}, parts) for parts in self._closings(i)]
            else:
                found.append(Connection(i, j, {op: self.head(i, j, op) for op in self.ops_of(j)}))
        return found

    @property
    def constant_parts(self) -> tuple[Segment, ...]:
        return (self.fixed_segment,)

    def segments(self) -> list[Segment]:
        found = [self.fixed_segment]
        for _, target, head, parts in self.connections:
            found += [*head.values(), *parts]
            if head:
                found += [part for row in self.stack(target)[:1] for part in row.values()]
        return list(dict.fromkeys(found))

    def assemble(self, path: Sequence[tuple[Connection, Sequence[str]]]) -> Architecture:
        network = self.architecture((connection.target, ops) for connection, ops in path[:-1])
        [tail] = path[-1][0].parts[0].layers
        return network if tail.op == "pool" else network.replace(tail_width=tail.out_channels)

    def architecture(self, path: Iterable[tuple[int, Sequence[str]]]) -> Architecture:
        """The network that visits these blocks with these ops, head first. Skips are dropped."""
        blocks, source = [], 0
        for index, ops in path:
            kept = tuple(op for op in ops if op != SKIP)
            width, stride = self.blocks[index - 1].width, self.stride(source, index)
            blocks.append(Block(width=width, stride=1 if stride == 1 else 2, ops=kept))
            source = index
        stem = {name: getattr(self, name) for name in FixedParts.model_fields}
        return Architecture(**stem, blocks=tuple(blocks))

    def widened(self, factor: float) -> Self:
        """With every width about that many times as large, in whole blocks of channels."""

        def scaled(width: int, block: int = 16) -> int:
            return block * math.ceil(factor * width / block)

        return self.replace(
            fixed=[layer.replace(width=scaled(layer.width, 8)) for layer in self.fixed],
            blocks=[block.replace(width=scaled(block.width)) for block in self.blocks],
            tail_width=self.tail_width and scaled(self.tail_width),
            other_tail_widths=[*map(scaled, self.other_tail_widths)],
        )

    def at_sizes(self, sizes: Sequence[int | tuple[int, int]]) -> Self:
        return self.replace(input_size=sizes[-1])

    def for_images(
        self, frame: tuple[int, int], uniform: bool, grey: bool, sides_px: Sequence[int]
    ) -> Self:
        """Small images keep their size. Otherwise, a preset's square takes their proportions."""
        size = height, width = self.input_size
        if uniform and max(frame) <= max(SMALL_PX, *size):
            size = frame
        elif height == width and self.is_preset:
            size = shaped_like(frame, height)
        return self.adapt(size, 1 if grey else 3)

    @property
    def is_preset(self) -> bool:
        """Whether it is one, apart from its input, its classes and a neck."""
        return self.name in preset_names() and self.preset_like(self.name) == self

    def preset_like(self, name: str) -> "Space":
        """That preset, for the same images and labels."""
        preset = load_preset(name)
        preset = preset.for_boxes(self.finest_stride) if self.finds_boxes else preset
        return preset.adapt(self.input_size, self.channels, self.classes)


def preset_names() -> list[str]:
    return sorted(item.name.removesuffix(".toml") for item in _PRESETS.iterdir())


def load_preset(name: str) -> Space:
    return Space.parse({"name": name, **read_toml(_PRESETS / f"{name}.toml")}, name)
