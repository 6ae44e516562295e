"""From a detector's maps to its boxes, in LiteRT. It computes what `pick_boxes` does."""

from itertools import count

import numpy as np
from numpy.typing import ArrayLike

from densenas.core.graphs.suppression import Algebra, excess_overlap
from densenas.core.ops.detector import (
    BOX_VALUES,
    LOG_SIZE_OFFSET,
    LOGIT_OFFSET,
    NO_BOX_LOGIT,
    cell_centres,
)
from densenas.core.ops.layers import Segment
from densenas.latency.backends.litert.tflite.file import TfliteFile

# Each one's operator, its table of options, and the type of its result.
_PAIRWISE = {
    **{kind: (kind.upper(), kind, "float32") for kind in ("Add", "Sub", "Mul")},
    **{kind: (f"{kind.upper()}IMUM", "", "float32") for kind in ("Min", "Max")},
    **{kind: (kind.upper(), "", "bool") for kind in ("Equal", "Less", "Logical_or")},
    **{kind: (kind.upper(), "", "int32") for kind in ("Floor_div", "Floor_mod")},
}


class _Operators:
    """Each works out the shape of its result. Those shapes leave out the batch."""

    def __init__(self, file: TfliteFile, batch: int) -> None:
        self._file, self._batch, self._numbers = file, batch, count()

    def dims(self, x: int) -> tuple[int, ...]:
        return tuple(self._file.tensors[x].shape[1:])

    def constant(self, values: ArrayLike, dtype: type = np.float32) -> int:
        return self._file.constant(f"boxes.{next(self._numbers)}", np.array(values, dtype))

    def _tensor(self, dims: tuple[int, ...], dtype: str) -> int:
        return self._file.tensor(f"boxes.{next(self._numbers)}", (self._batch, *dims), dtype)

    def emit(
        self,
        operator: str,
        inputs: list[int],
        dims: tuple[int, ...] | None = None,
        options: str = "",
        dtype: str = "float32",
        **fields: object,
    ) -> int:
        """By default, the result has the shape of the first input."""
        out = self._tensor(dims or self.dims(inputs[0]), dtype)
        self._file.operator(operator, inputs, out, options, **fields)
        return out

    def pairwise(self, kind: str, first: int, second: int) -> int:
        operator, options, dtype = _PAIRWISE[kind]
        dims = np.broadcast_shapes(self.dims(first), self.dims(second))
        return self.emit(operator, [first, second], dims, options, dtype)

    def part(self, x: int, start: int, length: int) -> int:
        *leading, _ = dims = self.dims(x)
        bounds = [0] * len(dims) + [start], [-1] * len(dims) + [length]
        return self.emit(
            "SLICE", [x, *(self.constant(b, np.int32) for b in bounds)], (*leading, length)
        )

    def reshaped(self, x: int, *dims: int) -> int:
        return self.emit("RESHAPE", [x, self.constant([self._batch, *dims], np.int32)], dims)

    def maxima(self, x: int) -> int:
        inputs = [x, self.constant([len(dims := self.dims(x))], np.int32)]
        return self.emit("REDUCE_MAX", inputs, (*dims[:-1], 1), "Reducer", keepDims=True)

    def joined(self, *parts: int) -> int:
        dims = self.dims(parts[0])[0], sum(self.dims(each)[1] for each in parts)
        return self.emit("CONCATENATION", [*parts], dims, "Concatenation", axis=2)

    def logits_where(self, counts: int, logits: int) -> int:
        inputs = [counts, logits, self.constant([NO_BOX_LOGIT])]
        return self.emit("SELECT_V2", inputs, self.dims(logits))

    def surest(self, x: int, rows: int) -> tuple[int, int]:
        """Their values and their places."""
        best, places = self._tensor((rows,), "float32"), self._tensor((rows,), "int32")
        flat = self.reshaped(x, int(np.prod(self.dims(x))))
        self._file.operator("TOPK_V2", [flat, self.constant(rows, np.int32)], [best, places])
        return best, places

    def rows_at(self, x: int, places: int) -> int:
        dims = *self.dims(places), self.dims(x)[1]
        return self.emit("GATHER", [x, places], dims, "Gather", axis=1, batchDims=1)


def write_picking(file: TfliteFile, maps: int, network: Segment, batch: int) -> int:
    """The maps are floats, with their channels last."""
    (channels, height, width), rows = network.output, network.output_dims[0]
    classes, ops = channels - BOX_VALUES, _Operators(file, batch)
    both, constant = ops.pairwise, ops.constant

    logits = ops.part(maps, 0, classes)
    window = {"strideH": 1, "strideW": 1, "filterHeight": 3, "filterWidth": 3}
    highest = ops.emit("MAX_POOL_2D", [logits], None, "Pool2D", "float32", **window)
    offsets = ops.maxima(ops.emit("ABS", [ops.part(maps, classes, 2)]))
    is_centre = both("Less", offsets, constant([0.5]))
    counts = both("Logical_or", both("Equal", logits, highest), is_centre)
    best, places = ops.surest(ops.logits_where(counts, logits), rows)
    cell, labels = (
        both(kind, places, constant([classes], np.int32)) for kind in ("Floor_div", "Floor_mod")
    )
    labels = ops.reshaped(ops.emit("CAST", [labels]), rows, 1)

    picked = ops.rows_at(ops.reshaped(maps, height * width, channels), cell)
    centres = ops.emit("GATHER", [constant(cell_centres(height, width)), cell], (rows, 2), "Gather")
    centres = both("Add", centres, ops.part(picked, classes, 2))
    halves = ops.emit("EXP", [ops.part(picked, classes + 2, 2)])
    halves = both("Mul", halves, constant([np.exp(LOG_SIZE_OFFSET) / 2]))
    corners = ops.joined(both("Sub", centres, halves), both("Add", centres, halves))
    corners = both("Mul", corners, constant([1 / width, 1 / height] * 2))
    corners = both("Min", both("Max", corners, constant([0])), constant([1]))

    algebra = Algebra[int](constant, both, lambda x: ops.reshaped(x, 1, rows), ops.maxima)
    columns = [ops.part(corners, n, 1) for n in range(BOX_VALUES)]
    excess = excess_overlap(algebra, columns, labels if classes > 1 else None, rows)
    best = ops.logits_where(both("Less", excess, constant([1e-12])), ops.reshaped(best, rows, 1))
    scores = ops.emit("LOGISTIC", [both("Add", best, constant([LOGIT_OFFSET]))])
    return ops.rows_at(ops.joined(corners, scores, labels), ops.surest(scores, rows)[1])
