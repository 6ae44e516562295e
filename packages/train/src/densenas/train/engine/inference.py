"""Running layers whose weights no longer change.

On a CPU, ONNX Runtime does that in under half of torch's time.
"""

import copy
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from itertools import accumulate, islice, pairwise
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


def _in_onnx_runtime(layers: Sequence[Layer], modules: nn.Sequential) -> Callable[[Tensor], Tensor]:
    runtime, weights = onnx_runtime(), folded_weights(copy.deepcopy(modules))
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1

    @cache
    def session_for(shape: Shape) -> Any:
        graph = build_graph(Segment(shape, tuple(layers)), weights, 1, picks=False)
        return runtime.InferenceSession(
            graph.SerializeToString(), options, ["CPUExecutionProvider"]
        )

    def run(images: Tensor) -> Tensor:
        session = session_for(Shape(*images.shape[1:]))
        # An image to a thread keeps its maps in that core's cache.
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            each = images.contiguous().numpy()[:, None]
            outputs = pool.map(lambda image: session.run(None, {INPUT_NAME: image})[0], each)
            return torch.from_numpy(np.concatenate([*outputs]))

    return run


def fixed_layers(
    layers: Sequence[Layer], modules: Iterable[nn.Module], ranks: Shard
) -> Callable[[Tensor], Tensor]:
    """What the first of the modules, one for each layer, compute now in evaluation mode."""
    network = Layers(*islice(modules, len(layers)))
    if layers and ranks.device.type == "cpu":
        with suppress(UnavailableError):  # It is an extra.
            return _in_onnx_runtime(layers, network)
    return torch.no_grad()(without_tf32()(ranks.place(with_norms_folded(network)).forward))


def fixed_outputs(
    model: Model, ends: Sequence[int], ranks: Shard
) -> Callable[[Tensor], list[Tensor]]:
    """What the model's body gives after each of those numbers of layers."""
    body, modules = model.architecture.body, [*model.network]
    stages = [fixed_layers(body[a:b], modules[a:], ranks) for a, b in pairwise([0, *ends])]
    return lambda images: [*accumulate(stages, lambda x, stage: stage(x), initial=images)][1:]
