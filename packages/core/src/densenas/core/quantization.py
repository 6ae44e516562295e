"""INT8: which values are rounded, and onto which grid. The graph and its simulation share this."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

from densenas.core.layers import Layer
from densenas.core.primitives import Linear

# Of the activations. CPUs are quickest with unsigned ones, and TensorRT takes only signed,
# symmetric ones. Without VNNI, an x86 sum of products overflows unless the weights have 7 bits.
Int8Form = Literal["unsigned", "unsigned-7-bit", "signed"]
Range = tuple[float, float]
IMAGES = "images"


class Grid(NamedTuple):
    """A value is `scale` × (an integer from `least` to `most` − `zero`)."""

    scale: float
    zero: int
    least: int
    most: int


def grid_for(values: Range, form: Int8Form) -> Grid:
    low, high = min(values[0], 0), max(values[1], 1e-6)
    if form == "signed":
        return Grid(max(-low, high) / 127, 0, -128, 127)
    return Grid((high - low) / 255, round(255 * -low / (high - low)), 0, 255)


def weight_levels(form: Int8Form) -> int:
    return 63 if form == "unsigned-7-bit" else 127


@cache
def rounded_nodes(layer: Layer, form: Int8Form) -> frozenset[str]:
    """All but the logits, and the inputs of the activations that the runtime fuses."""
    fused = ("relu", "relu6", *(("hswish", "silu", "sigmoid", "hsigmoid") * (form == "signed")))
    inside = {node.inputs[0] for node in layer.nodes if node.primitive in fused}
    return frozenset(n.name for n in layer.nodes if not isinstance(n.primitive, Linear)) - inside


@dataclass(frozen=True)
class Quantization:
    """`range_of` takes "LAYER.NAME" or `IMAGES`. By default its ranges only serve for timing.

    The layers numbered in `floats` round nothing, apart from an output that an INT8 layer reads.
    """

    form: Int8Form
    range_of: Callable[[str], Range] | None = None

    floats: frozenset[int] = frozenset()

    def rounds(self, index: int, layer: Layer, name: str) -> bool:
        if name == layer.nodes[-1].name:
            # A runtime only fuses an INT8 convolution whose output is rounded too.
            wanted = not {index, index + 1} <= self.floats
        else:
            wanted = index not in self.floats
        return wanted and name in rounded_nodes(layer, self.form)

    def grid(self, path: str, rectified: bool = False) -> Grid:
        values = self.range_of(path) if self.range_of else (0 if rectified else -4, 4)
        return grid_for(values, self.form)
