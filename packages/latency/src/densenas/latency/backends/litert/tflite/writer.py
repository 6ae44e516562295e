"""The LiteRT graph of a description: channels last, in operators that XNNPACK takes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from densenas.core.graphs.onnx_writer import BOXES_NAME, INPUT_NAME, OUTPUT_NAME, PROBABILITIES_NAME
from densenas.core.graphs.quantization import IMAGES, Grid, Quantization, grid_for, weight_scales
from densenas.core.graphs.weights import Floats, PixelInput, Weights
from densenas.core.ops.layers import NOVELTY, Laterals, Layer, Segment
from densenas.core.ops.primitives import Conv, Linear, Node, Shape, output_shape
from densenas.latency.backends.litert.tflite.description import described
from densenas.latency.backends.litert.tflite.file import Rounding, TfliteFile
from densenas.latency.backends.litert.tflite.picking import write_picking

# Numbers from the schema.
_SAME, _VALID = 0, 1
_FUSED = {"": 0, "relu": 1, "relu6": 3}
_SIGMOID_GRID = Grid(1 / 256, 0, 0, 255)  # The specification fixes it.


class _Value(NamedTuple):
    """A tensor. Without a `grid` it holds floats, and if `rectified` none below zero."""

    number: int
    shape: Shape
    grid: Grid | None
    rectified: bool = False


def _rounding(grid: Grid | None) -> Rounding | None:
    return grid and (grid.scale, grid.zero - 128, 0)


class _Writer:
    def __init__(self, batch_size: int | None, weights: Weights) -> None:
        self.file, self.batch, self._weights = TfliteFile(), batch_size or -1, weights
        self._laterals = Laterals[_Value]()

    def value(self, name: str, shape: Shape, grid: Grid | None) -> _Value:
        dims = self.batch, *shape[1:], shape.channels
        number = self.file.tensor(name, dims, "int8" if grid else "float32", _rounding(grid))
        return _Value(number, shape, grid)

    def emit(
        self,
        operator: str,
        inputs: Sequence[_Value | int],
        out: _Value,
        options: str = "",
        **fields: object,
    ) -> _Value:
        numbers = [each if isinstance(each, int) else each.number for each in inputs]
        self.file.operator(operator, numbers, out.number, options, **fields)
        return out

    def on_grid(self, name: str, x: _Value, grid: Grid | None) -> _Value:
        """From floats to that grid, or back."""
        if (grid is None) == (x.grid is None):
            return x
        out = self.value(f"{name}.{'int8' if grid else 'float'}", x.shape, grid)
        self.emit("QUANTIZE" if grid else "DEQUANTIZE", [x], out)
        return out._replace(rectified=x.rectified)

    def normalised(self, pixels: PixelInput, shape: Shape) -> tuple[int, _Value]:
        """The input, and the floats that the network takes."""
        dims = self.batch, *shape[1:], pixels.channels
        source = self.file.tensor(INPUT_NAME, dims, "uint8", (1, 0, 0))
        x = self.value("pixels", shape._replace(channels=pixels.channels), None)
        self.emit("DEQUANTIZE", [source], x)
        for kind, values in zip(("Sub", "Mul"), pixels.offset_and_gain, strict=True):
            # A whole row, since it is slow to broadcast over three values.
            row = self.file.constant(f"pixels.{kind}.by", np.tile(values, (shape.width, 1)))
            x = self.emit(kind.upper(), [x, row], self.value(f"pixels.{kind}", shape, None), kind)
        return source, x

    def _padded(
        self, path: str, x: _Value, kernel: int, stride: int, for_maximum: bool = False
    ) -> tuple[_Value, int]:
        """SAME is only torch's padding where it adds as much on both sides."""
        if kernel == 1 or stride == 1 or (x.shape.height % 2 and x.shape.width % 2):
            return x, _SAME
        pad, (channels, height, width) = kernel // 2, x.shape
        sides = np.array([[0, 0], [pad, pad], [pad, pad], [0, 0]], np.int32)
        inputs: list[_Value | int] = [x, self.file.constant(f"{path}.padding", sides)]
        if for_maximum and not x.rectified:
            least = np.array([-128], np.int8) if x.grid else np.array([-3e38], np.float32)
            inputs.append(self.file.constant(f"{path}.least", least, _rounding(x.grid)))
        padded = Shape(channels, height + 2 * pad, width + 2 * pad)
        out = self.value(f"{path}.padded", padded, x.grid)
        return self.emit("PADV2" if inputs[2:] else "PAD", inputs, out), _VALID

    def _parameters(
        self, path: str, x: _Value, weight: Floats, bias: Floats, depthwise: bool
    ) -> list[int]:
        order, axis = ((1, 2, 3, 0), 3) if depthwise else ((0, 2, 3, 1), 0)
        if x.grid is None:
            return [
                self.file.constant(f"{path}.weight", weight.transpose(order)),
                self.file.constant(f"{path}.bias", bias),
            ]
        scale = weight_scales(weight, bias, x.grid.scale, "asymmetric")
        sums, zeros = scale * np.float32(x.grid.scale), 0 * scale
        levels = np.rint(weight.T / scale).T.astype(np.int8).transpose(order)
        bias_levels = np.rint(bias / sums).astype(np.int32)
        return [
            self.file.constant(f"{path}.weight", levels, (scale, zeros, axis)),
            self.file.constant(f"{path}.bias", bias_levels, (sums, zeros, 0)),
        ]

    def _conv(self, path: str, spec: Conv, x: _Value, out: _Value, fused: str) -> _Value:
        tensors = self._parameters(path, x, *self._weights(path, spec), spec.depthwise)
        x, padding = self._padded(path, x, spec.kernel, spec.stride)
        how = {
            "padding": padding,
            "strideH": spec.stride,
            "strideW": spec.stride,
            "fusedActivationFunction": _FUSED[fused],
        }
        if spec.depthwise:
            return self.emit(
                "DEPTHWISE_CONV_2D", [x, *tensors], out, "DepthwiseConv2D", depthMultiplier=1, **how
            )
        return self.emit("CONV_2D", [x, *tensors], out, "Conv2D", **how)

    def _dense(self, path: str, x: int, weight: Floats, bias: Floats) -> int:
        tensors = map(self.file.constant, (f"{path}.weight", f"{path}.bias"), (weight, bias))
        out = self.file.tensor(path, (self.batch, len(bias)), "float32")
        self.file.operator("FULLY_CONNECTED", [x, *tensors], out, "FullyConnected")
        return out

    def _linear(self, path: str, spec: Linear, x: _Value) -> _Value:
        """Always in floats, as the logits are not rounded."""
        logits = self._dense(path, self.on_grid(path, x, None).number, *self._weights(path, spec))
        return _Value(logits, Shape(spec.out_channels, 1, 1), None)

    def _gate(self, path: str, x: _Value, hard: bool, grid: Grid | None) -> _Value:
        if not hard:
            return self.emit("LOGISTIC", [x], self.value(path, x.shape, grid and _SIGMOID_GRID))

        def number(name: str, value: float) -> int:
            if grid is None:
                return self.file.constant(f"{path}.{name}", np.array([value], np.float32))
            return self.file.constant(
                f"{path}.{name}", np.array([127], np.int8), (value / 255, -128, 0)
            )

        sixes = self.value(f"{path}.sixes", x.shape, grid and grid_for((0, 6), "asymmetric"))
        three = number("three", 3)
        self.emit("ADD", [x, three], sixes, "Add", fusedActivationFunction=_FUSED["relu6"])
        sixth = number("sixth", 1 / 6)
        return self.emit("MUL", [sixes, sixth], self.value(path, x.shape, grid), "Mul")

    def node(
        self, path: str, node: Node, inputs: list[_Value], fused: str, grid: Grid | None
    ) -> _Value:
        """`fused` is the ReLU that follows, if any, and `grid` that of the result."""
        spec, x = node.primitive, inputs[0]
        if isinstance(spec, Linear):
            return self._linear(path, spec, x)
        if spec in ("sigmoid", "hsigmoid"):
            return self._gate(path, x, spec == "hsigmoid", grid)
        out = self.value(path, output_shape(spec, x.shape), x.grid if spec == "maxpool" else grid)
        out = out._replace(rectified=bool(fused))
        if isinstance(spec, Conv):
            x = self.on_grid(path, x, None) if spec.ends_network else x
            return self._conv(path, spec, x, out, fused)
        if spec == "merge":
            size = self.file.constant(f"{path}.size", np.array(x.shape[1:], np.int32))
            doubled = self.value(f"{path}.doubled", x.shape, inputs[1].grid)
            inputs = [x, self.emit("RESIZE_NEAREST_NEIGHBOR", [inputs[1], size], doubled)]
        if spec in ("add", "merge"):
            return self.emit("ADD", inputs, out, "Add", fusedActivationFunction=_FUSED[fused])
        if spec == "pool":
            axes = self.file.constant(f"{path}.axes", np.array([1, 2], np.int32))
            return self.emit("MEAN", [x, axes], out, "Reducer", keepDims=True)
        if spec == "maxpool":
            x, padding = self._padded(path, x, 3, 2, for_maximum=True)
            window = {"strideH": 2, "strideW": 2, "filterHeight": 3, "filterWidth": 3}
            return self.emit("MAX_POOL_2D", [x], out, "Pool2D", padding=padding, **window)
        if spec == "hswish" and grid is None:  # In INT8, XNNPACK only takes its parts.
            return self.emit("HARD_SWISH", [x], out)
        if spec in ("hswish", "silu"):
            gate_grid = grid and grid_for((0, 1), "asymmetric")
            inputs = [x, self._gate(f"{path}.gate", x, spec == "hswish", gate_grid)]
        return self.emit("MUL", inputs, out, "Mul")

    def layer(self, index: int, layer: Layer, x: _Value, int8: Quantization | None) -> _Value:
        def grid_after(node: Node) -> Grid | None:
            if int8 is None or not int8.rounds(index, layer, node.name):
                return None
            return int8.grid(f"{index}.{node.name}", node.primitive in _FUSED)

        in_floats = int8 is None or index in int8.floats
        values = {
            name: self.on_grid(f"{index}.{name}", each, None) if in_floats else each
            for name, each in self._laterals.inputs(layer, x).items()
        }
        relus = {node.inputs[0]: node for node in layer.nodes if node.primitive in _FUSED}
        for node in layer.nodes:
            if node.primitive not in _FUSED:
                last, inputs = relus.get(node.name, node), [values[name] for name in node.inputs]
                fused = "" if last is node else str(last.primitive)
                grid = None if in_floats else grid_after(last)
                x = values[last.name] = self.node(f"{index}.{node.name}", node, inputs, fused, grid)
        return self.on_grid(f"{index}.output", x, grid_after(layer.nodes[-1])) if in_floats else x

    def novelty(self, maps: list[_Value], network: Segment) -> int:
        """Always in floats. Its operators count as part of the last layer."""
        file, path, spec = self.file, f"{len(network.layers) - 1}.{NOVELTY}", network.novelty_map
        means = [
            self.node(
                f"{path}.mean{n}",
                Node("", "pool"),
                [self.on_grid(f"{path}.{n}", x, None)],
                "",
                None,
            )
            for n, x in enumerate(maps)
        ]
        x = self.value(f"{path}.means", Shape(spec.in_channels, 1, 1), None)
        x = self.emit("CONCATENATION", means, x, "Concatenation", axis=3) if means[1:] else means[0]
        weight, bias = self._weights(NOVELTY, spec)
        whitened = self._dense(f"{path}.whitened", x.number, weight, bias)
        squares = file.tensor(f"{path}.squares", (self.batch, len(bias)), "float32")
        file.operator("MUL", [whitened, whitened], squares, "Mul")
        # Older versions of XNNPACK take no SUM.
        total = self._dense(f"{path}.total", squares, np.ones_like(bias)[None], 0 * bias[:1])
        file.tensors[total].name = NOVELTY
        return total


