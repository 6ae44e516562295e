"""The interface of a file format for graphs, and the one that most runtimes read."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import onnx
from google.protobuf.message import DecodeError

from densenas.core.graphs.onnx_writer import INPUT_NAME, build_graph
from densenas.core.graphs.quantization import Quantization
from densenas.core.graphs.weights import Floats, PixelInput, Weights
from densenas.core.ops.layers import Segment

_CHANNELS = 1, 3, 4


def sized_dims(
    dims: list[int], size: tuple[int, int], channels_last: bool = False
) -> list[int] | None:
    """An image input's shape at that size, or None if it has another. An open axis is below 1.

    `channels_last` decides where the shape does not show the layout.
    """
    *batch, first, middle, last = dims
    if (first in _CHANNELS) != (last in _CHANNELS):
        channels_last = last in _CHANNELS
    channels = last if channels_last else first
    channels = channels if channels > 0 else 3
    wanted = [*size, channels] if channels_last else [channels, *size]
    clashes = any(
        0 < given != want for given, want in zip((first, middle, last), wanted, strict=True)
    )
    return None if clashes else [*batch, *wanted]


class GraphFormat(ABC):
    name: ClassVar[str]
    suffix: ClassVar[str]
    # What follows `densenas export`.
    command: ClassVar[str]
    # The templates of the examples that are written beside such a file.
    EXAMPLES: ClassVar[tuple[str, ...]]

    @abstractmethod
    def write(
        self,
        segment: Segment,
        weights: Weights,
        batch_size: int | None,
        *,
        half: bool = False,
        int8: Quantization | None = None,
        metadata: Mapping[str, str] | None = None,
        pixels: PixelInput | None = None,
    ) -> bytes:
        """A `batch_size` of None is dynamic."""

    def read(self, path: Path) -> bytes:
        """The graph with all that it needs, to be sent to a device."""
        return path.read_bytes()

    def same_graph(self, first: bytes, second: bytes) -> bool:
        """Whether two files differ in no more than how they describe themselves."""
        return first == second

    @abstractmethod
    def at_size(self, path: Path, size: tuple[int, int]) -> bytes | None:
        """The graph for images of that height and width. None if it has another size built in."""

    @abstractmethod
    def precisions_in(self, path: Path) -> set[str] | None:
        """Those of the file's weights. None if it is damaged, or of another format."""

    @abstractmethod
    def reference(self, graph: bytes) -> tuple[str, Callable[[Floats], list[Floats]]]:
        """What computes the graph where none of its runtimes is installed, and that one's name."""


class Onnx(GraphFormat):
    name, suffix, command = "ONNX", ".onnx", "onnx"
    EXAMPLES = ("program.py", "program.cpp", "CMakeLists.txt")

    def write(
        self, segment: Segment, weights: Weights, batch_size: int | None, **how: Any
    ) -> bytes:
        content: bytes = build_graph(segment, weights, batch_size, **how).SerializeToString()
        return content

    def read(self, path: Path) -> bytes:
        """With any weights that lie beside the file."""
        content: bytes = onnx.load(path, "protobuf").SerializeToString()
        return content

    def at_size(self, path: Path, size: tuple[int, int]) -> bytes | None:
        model = onnx.load(path, "protobuf")
        weights = {each.name for each in model.graph.initializer}
        shapes = (i.type.tensor_type.shape.dim for i in model.graph.input if i.name not in weights)
        dims = next((shape for shape in shapes if len(shape) in (3, 4)), None)
        if not (dims and (sized := sized_dims([d.dim_value for d in dims], size))):
            return None
        for dim, value in zip(dims[-3:], sized[-3:], strict=True):
            dim.dim_value = value
        content: bytes = model.SerializeToString()
        return content

    def precisions_in(self, path: Path) -> set[str] | None:
        try:
            model = onnx.load(path, "protobuf", load_external_data=False)
        except DecodeError:
            return None
        kinds = onnx.TensorProto
        names: dict[int, str] = {kinds.FLOAT16: "fp16", kinds.INT8: "int8", kinds.UINT8: "int8"}
        found = {names.get(weights.data_type, "fp32") for weights in model.graph.initializer}
        return found if model.graph.node and model.opset_import else None

    def reference(self, graph: bytes) -> tuple[str, Callable[[Floats], list[Floats]]]:
        from onnx.reference import ReferenceEvaluator  # Slow to import.

        run: Any = ReferenceEvaluator(onnx.load_from_string(graph)).run
        return "ONNX's reference evaluator", lambda images: run(None, {INPUT_NAME: images})
