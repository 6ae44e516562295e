"""Runtimes that graphs are timed on. Each has a folder."""

from densenas.latency.backends.base import Backend
from densenas.latency.backends.litert import LiteRTBackend
from densenas.latency.backends.onnxruntime import OnnxRuntimeBackend
from densenas.latency.backends.openvino import OpenVinoBackend
from densenas.latency.backends.tensorrt import TensorRTBackend
from densenas.latency.backends.torch import TorchBackend
from densenas.latency.conditions import BackendSettings
from densenas.latency.hosts import current_host

BACKENDS: dict[str, type[Backend]] = {
    kind.name: kind
    for kind in (TorchBackend, OnnxRuntimeBackend, TensorRTBackend, OpenVinoBackend, LiteRTBackend)
}


def preferred_backend(settings: BackendSettings) -> type[Backend]:
    """The one that was asked for, or else the best for that kind of device."""
    return BACKENDS[settings.backend or ("onnxruntime" if settings.gpu is None else "tensorrt")]


def open_backend(settings: BackendSettings) -> Backend:
    """The backend that was asked for, or else the best installed. One never stands in."""
    kind, host = preferred_backend(settings), current_host()
    falls_back = not settings.backend and TorchBackend.runs_on(host) and not host.has(kind.LIBRARY)
    return (BACKENDS["torch"] if falls_back else kind)(settings)
