"""TensorRT, which builds an engine from an ONNX graph."""

from typing import ClassVar

from densenas.latency.backends.base import Backend


class TensorRTBackend(Backend):
    name = "tensorrt"
    LIBRARY = "tensorrt"
    RUNTIME = f"{__name__}.runtime:TensorRTRuntime"
    DEVICES = ("GPU",)
    ENGINE_SUFFIX, ENGINE_COMMAND = ".engine", "trt"
    INT8_FORMS: ClassVar = {"GPU": ("signed-inputs", "signed")}
    PROFILES_IN_ORDER = False
