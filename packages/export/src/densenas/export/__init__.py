"""ONNX files, LiteRT files and TensorRT engines, checked against torch and timed."""

import densenas.core.openmp  # noqa: F401
from densenas.export.formats import export
from densenas.export.record import Export

__all__ = ["Export", "export"]
