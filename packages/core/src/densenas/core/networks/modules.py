"""The torch module of a description."""

from collections.abc import Callable, Iterable
from itertools import accumulate
from operator import mul

import torch
from torch import Tensor, nn
from torch.nn import functional

from densenas.core.networks.convolution import convolve
from densenas.core.ops.layers import Laterals, Layer, named_inputs
from densenas.core.ops.primitives import Conv, Linear, Node
from densenas.core.spaces.architecture import Architecture

# It is shown each layer's number and its output.
Watch = Callable[[int, Tensor], None]
WEIGHTLESS: dict[str, Callable[..., Tensor]] = {
    "relu": torch.relu,
    "relu6": functional.relu6,
    "hswish": functional.hardswish,
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "hsigmoid": functional.hardsigmoid,
    "maxpool": lambda x: functional.max_pool2d(x, 3, 2, 1),
    "pool": lambda x: functional.adaptive_avg_pool2d(x, 1),
    "add": torch.add,
    "multiply": torch.mul,
    "merge": lambda fine, coarse: fine + functional.interpolate(coarse, fine.shape[2:]),
}


def run_nodes(
    nodes: tuple[Node, ...],
    x: Tensor,
    weighted: Callable[[Node, Tensor], Tensor],
    laterals: Iterable[Tensor] = (),
) -> Tensor:
    """Run a layer's primitives; `weighted` runs those that have weights."""
    values = named_inputs(x, laterals)
    for node in nodes:
        if isinstance(node.primitive, str):
            x = WEIGHTLESS[node.primitive](*[values[name] for name in node.inputs])
        else:
            x = weighted(node, values[node.inputs[0]])
        values[node.name] = x
    return x


class ConvNorm(nn.Module):
    def __init__(self, spec: Conv, norm_eps: float) -> None:
        super().__init__()
        self.conv = nn.Conv2d(
            spec.in_channels,
            spec.out_channels,
            spec.kernel,
            spec.stride,
            spec.kernel // 2,
            groups=spec.groups,
            bias=not spec.norm,
        )
        self.norm = nn.BatchNorm2d(spec.out_channels, norm_eps) if spec.norm else None
        if self.norm is not None and spec.ends_branch:
            nn.init.zeros_(self.norm.weight)

    def forward(self, x: Tensor) -> Tensor:
        conv = self.conv
        x = convolve(x, conv.weight, conv.bias, conv.stride[0], conv.groups)
        return x if self.norm is None else self.norm(x)


class LayerModule(nn.ModuleDict):
    """One layer. Its weights are stored under the names of its nodes."""

    def __init__(self, layer: Layer, norm_eps: float) -> None:
        super().__init__()
        self.layer, self.nodes = layer, layer.nodes
        for node in self.nodes:
            if isinstance(spec := node.primitive, Conv):
                self[node.name] = ConvNorm(spec, norm_eps)
            elif isinstance(spec, Linear):
                self[node.name] = nn.Linear(spec.in_channels, spec.out_channels)

    def _weighted(self, node: Node, x: Tensor) -> Tensor:
        result: Tensor = self[node.name](x.flatten(1) if isinstance(node.primitive, Linear) else x)
        return result

    def forward(self, x: Tensor, *laterals: Tensor) -> Tensor:
        return run_nodes(self.nodes, x, self._weighted, laterals)


class Layers(nn.Sequential):
    """Layers in sequence, of which a neck also reads earlier maps."""

    def forward(self, x: Tensor, watch: Watch | None = None) -> Tensor:
        laterals = Laterals[Tensor]()
        for number, module in enumerate(self):
            # A user may have put a module of their own in the place of one.
            more = laterals.read_by(module.layer, x) if isinstance(module, LayerModule) else []
            x = module(x, *more)
            if watch:
                watch(number, x)
        return x


def build_layers(layers: Iterable[Layer], norm_eps: float = 1e-5) -> nn.Sequential:
    return Layers(*(LayerModule(layer, norm_eps) for layer in layers))


def build_network(architecture: Architecture) -> nn.Sequential:
    """A freshly initialised module from normalised NCHW images to logits or a detector's maps."""
    return build_layers(architecture.whole.layers, architecture.norm_eps)


def body_of(network: nn.Sequential) -> nn.Sequential:
    """The modules of `Architecture.body`, which share the network's weights."""
    return Layers(*list(network)[:-1])


def head_of(network: nn.Sequential) -> nn.Module:
    return network[-1]


class Backbone(nn.Module):
    """A network up to its tail. It gives the last feature map at each stride, by stride."""

    def __init__(self, architecture: Architecture, network: nn.Sequential) -> None:
        super().__init__()
        layers = architecture.trunk
        self.layers = network[: len(layers)]
        self._strides = list(accumulate((layer.stride for layer in layers), mul))
        self.channels = {s: one.out_channels for s, one in zip(self._strides, layers, strict=True)}
        self.train(network.training)

    def forward(self, x: Tensor) -> dict[int, Tensor]:
        maps = {}
        for stride, layer in zip(self._strides, self.layers.children(), strict=True):
            maps[stride] = x = layer(x)
        return maps


def to_device(module: nn.Module, device: torch.device, memory_format: torch.memory_format) -> None:
    module.to(device, memory_format=memory_format)  # type: ignore[call-overload]


def recompute_norm_statistics(module: nn.Module, batches: Iterable[Tensor]) -> None:
    """Set every norm's statistics to their mean over `batches`, and enter evaluation mode."""
    torch.optim.swa_utils.update_bn(batches, module.eval())
