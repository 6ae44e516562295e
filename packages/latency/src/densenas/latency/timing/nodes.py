"""What a profiler says of a graph's nodes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple


class NodeTime(NamedTuple):
    """A node as the runtime runs it, which may be several of the file's."""

    name: str
    op: str
    ms: float


def medians(calls: Sequence[Sequence[NodeTime]]) -> list[NodeTime]:
    """Of each node's total in a call. One in a loop runs several times, or in some calls only."""
    totals_ms: dict[tuple[str, str], list[float]] = {}
    for index, nodes in enumerate(calls):
        for node in nodes:
            totals_ms.setdefault((node.name, node.op), [0.0] * len(calls))[index] += node.ms
    return [NodeTime(name, op, median(each)) for (name, op), each in totals_ms.items()]


def layer_numbers(name: str) -> list[int]:
    """Those that a node of our graph is named after.

    Runtimes join the names of fused nodes, and TensorRT may write `3.conv` as `3_conv`.
    """
    return [*map(int, re.findall(r"(?<![\w.])(\d+)[._][a-z]", name.replace("...", " ")))]