def write_tflite(
    segment: Segment,
    weights: Weights,
    batch_size: int | None,
    *,
    half: bool = False,
    int8: Quantization | None = None,
    metadata: Mapping[str, str] | None = None,
    pixels: PixelInput | None = None,
) -> bytes:
    """`half` changes nothing, since the backend has no FP16."""
    writer = _Writer(batch_size, weights)
    if pixels:
        source, x = writer.normalised(pixels, segment.input)
    else:
        source = (x := writer.value(INPUT_NAME, segment.input, None)).number
    x = writer.on_grid(INPUT_NAME, x, int8.grid(IMAGES) if int8 and 0 not in int8.floats else None)
    layer_outputs = []
    for index, layer in enumerate(segment.layers):
        layer_outputs.append(x := writer.layer(index, layer, x, int8))
    result = writer.on_grid(OUTPUT_NAME, x, None).number
    writer.file.tensors[result].name = OUTPUT_NAME
    if segment.picks_boxes:
        result = write_picking(writer.file, result, segment, writer.batch)
        writer.file.tensors[result].name = BOXES_NAME
    elif pixels:
        file, dims = writer.file, (writer.batch, x.shape.channels)
        soft, shares = (file.tensor(name, dims, "float32") for name in ("soft", PROBABILITIES_NAME))
        # XNNPACK takes no softmax with a temperature of its own.
        softening = file.constant("softening", np.array([1 / pixels.temperature], np.float32))
        file.operator("MUL", [result, softening], soft, "Mul")
        file.operator("SOFTMAX", [soft], shares, "Softmax", beta=1.0)
        result = shares
    results = [result]
    if segment.novelty:
        results.append(writer.novelty([layer_outputs[n] for n in segment.novelty_taps], segment))
    return described(writer.file, source, results, metadata or {})
