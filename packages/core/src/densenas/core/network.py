"""The torch module of a description."""

from collections.abc import Callable, Iterable
from itertools import accumulate
from operator import mul

import torch
from torch import Tensor, nn
from torch.nn import functional

from densenas.core.arch import Architecture
from densenas.core.convolution import convolve
from densenas.core.layers import Layer
from densenas.core.primitives import INPUT, Conv, Linear, Node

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
}


def run_nodes(
    nodes: tuple[Node, ...], x: Tensor, weighted: Callable[[Node, Tensor], Tensor]
) -> Tensor:
    """Run a layer's primitives; `weighted` runs those that have weights."""
    values = {INPUT: x}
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
        self.nodes = layer.nodes
        for node in self.nodes:
            if isinstance(spec := node.primitive, Conv):
                self[node.name] = ConvNorm(spec, norm_eps)
            elif isinstance(spec, Linear):
                self[node.name] = nn.Linear(spec.in_channels, spec.out_channels)

    def _weighted(self, node: Node, x: Tensor) -> Tensor:
        result: Tensor = self[node.name](x.flatten(1) if isinstance(node.primitive, Linear) else x)
        return result

    def forward(self, x: Tensor) -> Tensor:
        return run_nodes(self.nodes, x, self._weighted)


def build_layers(layers: Iterable[Layer], norm_eps: float = 1e-5) -> nn.Sequential:
    return nn.Sequential(*(LayerModule(layer, norm_eps) for layer in layers))


def build_network(architecture: Architecture) -> nn.Sequential:
    """Build a freshly initialised network.

    Args:
        architecture: The network.

    Returns:
        A module from normalised NCHW images to logits.
    """
    return build_layers(architecture.whole.layers, architecture.norm_eps)


class Backbone(nn.Module):
    """A network up to its tail. It gives the last feature map at each stride, by stride."""

    def __init__(self, architecture: Architecture, network: nn.Sequential) -> None:
        super().__init__()
        layers = architecture.whole.layers[:-2]
        self.layers = network[: len(layers)]
        self._strides = list(accumulate((layer.stride for layer in layers), mul))
        self.channels = {s: one.out_channels for s, one in zip(self._strides, layers, strict=True)}
        self.train(network.training)

    def forward(self, x: Tensor) -> dict[int, Tensor]:
        maps = {}
        for stride, layer in zip(self._strides, self.layers.children(), strict=True):
            maps[stride] = x = layer(x)
        return maps


def to_device(module: nn.Module, device: torch.device, layout: torch.memory_format) -> None:
    module.to(device, memory_format=layout)  # type: ignore[call-overload]


def recompute_norm_statistics(module: nn.Module, batches: Iterable[Tensor]) -> None:
    """Set every norm's statistics to their mean over `batches`, and enter evaluation mode."""
    torch.optim.swa_utils.update_bn(batches, module.eval())


def probe_images(architecture: Architecture, count: int, seed: int) -> Tensor:
    """Random images that differ in brightness, contrast and layout, as real ones do."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*size: int) -> Tensor:
        return torch.randn(count, architecture.channels, *size, generator=generator)

    layout = functional.interpolate(normal(4, 4), architecture.input_size, mode="bilinear")
    return 0.5 * normal(1, 1) + 0.8 * layout + 0.4 * normal(1, 1) * normal(*architecture.input_size)


def random_network(architecture: Architecture, seed: int = 0) -> nn.Sequential:
    """Random weights whose logits depend on the image, unlike those of a fresh network."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        network = build_network(architecture)
        for module in network.modules():
            if isinstance(module, nn.BatchNorm2d):
                # Branches stay weaker than their shortcuts, and few values die in ReLU. A random
                # network is otherwise chaotic, and amplifies rounding as no trained one does.
                spread = torch.empty_like(module.weight).uniform_(0.7, 1.3)
                module.weight.copy_((0.3 + 0.5 * module.weight) * spread)
                module.bias.normal_(0.5, 0.2)
    recompute_norm_statistics(network, [probe_images(architecture, 16, seed)])
    return network
