"""The ONNX graph of a description, with batch norm folded into the convolutions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import helper, numpy_helper

from densenas.core.graphs.onnx_picking import write_picking
from densenas.core.graphs.quantization import (
    IMAGES,
    Grid,
    Quantization,
    fuses_activations,
    gained_nodes,
    grid_for,
    is_signed,
    weight_scales,
)
from densenas.core.graphs.weights import Floats, PixelInput, Weights
from densenas.core.ops.layers import NOVELTY, Laterals, Segment
from densenas.core.ops.primitives import Linear, Primitive, Shape

# The newest pair that TensorRT 8.6 reads.
OPSET, IR_VERSION = 17, 8
INPUT_NAME, OUTPUT_NAME, PROBABILITIES_NAME = "images", "logits", "probabilities"
BOXES_NAME = "boxes"


_OP_TYPES = {
    "relu": "Relu",
    "relu6": "Clip",
    "hswish": "HardSwish",
    "silu": "Mul",
    "sigmoid": "Sigmoid",
    "hsigmoid": "HardSigmoid",
    "maxpool": "MaxPool",
    "pool": "GlobalAveragePool",
    "add": "Add",
    "multiply": "Mul",
    "merge": "Add",
}

_ATTRIBUTES: dict[str, dict[str, object]] = {
    "hsigmoid": {"alpha": 1 / 6},
    "maxpool": {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4},
}


class _Writer:
    """Collects a graph's nodes and constants."""

    def __init__(self, half: bool, int8: Quantization | None) -> None:
        self.half, self.int8 = half, int8
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, onnx.TensorProto] = {}
        self.grids: dict[str, Grid] = {}

    def constant(self, name: str, values: ArrayLike, dtype: type | None = None) -> str:
        array: NDArray[Any] = np.asarray(values, dtype or (np.float16 if self.half else np.float32))
        self.constants[name] = numpy_helper.from_array(array, name)
        return name

    def emit(self, op_type: str, inputs: list[str], name: str, **attributes: object) -> str:
        node = helper.make_node(op_type, inputs, [name], name, None, None, None, **attributes)
        self.nodes.append(node)
        return name

    def _through_integers(
        self, name: str, scale: Floats | float, zero: NDArray[Any] | int, dtype: type, **axis: int
    ) -> str:
        how = [self.constant(f"{name}.scale", scale), self.constant(f"{name}.zero", zero, dtype)]
        integers = self.emit("QuantizeLinear", [name, *how], f"{name}.int8", **axis)
        return self.emit("DequantizeLinear", [integers, *how], f"{name}.rounded", **axis)

    def rounded(self, name: str, grid: Grid | None) -> str:
        if grid is None:
            return name
        dtype = np.int8 if grid.least else np.uint8
        name = self._through_integers(name, grid.scale, grid.zero, dtype)
        self.grids[name] = grid
        return name

    def normalised(self, pixels: PixelInput) -> str:
        """TensorRT can do nothing with uint8 but cast it, so that comes first."""
        last = self.emit("Cast", [INPUT_NAME], "pixels", to=onnx.TensorProto.FLOAT)
        last = self.emit("Transpose", [last], "planes", perm=[0, 3, 1, 2])
        for op_type, values in zip(("Sub", "Mul"), pixels.offset_and_gain, strict=True):
            name = f"pixels.{op_type.lower()}"
            constant = self.constant(f"{name}.by", values.reshape(1, -1, 1, 1), np.float32)
            last = self.emit(op_type, [last, constant], name)
        return last

    def _integers(self, name: str, values: Floats, scale: Floats, dtype: type) -> str:
        integers = np.rint(values.T / scale).T.clip(-(2**30), 2**30)
        how = self.constant(f"{name}.scale", scale), self.constant(f"{name}.zero", 0 * scale, dtype)
        inputs = [self.constant(name, integers, dtype), *how]
        return self.emit("DequantizeLinear", inputs, f"{name}.rounded", axis=0)

    def parameters(self, path: str, source: str, weight: Floats, bias: Floats) -> list[str]:
        names = f"{path}.weight", f"{path}.bias"
        if self.int8 is None:
            return [*map(self.constant, names, (weight, bias))]
        step = self.grids[source].scale
        scale = weight_scales(weight, bias, step, self.int8.form)
        if is_signed(self.int8.form):  # TensorRT 8.6 takes constants only as floats.
            rounded = self._through_integers(
                self.constant(names[0], weight), scale, 0 * scale, np.int8, axis=0
            )
            return [rounded, self.constant(names[1], bias)]
        return [
            self._integers(names[0], weight, scale, np.int8),
            self._integers(names[1], bias, scale * np.float32(step), np.int32),
        ]

    def _doubled(self, path: str, x: str, shape: Shape) -> str:
        """Each row and column twice, as far as they fit into `shape`."""
        grid, scales = self.grids.get(x), self.constant("twice", [1, 1, 2, 2], np.float32)
        how = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        x = self.emit("Resize", [x, "", scales], f"{path}.doubled", mode="nearest", **how)
        x = self.rounded(x, grid if self.int8 else None)
        if not (shape.height % 2 or shape.width % 2):
            return x
        bounds = {"starts": (0, 0), "ends": shape[1:], "axes": (2, 3)}
        limits = (self.constant(f"{path}.{name}", at, np.int64) for name, at in bounds.items())
        cut = self.emit("Slice", [x, *limits], f"{path}.cut")
        return self.rounded(cut, grid if self.int8 else None)

    def node(
        self, path: str, spec: Primitive, inputs: list[str], weights: Weights, shape: Shape
    ) -> str:
        if isinstance(spec, str):
            if spec == "merge":
                inputs[1] = self._doubled(path, inputs[1], shape)
            elif spec == "relu6":
                inputs += [self.constant("zero", 0), self.constant("six", 6)]
            elif spec == "silu":
                unsigned = self.int8 and not fuses_activations(self.int8.form)
                gate = self.emit("Sigmoid", inputs, f"{path}.gate")
                inputs += [self.rounded(gate, grid_for((0, 1), "unsigned") if unsigned else None)]
            return self.emit(_OP_TYPES[spec], inputs, path, **_ATTRIBUTES.get(spec, {}))
        tensors = self.parameters(path, inputs[0], *weights(path, spec))
        if isinstance(spec, Linear):
            flat = self.emit("Flatten", inputs, f"{path}.flat")
            flat = self.rounded(flat, self.grids[inputs[0]] if self.int8 else None)
            return self.emit("Gemm", [flat, *tensors], path, transB=1)
        return self.emit(
            "Conv",
            inputs + tensors,
            path,
            kernel_shape=[spec.kernel] * 2,
            strides=[spec.stride] * 2,
            pads=[spec.kernel // 2] * 4,
            group=spec.groups,
        )

    def novelty(self, maps: list[str], network: Segment, weights: Weights) -> None:
        """Always in float32. Its nodes count as part of the last layer."""
        path, pairs = f"{len(network.layers) - 1}.{NOVELTY}", weights(NOVELTY, network.novelty_map)
        means = [self.emit("GlobalAveragePool", [x], f"{path}.mean{n}") for n, x in enumerate(maps)]
        x = self.emit(
            "Flatten", [self.emit("Concat", means, f"{path}.means", axis=1)], f"{path}.flat"
        )
        if self.half:
            x = self.emit("Cast", [x], f"{path}.float", to=onnx.TensorProto.FLOAT)
        names = f"{path}.weight", f"{path}.bias"
        tensors = map(self.constant, names, pairs, (np.float32, np.float32))
        whitened = self.emit("Gemm", [x, *tensors], f"{path}.whitened", transB=1)
        self.emit("ReduceSumSquare", [whitened], NOVELTY, axes=[1])


def _write_layer(
    writer: _Writer,
    segment: Segment,
    index: int,
    names: dict[str, str],
    weights: Weights,
    int8: Quantization | None,
) -> str:
    """`names` has those of its inputs. It gives that of its output."""
    layer, shapes = segment.layers[index], segment.shapes[index]
    writer.int8 = None if int8 and index in int8.floats else int8
    for node in layer.nodes:
        path, inputs = f"{index}.{node.name}", [names[name] for name in node.inputs]
        last = writer.node(path, node.primitive, list(inputs), weights, shapes[node.name])
        if int8 and (channels := gained_nodes(layer, int8.form).get(node.name)):
            gain = writer.constant(f"{path}.gain", int8.gain(path, channels))
            last = writer.emit("Mul", [last, gain], f"{path}.gained")
        if int8 and int8.rounds(index, layer, node.name):
            same = writer.grids.get(inputs[0]) if node.primitive == "maxpool" else None
            grid = same or int8.grid(path, node.primitive in ("relu", "relu6"))
            last = writer.rounded(last, grid)
        names[node.name] = last
    return last


def build_graph(
    segment: Segment,
    weights: Weights,
    batch_size: int | None,
    *,
    half: bool = False,
    int8: Quantization | None = None,
    metadata: Mapping[str, str] | None = None,
    pixels: PixelInput | None = None,
    picks: bool = True,
) -> onnx.ModelProto:
    """A `batch_size` of None is dynamic. Without `pixels`, the input and the logits are float32.

    Unless it `picks` its boxes, a detector gives its maps.
    """
    writer, laterals, layer_outputs = _Writer(half, int8), Laterals[str](), []
    last = writer.normalised(pixels) if pixels else INPUT_NAME
    last = writer.rounded(last, int8.grid(IMAGES) if int8 and 0 not in int8.floats else None)
    if half:
        last = writer.emit("Cast", [last], "to_half", to=onnx.TensorProto.FLOAT16)
    for index, layer in enumerate(segment.layers):
        names = laterals.inputs(layer, last)
        layer_outputs.append(last := _write_layer(writer, segment, index, names, weights, int8))
    if half:
        last = writer.emit("Cast", [last], "to_float", to=onnx.TensorProto.FLOAT)
    output, dims = OUTPUT_NAME, segment.output_dims
    if segment.picks_boxes and picks:
        output = BOXES_NAME
        write_picking(writer, last, segment)
    elif segment.picks_boxes:
        dims = segment.output
    elif pixels:
        output = PROBABILITIES_NAME
        softening = writer.constant("softening", [[1 / pixels.temperature]], np.float32)
        calibrated = writer.emit("Mul", [last, softening], "calibrated")
        writer.emit("Softmax", [calibrated], "shares", axis=1)
    writer.nodes[-1].output[0] = output
    if segment.novelty:
        writer.novelty([layer_outputs[n] for n in segment.novelty_taps], segment, weights)

    def declare(
        name: str, dims: tuple[int, ...], kind: int = onnx.TensorProto.FLOAT
    ) -> list[onnx.ValueInfoProto]:
        return [helper.make_tensor_value_info(name, kind, [batch_size or "batch", *dims])]

    source = declare(INPUT_NAME, segment.input)
    if pixels:
        source = declare(INPUT_NAME, (*segment.input[1:], pixels.channels), onnx.TensorProto.UINT8)
    results = declare(output, dims) + declare(NOVELTY, (1,)) * segment.novelty
    graph = helper.make_graph(
        writer.nodes, "densenas", source, results, [*writer.constants.values()]
    )
    model = helper.make_model(
        graph,
        producer_name="densenas",
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
    )
    helper.set_model_props(model, dict(metadata or {}))
    return model
