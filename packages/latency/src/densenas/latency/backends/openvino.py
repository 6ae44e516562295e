"""OpenVINO, on the CPU."""

import os
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from densenas.core.errors import DensenasError, require
from densenas.core.layers import Layer, Segment
from densenas.core.onnx_graph import Floats
from densenas.latency.backends.base import Backend, Runner
from densenas.latency.conditions import BackendSettings, Conditions
from densenas.latency.inputs import fixed_dims, timing_input

_INSTALL = "Install it with `pip install openvino`, or the [openvino] extra."
_CONVERTER = "openvino.tools.ovc"
_MOST_COMPILERS = 4


def _import_quietly() -> Any:
    """Its converter reports each import to Intel. The package does without one that is blocked."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault(_CONVERTER, None)
    try:
        return require("openvino", _INSTALL)
    finally:
        if modules[_CONVERTER] is None:
            del modules[_CONVERTER]


@cache
def _one_core(ov: Any) -> Any:
    """The CPU plugin brings a stack for signals. If it is unloaded, the next signal crashes."""
    return ov.Core()


class OpenVinoBackend(Backend):
    name = "openvino"

    def __init__(self, settings: BackendSettings) -> None:
        if settings.gpu is not None:
            raise DensenasError("The OpenVINO backend runs on the CPU. Remove --gpu.")
        super().__init__(settings)
        self.ov = _import_quietly()
        self._core = _one_core(self.ov)
        self._config: dict[str, bool | int | str] = {
            # It would take bfloat16 wherever the processor has it.
            "INFERENCE_PRECISION_HINT": "f32",
            "PERFORMANCE_HINT": "LATENCY",
            "ENABLE_CPU_PINNING": False,
        }

    @property
    def conditions(self) -> Conditions:
        options = {key.lower(): value for key, value in self._config.items()}
        return self.describe({"openvino": self.ov.__version__}, options)

    def load(self, segment: Segment) -> Runner:
        """A map is pooled, not returned: transposing it can take ten times as long as an op.

        Framed ops and empty frames both pay for the pooling, so it cancels.
        """
        if segment.output.height * segment.output.width > 1:
            pool = Layer("pool", segment.output.channels, segment.output.channels)
            segment = Segment(segment.input, (*segment.layers, pool))
        return super().load(segment)

    def load_each(self, loads: Iterable[Callable[[], Runner]]) -> list[Runner]:
        """Compiling takes about as long as timing, and uses one core. It ends before any timing."""
        with ThreadPoolExecutor(min(_MOST_COMPILERS, os.cpu_count() or 1)) as pool:
            return list(pool.map(lambda load: load(), loads))

    def load_onnx(self, model: bytes | Path) -> Runner:
        try:
            graph, batch_size = self._core.read_model(model), self.settings.batch_size
            for port in graph.inputs:
                dims = [d.get_length() if d.is_static else None for d in port.partial_shape]
                graph.reshape({port: fixed_dims(port.any_name, dims, batch_size)})
            config = {**self._config, "INFERENCE_NUM_THREADS": self.settings.threads}
            return _OpenVinoRunner(
                self._core.compile_model(graph, "CPU", config).create_infer_request()
            )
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

    def time_ms(self) -> float:
        start = time.perf_counter()
        self._request.infer()
        return (time.perf_counter() - start) * 1e3

    def infer(self, images: Floats) -> Floats:
        self._request.input_tensors[0].data[...] = images
        return np.array(self._request.infer()[0])
