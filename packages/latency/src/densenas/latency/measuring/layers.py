"""Where a network's time goes, and where a table errs about that."""

from collections.abc import Sequence
from itertools import chain, repeat

import numpy as np

from densenas.core.graphs.onnx_writer import BOXES_NAME, OUTPUT_NAME
from densenas.core.spaces.architecture import Architecture
from densenas.core.storage.records import Record
from densenas.latency.tables.table import Table
from densenas.latency.timing.nodes import NodeTime, layer_numbers

UNPLACED = "not placed"


class LayerTime(Record):
    """A layer of one of our networks, or a node of another's, which then has its `op`."""

    layer: str
    op: str = ""
    measured_ms: float
    share: float
    predicted_ms: float | None = None


def _by_segment(nodes: Sequence[NodeTime], network: Architecture, in_order: bool) -> list[NodeTime]:
    """Each segment's time, and then any that belongs to no single one.

    If the nodes are `in_order`, one that the runtime added, as for a change of layout, goes with
    the one before it.
    """
    owners = [index for index, part in enumerate(network.segments) for _ in part.layers]
    times_ms, previous = [0.0] * len(network.segments), 0
    unplaced_ms = 0.0
    for node in nodes:
        named = {owners[number] for number in layer_numbers(node.name) if number < len(owners)}
        if node.name.startswith((OUTPUT_NAME, BOXES_NAME)):
            named = {owners[-1]}
        if len(named) == 1 or (in_order and not named):
            previous = min(named, default=previous)
            times_ms[previous] += node.ms
        else:
            unplaced_ms += node.ms
    found = [NodeTime(p.key, "", ms) for p, ms in zip(network.segments, times_ms, strict=True)]
    return found + [NodeTime(UNPLACED, "", unplaced_ms)] * bool(unplaced_ms)


def _predicted_ms(network: Architecture, table: Table) -> list[float]:
    """Each layer bears the cache term by its share of the weights."""
    per_param_ms = table.cache_ms(network) / network.params
    return [table.cost_ms(part) + per_param_ms * part.params for part in network.segments]


def layer_times(
    nodes: Sequence[NodeTime],
    in_order: bool,
    total_ms: float,
    network: Architecture | None,
    table: Table | None,
) -> tuple[LayerTime, ...]:
    """A profiler slows a network down. So it only gives the shares of the measured `total_ms`."""
    nodes = _by_segment(nodes, network, in_order) if network else nodes
    shares = np.array([node.ms for node in nodes]) / max(sum(node.ms for node in nodes), 1e-9)
    predicted = chain(_predicted_ms(network, table) if network and table else (), repeat(None))
    return tuple(
        LayerTime(layer=n.name, op=n.op, measured_ms=share * total_ms, share=share, predicted_ms=ms)
        for n, share, ms in zip(nodes, shares, predicted, strict=False)
    )
