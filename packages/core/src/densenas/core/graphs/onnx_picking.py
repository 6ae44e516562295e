"""From a detector's maps to its boxes, in ONNX. It computes what `pick_boxes` does."""

from functools import partial
from itertools import count
from typing import Protocol

import numpy as np
import onnx
from numpy.typing import ArrayLike

from densenas.core.graphs.suppression import Algebra, excess_overlap
from densenas.core.ops.detector import (
    BOX_VALUES,
    LOG_SIZE_OFFSET,
    LOGIT_OFFSET,
    NO_BOX_LOGIT,
    ROW_VALUES,
    cell_centres,
)
from densenas.core.ops.layers import Segment


class Graph(Protocol):
    nodes: list[onnx.NodeProto]

    def constant(self, name: str, values: ArrayLike, dtype: type | None = None) -> str: ...

    def emit(self, op_type: str, inputs: list[str], name: str, **attributes: object) -> str: ...


def write_picking(graph: Graph, maps: str, network: Segment) -> str:
    """Only the boxes of the surest cells are worked out."""
    (channels, height, width), prefix = network.output, f"{len(network.layers) - 1}.boxes"
    classes, cells = channels - BOX_VALUES, height * width

    def constant(values: ArrayLike, dtype: type = np.int64) -> str:
        return graph.constant(f"{prefix}.constant{next(numbers)}", values, dtype)

    def floats(values: ArrayLike) -> str:
        return constant(values, np.float32)

    def emit(op_type: str, *inputs: str, **attributes: object) -> str:
        return graph.emit(op_type, [*inputs], f"{prefix}.{next(numbers)}", **attributes)

    def part(x: str, start: int, end: int, axis: int) -> str:
        return emit("Slice", x, *(constant([each]) for each in (start, end, axis)))

    def surest(x: str) -> tuple[str, str]:
        """Their values, and their places as a column."""
        values = emit("TopK", emit("Flatten", x), constant([rows]))
        graph.nodes[-1].output.append(places := f"{values}.places")
        return values, emit("Unsqueeze", places, constant([2]))

    numbers, rows = count(), network.output_dims[0]
    logits = part(maps, 0, classes, 1)
    highest = emit("MaxPool", logits, kernel_shape=[3, 3], pads=[1] * 4)
    offsets = emit("ReduceMax", emit("Abs", part(maps, classes, classes + 2, 1)), axes=[1])
    counts = emit("Or", emit("Equal", logits, highest), emit("Less", offsets, floats([[[[0.5]]]])))
    best, places = surest(emit("Where", counts, logits, floats([[[[NO_BOX_LOGIT]]]])))
    best = emit("Unsqueeze", best, constant([2]))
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
    corners = emit("Clip", corners, floats(0), floats(1))
    labels = emit("Cast", labels, to=onnx.TensorProto.FLOAT)
    algebra = Algebra[str](
        floats,
        emit,
        partial(emit, "Transpose", perm=[0, 2, 1]),
        partial(emit, "ReduceMax", axes=[2]),
    )
    columns = [part(corners, n, n + 1, 2) for n in range(BOX_VALUES)]
    excess = excess_overlap(algebra, columns, labels if classes > 1 else None, rows)
    best = emit("Where", emit("Greater", excess, floats([[[0]]])), floats([[[NO_BOX_LOGIT]]]), best)
    scores = emit("Sigmoid", emit("Add", best, floats([[[LOGIT_OFFSET]]])))
    order = emit("Concat", *surest(scores)[1:] * ROW_VALUES, axis=2)
    return emit("GatherElements", emit("Concat", corners, scores, labels, axis=2), order, axis=1)
