"""The .tflite format."""

import struct
from collections.abc import Callable
from pathlib import Path

from densenas.core.errors import UnavailableError
from densenas.core.graphs.weights import Floats
from densenas.latency.backends.formats import GraphFormat
from densenas.latency.backends.litert.runtime import INSTALL
from densenas.latency.backends.litert.tflite.description import undescribed
from densenas.latency.backends.litert.tflite.editing import with_input_size
from densenas.latency.backends.litert.tflite.file import schema
from densenas.latency.backends.litert.tflite.writer import write_tflite

_DAMAGED = struct.error, ValueError, IndexError, TypeError


class Tflite(GraphFormat):
    name, suffix, command = "LiteRT", ".tflite", "litert"
    EXAMPLES = ("program_litert.py",)
    write = staticmethod(write_tflite)

    def same_graph(self, first: bytes, second: bytes) -> bool:
        try:
            return undescribed(first) == undescribed(second)
        except _DAMAGED:
            return False

    def at_size(self, path: Path, size: tuple[int, int]) -> bytes | None:
        return with_input_size(path.read_bytes(), size)

    def precisions_in(self, path: Path) -> set[str] | None:
        content, kinds = path.read_bytes(), schema().TensorType
        if content[4:8] != b"TFL3":
            return None
        try:
            tensors = schema().ModelT.InitFromPackedBuf(content).subgraphs[0].tensors
        except _DAMAGED:
            return None
        names = {kinds.FLOAT16: "fp16", kinds.INT8: "int8"}
        return {names.get(tensor.type, "fp32") for tensor in tensors}

    def reference(self, graph: bytes) -> tuple[str, Callable[[Floats], list[Floats]]]:
        raise UnavailableError(f"Only LiteRT can check this file. {INSTALL}")
