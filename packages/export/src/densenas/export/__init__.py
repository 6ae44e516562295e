"""ONNX files, LiteRT files and TensorRT engines, checked against torch and timed."""

import densenas.core.openmp  # noqa: F401
from densenas.export.engine import export_trt
from densenas.export.portable import export_litert, export_onnx
from densenas.export.record import Export

__all__ = ["Export", "export_litert", "export_onnx", "export_trt"]
