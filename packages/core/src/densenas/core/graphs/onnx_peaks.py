"""From a detector's maps to its boxes, in ONNX. It computes what `pick_boxes` does."""

from itertools import count
from typing import Protocol

import numpy as np
import onnx
from numpy.typing import ArrayLike

from densenas.core.ops.detector import (
    BOX_VALUES,
    LOG_SIZE_OFFSET,
    LOGIT_OFFSET,
    NO_PEAK,
    cell_centres,
)
from densenas.core.ops.layers import Segment


class Graph(Protocol):
    nodes: list[onnx.NodeProto]

    def constant(self, name: str, values: ArrayLike, dtype: type | None = None) -> str: ...

    def emit(self, op_type: str, inputs: list[str], name: str, **attributes: object) -> str: ...


def write_peaks(graph: Graph, maps: str, network: Segment) -> str:
    """Only the boxes of the highest peaks are worked out."""
    (channels, height, width), prefix = network.output, f"{len(network.layers) - 1}.peaks"
    classes, cells = channels - BOX_VALUES, height * width

    def constant(values: ArrayLike, dtype: type = np.int64) -> str:
        return graph.constant(f"{prefix}.constant{next(numbers)}", values, dtype)

    def floats(values: ArrayLike) -> str:
        return constant(values, np.float32)

    def emit(op_type: str, *inputs: str, **attributes: object) -> str:
        return graph.emit(op_type, [*inputs], f"{prefix}.{next(numbers)}", **attributes)

    def part(x: str, start: int, end: int, axis: int) -> str:
        return emit("Slice", x, *(constant([each]) for each in (start, end, axis)))

    numbers = count()
    logits = part(maps, 0, classes, 1)
    highest = emit("MaxPool", logits, kernel_shape=[3, 3], pads=[1] * 4)
    peaks = emit("Where", emit("Equal", logits, highest), logits, floats([[[[NO_PEAK]]]]))
    best = emit("TopK", emit("Flatten", peaks), constant(network.output_dims[:1]))
    graph.nodes[-1].output.append(places := f"{prefix}.places")
    best, places = (emit("Unsqueeze", each, constant([2])) for each in (best, places))
    labels = emit("Div", places, per_class := constant([[[cells]]]))
    cell = emit("Sub", places, emit("Mul", labels, per_class))
    values = emit("Reshape", part(maps, classes, channels, 1), constant([0, BOX_VALUES, cells]))
    values = emit("Transpose", values, perm=[0, 2, 1])
    values = emit("GatherElements", values, emit("Concat", *[cell] * BOX_VALUES, axis=2), axis=1)
    cell = emit("Reshape", cell, constant([0, 0]))
    centres = emit("Gather", floats(cell_centres(height, width)), cell)
    centres = emit("Add", centres, part(values, 0, 2, 2))
    halves = emit("Exp", part(values, 2, 4, 2))
    halves = emit("Mul", halves, floats([[[np.exp(LOG_SIZE_OFFSET) / 2]]]))
    corners = emit("Concat", emit("Sub", centres, halves), emit("Add", centres, halves), axis=2)
    corners = emit("Mul", corners, floats([[[1 / width, 1 / height] * 2]]))
    return emit(
        "Concat",
        emit("Clip", corners, floats(0), floats(1)),
        emit("Sigmoid", emit("Add", best, floats([[[LOGIT_OFFSET]]]))),
        emit("Cast", labels, to=onnx.TensorProto.FLOAT),
        axis=2,
    )
