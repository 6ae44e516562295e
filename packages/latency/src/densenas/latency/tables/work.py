"""What a table still has to time: ops in their frames, and whole networks."""

from collections.abc import Container, Mapping

import numpy as np

from densenas.core.ops.layers import Segment
from densenas.core.spaces.architecture import Architecture
from densenas.core.spaces.distribution import Distribution, spread_networks
from densenas.core.spaces.encoding import Array, Costs, Encoding
from densenas.core.spaces.kinds import AnySpace
from densenas.latency.tables.op_harness import Framed
from densenas.latency.tables.table import Table, TimedNetwork
from densenas.latency.timer import Timing

# Networks to fit and to hold out: in a new table, and added when its space is widened.
_NEW_NETWORKS, _ADDED_NETWORKS = (28, 16), (6, 6)
_PACED_FRAMES = 1100
_FEW_OPS = 16  # So small a space needs no more than those.
# Where in the range of sizes the reference networks lie, on a logarithmic scale.
_REFERENCE_SHARES = (0.03, 0.2, 0.4, 0.6, 0.82)
# Set apart from the seeds that users give `validate`.
_SEED = (0xCA11B, 1)


def _counts(segment: Segment) -> Array:
    nodes = sum(len(layer.nodes) for layer in segment.layers)
    return np.array([segment.macs, segment.params, segment.activations, nodes])


def _sizes(encoding: Encoding) -> Costs:
    """Stands in for latency before anything is timed: four counts, each as a share of its most.

    MACs alone overlook gates and wide classifiers, and so miss the slowest networks.
    """

    def most(index: int) -> float:
        return encoding.cost_range(encoding.costs(lambda segment: _counts(segment)[index]))[1]

    units = np.array([*map(most, range(4))])
    return encoding.costs(lambda segment: float((_counts(segment) / units).sum()))


def _planned_networks(table: Table) -> dict[Architecture, bool]:
    """The networks still to time, and whether each is held out. The same after an interruption."""
    encoding, rng = Encoding(table.space), np.random.default_rng(_SEED)
    sizes = _sizes(encoding)
    few = table.error or len(table.space.segments()) <= _FEW_OPS
    counts = min(_ADDED_NETWORKS, _NEW_NETWORKS) if few else _NEW_NETWORKS
    planned: dict[Architecture, bool] = {}
    for held_out, count in zip((False, True), counts, strict=True):
        networks = spread_networks(encoding, sizes, count, rng, [*table.references, *planned])
        planned |= dict.fromkeys(networks, held_out)
    if 4 * sum(planned.values()) < len(planned):  # A tiny space must still state its error.
        planned = {network: index % 3 == 1 for index, network in enumerate(planned)}
    done = {network.architecture for network in table.networks}
    return {network: held_out for network, held_out in planned.items() if network not in done}


def reference_networks(space: AnySpace) -> tuple[Architecture, ...]:
    encoding, rng = Encoding(space), np.random.default_rng(_SEED)
    sizes = _sizes(encoding)
    low, high = encoding.cost_range(sizes)
    choices = [
        Distribution(encoding).sample_near(sizes, low * (high / low) ** share, rng)[0]
        for share in _REFERENCE_SHARES
    ]
    return tuple(map(encoding.architecture, choices))


class Work:
    """`networks` gives each one's graph, and whether it is held out.

    `graphs` is all that is timed back to back, in order.
    """

    def __init__(self, table: Table) -> None:
        self.ops = {
            segment: Framed.of(segment, segment.input if table.space.begins_with(segment) else None)
            for segment in table.space.segments()
            if segment.key not in table.entries
        }
        self.networks = {
            n: (table.graph_of(n), held) for n, held in _planned_networks(table).items()
        }
        frames = [frame for framed in self.ops.values() for frame in framed.empty_frames]
        # Shuffled, so that what is left of any drift is noise and not a bias between blocks.
        rest = [framed.graph for framed in self.ops.values()]
        rest += [] if table.conditions.fps else [whole for whole, _ in self.networks.values()]
        order = np.random.default_rng(_SEED).permutation(len(rest))
        self.graphs = list(dict.fromkeys(frames + [rest[index] for index in order]))

    def timed_networks(self, timings: Mapping[str, Timing]) -> list[TimedNetwork]:
        return [
            TimedNetwork(architecture=network, ms=timings[whole.key].ms, held_out=held_out)
            for network, (whole, held_out) in self.networks.items()
            if whole.key in timings
        ]

    def left_s(self, timed: Container[str], loading_s: float, sampling_s: float) -> float | None:
        """From the time spent so far. Building an engine takes about as long as it has layers."""
        done = [graph for graph in self.graphs if graph.key in timed]
        if not done or 10 * len(done) < len(self.graphs):
            return None
        layers, layers_done = (sum(len(g.layers) for g in each) for each in (self.graphs, done))
        loading_left_s = loading_s * (layers / layers_done - 1)
        return loading_left_s + sampling_s * (len(self.graphs) / len(done) - 1)


def layers_to_load(space: AnySpace) -> int:
    """Roughly, in all of a new table's graphs. Building an engine takes about as long as that."""
    segments, largest = space.segments(), reference_networks(space)[-1]
    networks = sum(_ADDED_NETWORKS if len(segments) <= _FEW_OPS else _NEW_NETWORKS)
    return 3 * len(segments) + (networks + len(_REFERENCE_SHARES)) * len(largest.segments)


def building_s(
    space: AnySpace, fps: float | None, loading_s_per_layer: float, sampling_s: float
) -> float:
    """Roughly, for a new table."""
    paced_s = _PACED_FRAMES / fps if fps else 0
    return layers_to_load(space) * loading_s_per_layer + sampling_s + paced_s
