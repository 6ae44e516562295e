"""The ONNX graph of a description, with batch norm folded into the convolutions."""

import math
from collections.abc import Callable, Mapping
from functools import cache

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from torch import nn

from densenas.core.layers import Segment
from densenas.core.primitives import INPUT, Conv, Linear

# The newest pair that TensorRT 8.6 reads.
OPSET, IR_VERSION = 17, 8
INPUT_NAME, OUTPUT_NAME = "images", "logits"

Floats = NDArray[np.float32]
# The weight and bias of the node at "LAYER.NAME".
Weights = Callable[[str, Conv | Linear], tuple[Floats, Floats]]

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
}

_ATTRIBUTES: dict[str, dict[str, object]] = {
    "hsigmoid": {"alpha": 1 / 6},
    "maxpool": {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4},
}


def folded_weights(network: nn.Module) -> Weights:
    """A network's weights, as it computes in evaluation mode."""

    @torch.no_grad()
    def fold(path: str, spec: Conv | Linear) -> tuple[Floats, Floats]:
        module = network.get_submodule(f"{path}.conv" if isinstance(spec, Conv) else path)
        weight = module.get_parameter("weight").double()
        if isinstance(spec, Conv) and spec.norm:
            norm = network.get_submodule(f"{path}.norm")
            variance = norm.get_buffer("running_var").double() + norm.eps  # type: ignore[operator]
            scale = norm.get_parameter("weight") / variance.sqrt()
            weight = weight * scale.view(-1, 1, 1, 1)
            bias = norm.get_parameter("bias") - norm.get_buffer("running_mean") * scale
        else:
            bias = module.get_parameter("bias")
        return weight.float().cpu().numpy(), bias.detach().float().cpu().numpy()

    return fold


@cache
def _noise() -> Floats:
    return np.random.default_rng(0).standard_normal(1_000_003, dtype=np.float32)


def timing_weights(path: str, spec: Conv | Linear) -> tuple[Floats, Floats]:
    """Quick random weights that keep activations clear of zeros and denormals."""
    shape = spec.weight_shape
    weight = np.resize(_noise()[: math.prod(shape)], shape) * math.prod(shape[1:]) ** -0.5
    return weight.astype(np.float32, copy=False), np.full(shape[0], 0.1, np.float32)


def build_graph(
    segment: Segment,
    weights: Weights,
    batch_size: int | None,
    *,
    half: bool = False,
    metadata: Mapping[str, str] | None = None,
) -> onnx.ModelProto:
    """A `batch_size` of None is dynamic. With `half`, only the input and output stay float32."""
    nodes: list[onnx.NodeProto] = []
    constants: dict[str, onnx.TensorProto] = {}

    def constant(name: str, values: Floats | float) -> str:
        array = np.asarray(values, np.float16 if half else np.float32)
        constants[name] = numpy_helper.from_array(array, name)
        return name

    def emit(op_type: str, inputs: list[str], name: str, **attributes: object) -> str:
        nodes.append(
            helper.make_node(op_type, inputs, [name], name, None, None, None, **attributes)
        )
        return name

    last = INPUT_NAME
    if half:
        last = emit("Cast", [last], "to_half", to=onnx.TensorProto.FLOAT16)
    for index, layer in enumerate(segment.layers):
        names = {INPUT: last}
        for node in layer.nodes:
            path, spec = f"{index}.{node.name}", node.primitive
            inputs = [names[name] for name in node.inputs]
            if isinstance(spec, str):
                if spec == "relu6":
                    inputs += [constant("zero", 0), constant("six", 6)]
                elif spec == "silu":
                    inputs += [emit("Sigmoid", inputs, f"{path}.gate")]
                last = emit(_OP_TYPES[spec], inputs, path, **_ATTRIBUTES.get(spec, {}))
            else:
                weight, bias = weights(path, spec)
                tensors = [constant(f"{path}.weight", weight), constant(f"{path}.bias", bias)]
                if isinstance(spec, Linear):
                    flat = emit("Flatten", inputs, f"{path}.flat")
                    last = emit("Gemm", [flat, *tensors], path, transB=1)
                else:
                    last = emit(
                        "Conv",
                        inputs + tensors,
                        path,
                        kernel_shape=[spec.kernel] * 2,
                        strides=[spec.stride] * 2,
                        pads=[spec.kernel // 2] * 4,
                        group=spec.groups,
                    )
            names[node.name] = last
    if half:
        emit("Cast", [last], "to_float", to=onnx.TensorProto.FLOAT)
    nodes[-1].output[0] = OUTPUT_NAME

    def declare(name: str, dims: tuple[int, ...]) -> list[onnx.ValueInfoProto]:
        shape = [batch_size or "batch", *dims]
        return [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)]

    graph = helper.make_graph(
        nodes,
        "densenas",
        declare(INPUT_NAME, segment.input),
        declare(OUTPUT_NAME, segment.output_dims),
        list(constants.values()),
    )
    model = helper.make_model(
        graph,
        producer_name="densenas",
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
    )
    helper.set_model_props(model, dict(metadata or {}))
    return model
