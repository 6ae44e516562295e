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


def layer_number(name: str) -> int | None:
    """In a graph of ours. Runtimes add to the names of the nodes that they fuse."""
    found = re.search(r"(?<![\w.])(\d+)\.[a-z]", name)
    return int(found[1]) if found else None
