"""OpenVINO, on the CPU."""

from __future__ import annotations

import sys
import time
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from densenas.core.errors import DensenasError, require
from densenas.latency.timing.nodes import NodeTime
from densenas.latency.timing.runner import Runner, fixed_dims, timing_input, tried
from densenas.latency.timing.runtime import Runtime, RuntimeSettings

if TYPE_CHECKING:
    from densenas.core.graphs.weights import Floats

_INSTALL = "Install it with `pip install openvino`, or the [openvino] extra."
_CONVERTER = "openvino.tools.ovc"


def _import_quietly() -> Any:
    """Its converter reports each import to Intel. The package does without one that is blocked."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault(_CONVERTER, None)
    try:
        return require("openvino", _INSTALL)
    finally:
        if modules[_CONVERTER] is None:
            del modules[_CONVERTER]


@lru_cache(maxsize=None)
def _one_core(ov: Any) -> Any:
    """The CPU plugin brings a stack for signals. If it is unloaded, the next signal crashes."""
    return ov.Core()


class OpenVinoRuntime(Runtime):
    def __init__(self, settings: RuntimeSettings) -> None:
        super().__init__(settings)
        self.ov = _import_quietly()
        self._core = _one_core(self.ov)
        self._config: dict[str, bool | int | str] = {
            # It would take bfloat16 wherever the processor has it.
            "INFERENCE_PRECISION_HINT": "f32",
            "PERFORMANCE_HINT": "LATENCY",
            "ENABLE_CPU_PINNING": False,
        }

    def describe(self) -> tuple[dict[str, str], dict[str, bool | int | str]]:
        options = {key.lower(): value for key, value in self._config.items()}
        return {"openvino": self.ov.__version__}, options

    def load(self, graph: bytes | Path, for_timing: bool) -> Runner:
        runner = _OpenVinoRunner(self._request(graph))
        return runner if for_timing else tried(runner)

    def profile(self, graph: bytes | Path, frames: int, period_s: float) -> list[NodeTime]:
        """Its counters are means over all calls so far."""
        request = self._request(graph, PERF_COUNT=True)
        self.run_paced([_OpenVinoRunner(request)], [frames], 0, period_s)
        return [
            NodeTime(node.node_name, node.node_type, node.real_time.total_seconds() * 1e3)
            for node in request.profiling_info
            if node.real_time
        ]

    def _request(self, graph: bytes | Path, **options: bool) -> Any:
        try:
            model, batch_size = self._core.read_model(graph), self.settings.batch_size
            for port in model.inputs:
                dims = [d.get_length() if d.is_static else None for d in port.partial_shape]
                model.reshape({port: fixed_dims(port.any_name, dims, batch_size)})
            config = {**self._config, **options, "INFERENCE_NUM_THREADS": self.settings.threads}
            return self._core.compile_model(model, "CPU", config).create_infer_request()
        except RuntimeError as error:
            raise DensenasError(
                f"OpenVINO cannot load the graph: {error} Check that it is a whole, valid ONNX "
                "file."
            ) from None


class _OpenVinoRunner(Runner):
    def __init__(self, request: Any) -> None:
        self._request = request
        for tensor in request.input_tensors:
            tensor.data[...] = timing_input(tensor.data.shape, tensor.data.dtype)
        ports = zip(request.model_inputs, request.input_tensors)
        self.feeds = {port.any_name: tensor.data for port, tensor in ports}

    def time_ms(self) -> float:
        start = time.perf_counter()
        self._request.infer()
        return (time.perf_counter() - start) * 1e3

    def outputs(self, images: Floats) -> list[Floats]:
        self._request.input_tensors[0].data[...] = images
        return [*map(np.array, self._request.infer().to_tuple())]
