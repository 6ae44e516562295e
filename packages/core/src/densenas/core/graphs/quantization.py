"""INT8: which values are rounded, and onto which grid. The graph and its simulation share this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from densenas.core.graphs.weights import Floats
from densenas.core.ops.layers import Layer
from densenas.core.ops.primitives import Conv, ends_network

# Of the activations. CPUs are quickest with unsigned ones, and TensorRT takes only signed,
# symmetric ones. Without VNNI, an x86 sum of products overflows unless the weights have 7 bits.
# A fused form is unsigned, for a runtime that does all that follows a convolution in one pass.
# `signed-inputs` places its rounding as NVIDIA advises, and `signed` is that of earlier tables.
# `asymmetric` is LiteRT's: the unsigned grid, stored as signed bytes.
# `float-stem-7-bit` is unsigned too, but ONNX Runtime has no quick INT8 kernel for an image.
Int8Form = Literal[
    "unsigned",
    "unsigned-7-bit",
    "fused",
    "fused-7-bit",
    "signed",
    "signed-inputs",
    "asymmetric",
    "float-stem-7-bit",
]
_SEVEN_BIT_TWINS: dict[Int8Form, Int8Form] = {"unsigned": "unsigned-7-bit", "fused": "fused-7-bit"}
Range = tuple[float, float]
IMAGES, _MOST_IMAGE_CHANNELS = "images", 3


class Grid(NamedTuple):
    """A value is `scale` × (an integer from `least` to `most` − `zero`)."""

    scale: float
    zero: int
    least: int
    most: int


def is_signed(form: Int8Form) -> bool:
    return form.startswith("signed")


def grid_for(values: Range, form: Int8Form) -> Grid:
    low, high = min(values[0], 0), max(values[1], 1e-6)
    if is_signed(form):
        return Grid(max(-low, high) / 127, 0, -128, 127)
    return Grid((high - low) / 255, round(255 * -low / (high - low)), 0, 255)


def weight_levels(form: Int8Form) -> int:
    return 63 if form.endswith("7-bit") else 127


def portable_form(form: Int8Form) -> Int8Form:
    """The twin of a CPU's form whose sums overflow on no x86 processor.

    The two run in the same kernels, so a table of one holds for the other.
    """
    return _SEVEN_BIT_TWINS.get(form, form)


def float_layers(layers: Sequence[Layer], form: Int8Form) -> frozenset[int]:
    """The numbers of those that this form always leaves in FP32."""
    first = layers[0].nodes[0].primitive
    is_stem = isinstance(first, Conv) and first.in_channels <= _MOST_IMAGE_CHANNELS
    return frozenset([0] if is_stem and form.startswith("float-stem") else [])


def weight_scales(weight: Floats, bias: Floats, input_step: float, form: Int8Form) -> Floats:
    """For each output channel. A dead one's tiny weights must leave its bias room in 32 bits."""
    largest = np.abs(weight).reshape(len(weight), -1).max(1)
    scales: Floats = np.maximum(
        largest / weight_levels(form), np.abs(bias) / input_step / 2**30 + 1e-12
    )
    return scales


def fuses_activations(form: Int8Form) -> bool:
    """All of them, and not only ReLU and ReLU6."""
    return form.startswith(("fused", "signed"))


def has_gains(form: Int8Form) -> bool:
    return form.startswith("fused")


@cache
def gained_nodes(layer: Layer, form: Int8Form) -> dict[str, int]:
    """Activations that are followed by a gain for each channel, and their widths.

    ReLU needs none: its gains go into the weights before it.
    """
    specs = {node.name: node.primitive for node in layer.nodes}
    return {
        node.name: before.out_channels
        for node in layer.nodes
        if has_gains(form)
        and node.primitive in ("relu6", "hswish", "silu")
        and isinstance(before := specs.get(node.inputs[0]), Conv)
    }


@cache
def rounded_nodes(layer: Layer, form: Int8Form) -> frozenset[str]:
    """All but the logits, the inputs of fused activations, and gates that need no rounding."""
    gates = ("sigmoid", "hsigmoid")
    fused = ("relu", "relu6", *(("hswish", "silu", *gates) if fuses_activations(form) else ()))
    inside = {node.inputs[0] for node in layer.nodes if node.primitive in fused}
    inside |= {node.name for node in layer.nodes if node.primitive in gates and has_gains(form)}
    if form == "signed-inputs":
        # A convolution only fuses with its sum if nothing lies between. The shortcut stays rounded.
        inside |= {node.inputs[0] for node in layer.nodes if node.primitive == "add"}
        # TensorRT 8 may find no kernel for a depthwise convolution that is fused with a swish.
        depthwise = {
            n.name for n in layer.nodes if isinstance(n.primitive, Conv) and n.primitive.depthwise
        }
        before_swish = {n.inputs[0] for n in layer.nodes if n.primitive in ("hswish", "silu")}
        inside -= depthwise & before_swish
    return frozenset(n.name for n in layer.nodes if not ends_network(n.primitive)) - inside


@dataclass(frozen=True)
class Quantization:
    """`range_of` and `gain_of` take "LAYER.NAME" or `IMAGES`. Their defaults serve only for timing.

    The layers numbered in `floats` round nothing, apart from an output that an INT8 layer reads.
    """

    form: Int8Form
    range_of: Callable[[str], Range] | None = None
    floats: frozenset[int] = frozenset()
    gain_of: Callable[[str], ArrayLike] | None = None
    # The layers whose outputs a neck in INT8 reads.
    read_later: frozenset[int] = frozenset()

    def rounds(self, index: int, layer: Layer, name: str) -> bool:
        if name == layer.nodes[-1].name:
            # A runtime only fuses an INT8 convolution whose output is rounded too.
            wanted = not {index, index + 1} <= self.floats or index in self.read_later
        else:
            wanted = index not in self.floats
        return wanted and name in rounded_nodes(layer, self.form)

    def grid(self, path: str, rectified: bool = False) -> Grid:
        values = self.range_of(path) if self.range_of else (0 if rectified else -4, 4)
        return grid_for(values, self.form)

    def gain(self, path: str, channels: int) -> ArrayLike:
        # Equal gains would be optimised away.
        values = self.gain_of(path) if self.gain_of else np.linspace(1, 1.25, channels)
        return np.reshape(values, (1, channels, 1, 1))


def overflow_notice(file: str, form: Int8Form | None) -> str | None:
    if form not in _SEVEN_BIT_TWINS:
        return None
    return (
        f"{file} has 8-bit weights, and gives wrong answers on an x86 CPU without VNNI. Export it "
        "with --force and without --int8-form for a file that is right on every CPU. In ONNX "
        "Runtime, setting `session.x64quantprecision` to 1 mends it too, more slowly."
    )
