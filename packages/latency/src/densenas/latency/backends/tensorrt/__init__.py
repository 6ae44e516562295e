"""TensorRT, which builds an engine from an ONNX graph."""

from densenas.core.graphs.quantization import Int8Form
from densenas.latency.backends.base import Backend


class TensorRTBackend(Backend):
    name = "tensorrt"
    LIBRARY = "tensorrt"
    RUNTIME = f"{__name__}.runtime:TensorRTRuntime"
    DEVICES = ("GPU",)
    ENGINE_SUFFIX = ".engine"

    @classmethod
    def _quickest_int8(cls, on_gpu: bool, sums_overflow: bool) -> Int8Form:
        return "signed"
