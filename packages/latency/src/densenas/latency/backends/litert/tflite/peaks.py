"""From a detector's maps to its boxes, in LiteRT. It computes what `pick_boxes` does."""

from itertools import count

import numpy as np
from numpy.typing import ArrayLike

from densenas.core.ops.detector import (
    BOX_VALUES,
    LOG_SIZE_OFFSET,
    LOGIT_OFFSET,
    NO_PEAK,
    cell_centres,
)
from densenas.core.ops.layers import Segment
from densenas.latency.backends.litert.tflite.file import TfliteFile


def write_peaks(file: TfliteFile, maps: int, network: Segment, batch: int) -> int:
    """The maps are floats, with their channels last."""
    (channels, height, width), rows = network.output, network.output_dims[0]
    classes, numbers = channels - BOX_VALUES, count()

    def constant(values: ArrayLike, dtype: type = np.float32) -> int:
        return file.constant(f"peaks.{next(numbers)}", np.array(values, dtype))

    def tensor(dims: tuple[int, ...], dtype: str = "float32") -> int:
        return file.tensor(f"peaks.{next(numbers)}", (batch, *dims), dtype)

    def emit(
        operator: str, inputs: list[int], out: int, options: str = "", **fields: object
    ) -> int:
        file.operator(operator, inputs, out, options, **fields)
        return out

    def part(x: int, dims: tuple[int, ...], start: int) -> int:
        starts, sizes = [0] * len(dims) + [start], [-1] * len(dims) + [dims[-1]]
        return emit("SLICE", [x, *(constant(v, np.int32) for v in (starts, sizes))], tensor(dims))

    def reshaped(x: int, *dims: int) -> int:
        return emit("RESHAPE", [x, constant([batch, *dims], np.int32)], tensor(dims))

    def of_rows(kind: str, first: int, second: int, values: int) -> int:
        return emit(kind.upper(), [first, second], tensor((rows, values)), kind)

    def joined(parts: list[int], values: int) -> int:
        return emit("CONCATENATION", parts, tensor((rows, values)), "Concatenation", axis=2)

    logits = part(maps, planes := (height, width, classes), 0)
    window = {"strideH": 1, "strideW": 1, "filterHeight": 3, "filterWidth": 3}
    highest = emit("MAX_POOL_2D", [logits], tensor(planes), "Pool2D", **window)
    is_peak = emit("EQUAL", [logits, highest], tensor(planes, "bool"))
    peaks = emit("SELECT_V2", [is_peak, logits, constant([NO_PEAK])], tensor(planes))
    flat = reshaped(peaks, height * width * classes)
    best, places = tensor((rows,)), tensor((rows,), "int32")
    file.operator("TOPK_V2", [flat, constant(rows, np.int32)], [best, places])
    cell, labels = (
        emit(operator, [places, constant([classes], np.int32)], tensor((rows,), "int32"))
        for operator in ("FLOOR_DIV", "FLOOR_MOD")
    )
    values = [reshaped(maps, height * width, channels), cell]
    picked = emit("GATHER", values, tensor((rows, channels)), "Gather", axis=1, batchDims=1)
    grid = [constant(cell_centres(height, width)), cell]
    centres = emit("GATHER", grid, tensor((rows, 2)), "Gather")
    centres = of_rows("Add", centres, part(picked, (rows, 2), classes), 2)
    halves = emit("EXP", [part(picked, (rows, 2), classes + 2)], tensor((rows, 2)))
    halves = of_rows("Mul", halves, constant([np.exp(LOG_SIZE_OFFSET) / 2]), 2)
    corners = joined([of_rows(kind, centres, halves, 2) for kind in ("Sub", "Add")], 4)
    corners = of_rows("Mul", corners, constant([1 / width, 1 / height] * 2), 4)
    for operator, limit in (("MAXIMUM", 0), ("MINIMUM", 1)):
        corners = emit(operator, [corners, constant([limit])], tensor((rows, 4)))
    scores = of_rows("Add", reshaped(best, rows, 1), constant([LOGIT_OFFSET]), 1)
    scores = emit("LOGISTIC", [scores], tensor((rows, 1)))
    labels = reshaped(emit("CAST", [labels], tensor((rows,))), rows, 1)
    return joined([corners, scores, labels], 6)
