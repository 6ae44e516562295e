"""ONNX Runtime, on the CPU or on CUDA."""

from typing import ClassVar

from densenas.latency.backends.base import Backend


class OnnxRuntimeBackend(Backend):
    name = "onnxruntime"
    LIBRARY = "onnxruntime"
    RUNTIME = f"{__name__}.runtime:OnnxRuntime"
    INT8_FORMS: ClassVar = {"CPU": ("unsigned", "unsigned-7-bit")}
    HAS_EXACT_SUMS = True
