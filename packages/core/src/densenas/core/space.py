"""A densely connected search space, and the TOML files that describe one."""

import math
from collections.abc import Generator, Iterable, Mapping, Sequence
from functools import cached_property
from importlib.resources import as_file, files
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Discriminator, Field, Tag, model_validator

from densenas.core.arch import Architecture, Block, Stem, Width
from densenas.core.errors import DensenasError
from densenas.core.files import Record, StrPath, added, read_toml
from densenas.core.layers import Connection, Segment, place
from densenas.core.ops import SKIP, OpName
from densenas.core.parent_space import ParentSpace
from densenas.core.pretrained.fetching import EXAMPLE, is_pretrained
from densenas.core.pretrained.reading import Pretrained
from densenas.core.primitives import Shape

MAX_BLOCKS = 64
MAX_OPS = 32
MAX_STACKING = 32
_PRESETS = files("densenas.core") / "presets"


class SpaceBlock(Record):
    """`reduction` is how many times smaller than the input image the block's maps are.

    `ops` are the candidates of its layers, in place of the space's.
    """

    width: Width
    reduction: int = Field(ge=1)
    stacking: int = Field(default=3, ge=0, le=MAX_STACKING)
    stage: int | None = Field(default=None, ge=0)
    ops: tuple[OpName, ...] | None = added(None, min_length=1, max_length=MAX_OPS)


class Space(Stem):
    """Block 0 is the fixed layers, `blocks` are 1 to n, and index n + 1 is the tail."""

    name: str
    ops: tuple[OpName, ...] = Field(min_length=1, max_length=MAX_OPS)
    max_jump: int = Field(ge=1)
    blocks: tuple[SpaceBlock, ...] = Field(min_length=1, max_length=MAX_BLOCKS)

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
        )

    @property
    def path_count(self) -> int:
        counts = [1] + [0] * self.tail_index
        for source, target in self.edges:
            counts[target] += counts[source]
        return counts[-1]

    def ops_of(self, block: int) -> tuple[str, ...]:
        return self.blocks[block - 1].ops or self.ops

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
        """The candidates of each stacking layer."""
        count = self.blocks[block - 1].stacking if block else 0
        return [{op: self.stacking(block, op) for op in self.ops_of(block)} for _ in range(count)]

    @property
    def connections(self) -> list[Connection]:
        return [
            Connection(i, j, {}, self.closing_segments(self.shape(i)))
            if j == self.tail_index
            else Connection(i, j, {op: self.head(i, j, op) for op in self.ops_of(j)})
            for i, j in self.edges
        ]

    @property
    def constant_parts(self) -> tuple[Segment, ...]:
        """What every network runs, whatever its path."""
        return (self.fixed_segment,)

    def segments(self) -> list[Segment]:
        """Each distinct op and shape that an architecture of this space can hold."""
        found = [self.fixed_segment]
        for _, target, head, parts in self.connections:
            found += [*head.values(), *parts]
            found += (
                [part for row in self.stack(target)[:1] for part in row.values()] if head else []
            )
        return list(dict.fromkeys(found))

    def assemble(self, path: Sequence[tuple[Connection, Sequence[str]]]) -> Architecture:
        """The network along these connections, with these ops on each."""
        return self.architecture((connection.target, ops) for connection, ops in path[:-1])

    def architecture(self, path: Iterable[tuple[int, Sequence[str]]]) -> Architecture:
        """The network that visits these blocks with these ops, head first. Skips are dropped."""
        blocks, source = [], 0
        for index, ops in path:
            kept = tuple(op for op in ops if op != SKIP)
            width, stride = self.blocks[index - 1].width, self.stride(source, index)
            blocks.append(Block(width=width, stride=1 if stride == 1 else 2, ops=kept))
            source = index
        stem = {name: getattr(self, name) for name in Stem.model_fields}
        return Architecture(**stem, blocks=tuple(blocks))

    def adapt(
        self,
        input_size: int | tuple[int, int] | None = None,
        channels: int | None = None,
        classes: int | None = None,
    ) -> "Space":
        """The same space for other images. What is left out stays as it is."""
        changes = {"input_size": input_size, "channels": channels, "classes": classes}
        return self.replace(**{key: value for key, value in changes.items() if value is not None})


def _kind(value: object) -> str:
    of_parent = (
        "input_sizes" in value if isinstance(value, dict) else isinstance(value, ParentSpace)
    )
    return "parent" if of_parent else "dense"


AnySpace = Annotated[
    Annotated[Space, Tag("dense")] | Annotated[ParentSpace, Tag("parent")], Discriminator(_kind)
]
# What the space `pretrained` chooses from, the lightest first.
PARENTS = (
    "timm/mobilenetv3_small_100.lamb_in1k",
    "timm/mobilenetv4_conv_small.e2400_r224_in1k",
    "timm/efficientnet_b0.ra_in1k",
)


def preset_names() -> list[str]:
    return sorted(item.name.removesuffix(".toml") for item in _PRESETS.iterdir())


def load_space(source: StrPath) -> AnySpace:
    """Load a search space.

    Args:
        source: A preset's name, a TOML file, a pretrained network, or `pretrained` for the
            lightest of those that `densenas run` chooses from.

    Returns:
        The space.

    Raises:
        DensenasError: The name is unknown, or the file is not a valid space.
    """
    if source in preset_names():
        with as_file(_PRESETS / f"{source}.toml") as path:
            return load_space(path)
    if source == "pretrained" and not Path(source).exists():
        source = PARENTS[0]
    if is_pretrained(source):
        found = Pretrained(source)
        return ParentSpace.of(found.name, found.architecture)
    if not Path(source).is_file():
        raise DensenasError(
            f"No space '{source}'. Give a TOML file, a pretrained network such as {EXAMPLE}, "
            f"or one of: {', '.join(preset_names())}, pretrained."
        )
    return Space.parse({"name": Path(source).stem, **read_toml(source)}, str(source))
