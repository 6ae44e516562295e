"""Which of a network's values share their channels, and must be cut, sorted or scaled together."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from densenas.core.ops.layers import Laterals, Layer
from densenas.core.ops.primitives import INPUT, Conv, Node, Primitive

# The inputs whose channels a node passes on as its own.
Ties = Callable[[Layer, Node], Sequence[str]]


@dataclass
class TiedChannels:
    """Nodes go by "LAYER.NAME". `values` have these channels, and `readers` make others of them."""

    values: dict[str, Primitive | None]
    readers: dict[str, Primitive] = field(default_factory=dict)

    @property
    def writers(self) -> list[str]:
        """The values that have weights."""
        return [path for path, spec in self.values.items() if not isinstance(spec, str | None)]


def _channel_for_channel(layer: Layer, node: Node) -> Sequence[str]:
    spec = node.primitive
    keeps_channels = isinstance(spec, str) or (isinstance(spec, Conv) and spec.depthwise)
    return node.inputs if keeps_channels else ()


def tied_channels(layers: Sequence[Layer], ties: Ties = _channel_for_channel) -> list[TiedChannels]:
    """The first input is the value `INPUT`."""
    sets, last = {INPUT: TiedChannels({INPUT: None})}, INPUT
    laterals = Laterals[str]()
    for index, layer in enumerate(layers):
        paths = laterals.inputs(layer, last)
        for node in layer.nodes:
            last = paths[node.name] = f"{index}.{node.name}"
            joined, tied = TiedChannels({}), ties(layer, node)
            for name in node.inputs:
                if name in tied:
                    joined.values |= sets[paths[name]].values
                    joined.readers |= sets[paths[name]].readers
                else:
                    sets[paths[name]].readers[last] = node.primitive
            joined.values[last] = node.primitive
            sets |= dict.fromkeys(joined.values, joined)
    return [one for path, one in sets.items() if path == next(iter(one.values))]
