"""Timing an op as it runs inside a network.

Alone, an op also pays for the call, for launching, and for changing its input and output to and
from the runtime's own encoding. So each op is timed between two cheap depthwise layers, its frame,
and half the time of an empty frame on each side's shape is taken off. One layer's output shape is
the next one's input shape, so whatever the two halves of a frame differ by cancels along a network.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

from densenas.core.ops.layers import Layer, Segment
from densenas.core.ops.primitives import Shape
from densenas.latency.tables.table import Entry
from densenas.latency.timer import Timing


def _side(shape: Shape) -> tuple[Layer]:
    return (Layer("depthwise_k3", shape.channels, shape.channels),)


def _lead_in(segment: Segment) -> Segment:
    """Cheap layers that leave a neck's laterals behind, and end as a frame does."""
    shapes = (*segment.laterals, segment.input)
    steps = (Layer("conv_k1", a.channels, b.channels, 2) for a, b in pairwise(shapes))
    return Segment(shapes[0], (*_side(shapes[0]), *steps, *_side(segment.input)))


@dataclass(frozen=True)
class Framed:
    """`empty_frames` gives the share of each one's time that is taken off."""

    graph: Segment
    empty_frames: Mapping[Segment, float]

    @classmethod
    def of(cls, segment: Segment, network_input: Shape | None) -> "Framed":
        """A network's own two ends get no frame: it really pays for those."""
        source, layers, shares = segment.input, segment.layers, defaultdict[Segment, float](float)
        before, after = (Segment(s, 2 * _side(s)) for s in (segment.input, segment.output))
        if segment.laterals:
            lead_in = _lead_in(segment)
            source, layers = lead_in.input, lead_in.layers + layers
            shares |= {Segment(source, lead_in.layers + _side(segment.input)): 1.0, before: -0.5}
        elif segment.input != network_input:
            layers = _side(segment.input) + layers
            shares[before] += 0.5
        if not segment.ends_network:
            layers += _side(segment.output)
            shares[after] += 0.5
        return cls(Segment(source, layers), shares)

    def entry(self, timings: Mapping[str, Timing]) -> Entry | None:
        """None until the graph and its empty frames have all been timed."""
        if any(part.key not in timings for part in (self.graph, *self.empty_frames)):
            return None
        timing = timings[self.graph.key]
        frame_ms = sum(share * timings[frame.key].ms for frame, share in self.empty_frames.items())
        return Entry(
            ms=max(timing.ms - frame_ms, 0.01 * timing.ms),
            spread_ms=timing.spread_ms,
            samples=timing.samples,
            quiet=timing.quiet,
        )
