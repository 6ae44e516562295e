"""LiteRT, formerly TensorFlow Lite, on the CPU with XNNPACK."""

from typing import ClassVar

from densenas.latency.backends.base import Backend
from densenas.latency.backends.litert.tflite import Tflite


class LiteRTBackend(Backend):
    name = "litert"
    LIBRARY = "ai_edge_litert|tflite_runtime"
    RUNTIME = f"{__name__}.runtime:LiteRTRuntime"
    DEVICES = ("CPU",)
    FORMAT = Tflite()
    INT8_FORMS: ClassVar = {"CPU": ("asymmetric",)}
    HAS_EXACT_SUMS = True
