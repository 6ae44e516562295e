"""Runtimes that graphs are timed on. Each has a folder."""

from densenas.core.cards import find_card
from densenas.core.errors import log
from densenas.latency.backends.base import Backend
from densenas.latency.backends.litert import LiteRTBackend
from densenas.latency.backends.onnxruntime import OnnxRuntimeBackend
from densenas.latency.backends.openvino import OpenVinoBackend
from densenas.latency.backends.tensorrt import TensorRTBackend
from densenas.latency.backends.torch import TorchBackend
from densenas.latency.conditions import BackendSettings
from densenas.latency.hosts import current_host
from densenas.latency.timing.install_advice import install_advice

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
    if settings.backend or not TorchBackend.runs_on(host) or host.has(kind.LIBRARY):
        return kind(settings)
    if settings.gpu is not None and (cards := host.machine.cards):
        log.warning(
            "TensorRT is not installed in this Python, so eager torch is timed instead. A search "
            "would then choose what is quick in torch, and not in TensorRT. %s A table that was "
            "timed in torch needs `latency build-lut --force` after that. If you deploy in torch, "
            "give --backend torch.",
            install_advice([kind.LIBRARY], host.machine, find_card(settings.gpu, cards)),
        )
    return BACKENDS["torch"](settings)
