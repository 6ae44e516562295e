"""Where a network's time goes, and where a table errs about that."""

from collections.abc import Sequence

import numpy as np

from densenas.core.graphs.onnx_writer import BOXES_NAME, OUTPUT_NAME
from densenas.core.spaces.architecture import Architecture
from densenas.core.storage.records import Record
from densenas.latency.tables.table import Table
from densenas.latency.timing.nodes import NodeTime, layer_number


class LayerTime(Record):
    """A layer of one of our networks, or a node of another's, which then has its `op`."""

    layer: str
    op: str = ""
    measured_ms: float
    share: float
    predicted_ms: float | None = None


def _by_segment(nodes: Sequence[NodeTime], network: Architecture) -> list[float]:
    """A node that the runtime added, as for a change of layout, goes with the one before it."""
    owners = [index for index, part in enumerate(network.segments) for _ in part.layers]
    times_ms, owner = [0.0] * len(network.segments), 0
    for node in nodes:
        if (number := layer_number(node.name)) is not None and number < len(owners):
            owner = owners[number]
        elif node.name.startswith((OUTPUT_NAME, BOXES_NAME)):
            owner = owners[-1]
        times_ms[owner] += node.ms
    return times_ms


def _predicted_ms(network: Architecture, table: Table) -> list[float]:
    """Each layer bears the cache term by its share of the weights."""
    per_param_ms = table.cache_ms(network) / network.params
    return [table.cost_ms(part) + per_param_ms * part.params for part in network.segments]


def layer_times(
    nodes: Sequence[NodeTime], total_ms: float, network: Architecture | None, table: Table | None
) -> tuple[LayerTime, ...]:
    """A profiler slows a network down. So it only gives the shares of the measured `total_ms`."""
    if network:
        times_ms = _by_segment(nodes, network)
        nodes = [NodeTime(p.key, "", ms) for p, ms in zip(network.segments, times_ms, strict=True)]
    shares = np.array([node.ms for node in nodes]) / max(sum(node.ms for node in nodes), 1e-9)
    predicted = _predicted_ms(network, table) if network and table else [None] * len(nodes)
    return tuple(
        LayerTime(layer=n.name, op=n.op, measured_ms=share * total_ms, share=share, predicted_ms=ms)
        for n, share, ms in zip(nodes, shares, predicted, strict=True)
    )
