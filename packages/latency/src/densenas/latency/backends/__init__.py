"""Runtimes that graphs are timed on."""

from importlib.util import find_spec

from densenas.latency.backends.base import Backend
from densenas.latency.backends.onnxruntime import OnnxRuntimeBackend
from densenas.latency.backends.openvino import OpenVinoBackend
from densenas.latency.backends.tensorrt import TensorRTBackend
from densenas.latency.backends.torch import TorchBackend
from densenas.latency.conditions import BackendSettings

BACKENDS: dict[str, type[Backend]] = {
    "torch": TorchBackend,
    "onnxruntime": OnnxRuntimeBackend,
    "tensorrt": TensorRTBackend,
    "openvino": OpenVinoBackend,
}


def open_backend(settings: BackendSettings) -> Backend:
    """The backend that was asked for, or else the best installed. One never stands in."""
    preferred = "onnxruntime" if settings.gpu is None else "tensorrt"
    return BACKENDS[settings.backend or (preferred if find_spec(preferred) else "torch")](settings)
