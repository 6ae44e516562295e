"""The few primitives that every op is composed of."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

INPUT = "input"


class Shape(NamedTuple):
    channels: int
    height: int
    width: int

    def __str__(self) -> str:
        return f"{self.channels}x{self.height}x{self.width}"

    def through(self, channels: int, stride: int) -> "Shape":
        """The shape after an odd kernel with padding k // 2."""
        return Shape(channels, -(-self.height // stride), -(-self.width // stride))


@dataclass(frozen=True)
class Conv:
    """A convolution padded by kernel // 2, with a batch norm or else a bias."""

    in_channels: int
    out_channels: int
    kernel: int = 1
    stride: int = 1
    groups: int = 1
    norm: bool = True
    ends_branch: bool = False  # Its norm's scale may start at zero: a shortcut passes it by.
    ends_network: bool = False  # Its values are the answers, so INT8 does not round them.

    @property
    def depthwise(self) -> bool:
        return 1 < self.groups == self.in_channels == self.out_channels

    @property
    def weight_shape(self) -> tuple[int, int, int, int]:
        return self.out_channels, self.in_channels // self.groups, self.kernel, self.kernel


@dataclass(frozen=True)
class Linear:
    """Flattens a 1×1 map and applies a matrix and a bias."""

    in_channels: int
    out_channels: int

    @property
    def weight_shape(self) -> tuple[int, int]:
        return self.out_channels, self.in_channels


Activation = Literal["relu", "relu6", "hswish", "silu", "sigmoid", "hsigmoid"]
# `pool` averages the whole map. `maxpool` is 3×3 with stride 2.
# `merge` adds its second input to its first, after repeating each of its rows and columns.
Weightless = Activation | Literal["pool", "maxpool", "add", "multiply", "merge"]
Primitive = Conv | Linear | Weightless


def lateral_name(index: int) -> str:
    """That of a layer's further input: 0 is the last map with twice the size of `INPUT`."""
    return f"lateral{index}"


def ends_network(primitive: Primitive) -> bool:
    return isinstance(primitive, Linear) or (isinstance(primitive, Conv) and primitive.ends_network)


@dataclass(frozen=True)
class Node:
    """One primitive in an op. Without `inputs` it reads the node before it."""

    name: str
    primitive: Primitive
    inputs: tuple[str, ...] = ()


def output_shape(primitive: Primitive, shape: Shape) -> Shape:
    """A node's shape, given that of its first input."""
    if isinstance(primitive, Conv):
        return shape.through(primitive.out_channels, primitive.stride)
    if isinstance(primitive, Linear):
        return Shape(primitive.out_channels, 1, 1)
    if primitive == "maxpool":
        return shape.through(shape.channels, 2)
    return Shape(shape.channels, 1, 1) if primitive == "pool" else shape
