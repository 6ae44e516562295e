"""ONNX Runtime, on the CPU or on CUDA."""

from densenas.core.graphs.quantization import Int8Form
from densenas.latency.backends.base import Backend


class OnnxRuntimeBackend(Backend):
    name = "onnxruntime"
    LIBRARY = "onnxruntime"
    RUNTIME = f"{__name__}.runtime:OnnxRuntime"

    @classmethod
    def _quickest_int8(cls, on_gpu: bool, sums_overflow: bool) -> Int8Form | None:
        return None if on_gpu else "unsigned-7-bit" if sums_overflow else "unsigned"
