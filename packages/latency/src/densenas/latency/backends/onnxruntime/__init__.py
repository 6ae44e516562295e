"""ONNX Runtime, on the CPU or on CUDA."""

from typing import ClassVar

from densenas.latency.backends.base import Backend


class OnnxRuntimeBackend(Backend):
    name = "onnxruntime"
    LIBRARY = "onnxruntime"
    RUNTIME = f"{__name__}.runtime:OnnxRuntime"
    INT8_FORMS: ClassVar = {"CPU": ("float-stem-7-bit", "unsigned-7-bit", "unsigned")}
    HAS_EXACT_SUMS = True
