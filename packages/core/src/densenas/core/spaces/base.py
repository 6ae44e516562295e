"""What every kind of space offers: a graph whose paths are its networks."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, Self

from densenas.core.graphs.quantization import Int8Form
from densenas.core.ops.layers import Connection, Segment
from densenas.core.ops.primitives import Shape
from densenas.core.spaces.architecture import Architecture, FixedParts, InputSize


class SearchSpace(FixedParts):
    """Its nodes are numbered in running order, from 0 up to `tail_index`."""

    KIND: ClassVar[str]
    # Whether equal layers in other places have other weights, and so make other networks.
    PLACES_MATTER: ClassVar[bool] = False

    name: str

    @property
    @abstractmethod
    def tail_index(self) -> int: ...

    @abstractmethod
    def shape(self, node: int) -> Shape: ...

    @abstractmethod
    def stack(self, node: int) -> list[Mapping[str, Segment]]:
        """The candidates of each of that node's stacking layers."""

    @property
    @abstractmethod
    def connections(self) -> list[Connection]:
        """In order of their sources."""

    @abstractmethod
    def segments(self) -> list[Segment]:
        """Each distinct op and shape that an architecture of this space can hold."""

    @abstractmethod
    def assemble(self, path: Sequence[tuple[Connection, Sequence[str]]]) -> Architecture:
        """The network along these connections, with these ops on each."""

    @abstractmethod
    def begins_with(self, part: Segment) -> bool:
        """Whether `part` is the first of a network."""

    @abstractmethod
    def at_sizes(self, sizes: Sequence[int | tuple[int, int]]) -> Self:
        """For these rising input sizes, or for the last if it can have only one."""

    @abstractmethod
    def for_images(
        self, frame: tuple[int, int], uniform: bool, grey: bool, sides_px: Sequence[int]
    ) -> Self:
        """For images of about that size. `uniform` says that all have exactly that size.

        If it has several input sizes, and nobody chose those, they get these sides.
        """

    @abstractmethod
    def for_boxes(self, finest_stride: int) -> Self:
        """With a neck in place of its tail, unless it has one."""

    def adapt(
        self, input_size: InputSize = None, channels: int | None = None, classes: int | None = None
    ) -> Self:
        """The same space for other images. What is left out stays as it is."""
        sized = self if input_size is None else self.at_sizes([input_size])
        changes = {"channels": channels, "classes": classes}
        return sized.replace(**{key: value for key, value in changes.items() if value is not None})

    def for_int8(self, form: Int8Form | None) -> Self:
        """With only the ops that this form of INT8 can keep accurate."""
        return self

    def extends(self, other: "SearchSpace") -> bool:
        """Whether a table of `other` can take in this space's ops."""
        return self.input_shapes == other.input_shapes

    def own_ops(self, node: int) -> tuple[str, ...]:
        """The candidates that were chosen for that node alone."""
        return ()

    @property
    def parent_name(self) -> str | None:
        """The pretrained network whose weights its networks start from."""
        return None

    @property
    def is_open_ended(self) -> bool:
        """Whether its largest network is a good answer to any budget above it.

        A detector's space has the largest input that its boxes gain from.
        """
        return bool(self.parent_name or self.finds_boxes)

    @property
    def constant_parts(self) -> tuple[Segment, ...]:
        """What every network runs, whatever its path."""
        return ()

    @property
    def sizes(self) -> list[tuple[int, int]]:
        return [(shape.height, shape.width) for shape in self.input_shapes]

    @property
    def inputs(self) -> str:
        return ", ".join(map(str, self.input_shapes))

    @property
    def path_count(self) -> int:
        counts = [1] + [0] * self.tail_index
        for connection in self.connections:
            counts[connection.target] += counts[connection.source]
        return counts[-1]
