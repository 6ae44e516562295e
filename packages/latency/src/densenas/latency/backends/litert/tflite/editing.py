"""Changing a .tflite file in place, so that all else in it stays as it is."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from densenas.core.graphs.onnx_writer import OUTPUT_NAME
from densenas.latency.backends.formats import sized_dims
from densenas.latency.backends.litert.tflite.file import schema
from densenas.latency.timing.nodes import layer_numbers

# Where a subgraph's table lists these, by the schema.
_OUTPUTS, _OPERATORS = 8, 10
_MOST_PARTS = 24


class Beginning(NamedTuple):
    """A graph up to the tensor of that `name`. It has those `ops` more than the one before it."""

    name: str
    ops: str
    graph: bytes


def _model(content: bytes | bytearray) -> Any:
    return schema().Model.GetRootAs(content, 0)


def with_input_size(content: bytes, size: tuple[int, int]) -> bytes | None:
    """None if the file has another size built in."""
    graph = _model(edited := bytearray(content)).Subgraphs(0)
    for tensor in map(graph.Tensors, graph.InputsAsNumpy().tolist()):
        if tensor.ShapeLength() in (3, 4):
            is_fixed = tensor.ShapeSignatureIsNone()
            dims = tensor.ShapeAsNumpy() if is_fixed else tensor.ShapeSignatureAsNumpy()
            if (sized := sized_dims(dims.tolist(), size, channels_last=True)) is None:
                return None
            dims[:] = sized
            return bytes(edited)
    return None


def _cut_after(content: bytes, count: int) -> bytes:
    graph = _model(edited := bytearray(content)).Subgraphs(0)
    graph.OutputsAsNumpy()[0] = graph.Operators(count - 1).Outputs(0)
    for field, length in ((_OUTPUTS, 1), (_OPERATORS, count)):
        first = graph._tab.Vector(graph._tab.Offset(field))
        np.frombuffer(edited, "<u4", 1, first - 4)[0] = length
    return bytes(edited)


def beginnings(content: bytes) -> Iterator[Beginning]:
    """One for each layer of a file of ours. Another is cut into parts of equally many operators."""
    graph, kinds = (model := _model(content)).Subgraphs(0), vars(schema().BuiltinOperator)
    kind_of = {number: name for name, number in kinds.items() if name.isupper()}
    operators = [*map(graph.Operators, range(total := graph.OperatorsLength()))]
    codes = (model.OperatorCodes(each.OpcodeIndex()) for each in operators)
    ops = [kind_of.get(max(c.BuiltinCode(), c.DeprecatedBuiltinCode()), "?") for c in codes]
    names = [
        (graph.Tensors(each.Outputs(0)).Name() or b"").decode(errors="replace")
        for each in operators
    ]
    ends = [*range(step := math.ceil(total / _MOST_PARTS), total, step)]
    if model.Description() == b"densenas":
        layers = [[-1] if name.startswith(OUTPUT_NAME) else layer_numbers(name) for name in names]
        ends = [n for n in range(1, total) if layers[n] not in ([], layers[n - 1])]
    # An operator that only unpacks weights may run once, when the graph is loaded.
    ends = [n for n in ends if ops[n - 1] not in ("DEQUANTIZE", "DENSIFY")]
    for start, end in pairwise([0, *ends, total]):
        part = content if end == total else _cut_after(content, end)
        yield Beginning(names[end - 1], " ".join(dict.fromkeys(ops[start:end])), part)
