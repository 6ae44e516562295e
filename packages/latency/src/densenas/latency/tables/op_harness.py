"""Timing an op as it runs inside a network.

Alone, an op also pays for the call, for launching, and for changing its input and output to and
from the runtime's own encoding. So each op is timed between two cheap depthwise layers, its frame,
and half the time of an empty frame on each side's shape is taken off. One layer's output shape is
the next one's input shape, so whatever the two halves of a frame differ by cancels along a network.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from densenas.core.ops.layers import Layer, Segment
from densenas.core.ops.primitives import Shape
from densenas.latency.tables.table import Entry
from densenas.latency.timer import Timing


def _side(shape: Shape) -> tuple[Layer]:
    return (Layer("depthwise_k3", shape.channels, shape.channels),)


@dataclass(frozen=True)
class Framed:
    graph: Segment
    empty_frames: tuple[Segment, ...]

    @classmethod
    def of(cls, segment: Segment, network_input: Shape | None) -> "Framed":
        """A network's own two ends get no frame: it really pays for those."""
        layers, shapes = segment.layers, []
        if segment.input != network_input:
            layers = _side(segment.input) + layers
            shapes.append(segment.input)
        if len(segment.output_dims) > 1:
            layers += _side(segment.output)
            shapes.append(segment.output)
        return cls(Segment(segment.input, layers), tuple(Segment(s, 2 * _side(s)) for s in shapes))

    def entry(self, timings: Mapping[str, Timing]) -> Entry | None:
        """None until the graph and its empty frames have all been timed."""
        if any(part.key not in timings for part in (self.graph, *self.empty_frames)):
            return None
        timing = timings[self.graph.key]
        frame_ms = sum(timings[frame.key].ms for frame in self.empty_frames) / 2
        return Entry(
            ms=max(timing.ms - frame_ms, 0.01 * timing.ms),
            spread_ms=timing.spread_ms,
            samples=timing.samples,
            quiet=timing.quiet,
        )
