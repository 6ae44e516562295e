"""Running layers whose weights no longer change.

On a CPU, ONNX Runtime does that in under half of torch's time.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from densenas.core.errors import UnavailableError, require
from densenas.core.graphs.onnx_writer import INPUT_NAME, build_graph
from densenas.core.networks.devices import without_tf32
from densenas.core.networks.folding import folded_weights, with_norms_folded
from densenas.core.networks.model import Model
from densenas.core.networks.modules import Layers
from densenas.core.ops.layers import Layer, Segment
from densenas.core.ops.primitives import Shape
from densenas.data.batches.decoder import Shard


def onnx_runtime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return require("onnxruntime", "Install it with `pip install onnxruntime`, or the [cpu] extra.")


def _in_onnx_runtime(
    layers: Sequence[Layer], modules: nn.Sequential, shape: Shape
) -> Callable[[Tensor], Tensor]:
    runtime = onnx_runtime()
    graph = build_graph(Segment(shape, tuple(layers)), folded_weights(modules), 1, picks=False)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    session = runtime.InferenceSession(graph.SerializeToString(), options, ["CPUExecutionProvider"])

    def run(images: Tensor) -> Tensor:
        # An image to a thread keeps its maps in that core's cache.
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            each = images.contiguous().numpy()[:, None]
            outputs = pool.map(lambda image: session.run(None, {INPUT_NAME: image})[0], each)
            return torch.from_numpy(np.concatenate([*outputs]))

    return run


def fixed_layers(
    layers: Sequence[Layer], modules: Sequence[nn.Module], shape: Shape, ranks: Shard
) -> Callable[[Tensor], Tensor]:
    """What the modules compute in evaluation mode, as they are now, for inputs of that shape."""
    network = Layers(*modules)
    if layers and ranks.device.type == "cpu":
        with suppress(UnavailableError):  # It is an extra.
            return _in_onnx_runtime(layers, network, shape)
    return torch.no_grad()(without_tf32()(ranks.place(with_norms_folded(network)).forward))


def fixed_network(
    whole: Segment, network: nn.Sequential, ranks: Shard
) -> Callable[[Tensor], Tensor]:
    """As many of the network's first layers as `whole` has."""
    return fixed_layers(whole.layers, [*network][: len(whole.layers)], whole.input, ranks)


def fixed_outputs(
    model: Model, ends: Sequence[int], ranks: Shard
) -> Callable[[Tensor], list[Tensor]]:
    """What the model's body gives after each of those numbers of layers."""
    network, modules, stages = model.architecture, [*model.network], []
    for start, end in pairwise([0, *ends]):
        shape = network.first(start).output if start else network.input_shape
        stages.append(fixed_layers(network.body[start:end], modules[start:end], shape, ranks))
    return lambda images: [*accumulate(stages, lambda x, stage: stage(x), initial=images)][1:]
