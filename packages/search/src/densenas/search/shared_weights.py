"""Weights that several layers use, each as a slice."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from densenas.core.networks.convolution import convolve
from densenas.core.networks.modules import build_network, run_nodes
from densenas.core.ops.channels import tied_channels
from densenas.core.ops.layers import Laterals, Layer
from densenas.core.ops.names import parse_op
from densenas.core.ops.primitives import INPUT, Conv, Linear, Node
from densenas.core.spaces.architecture import Architecture
from densenas.core.spaces.encoding import Choice, Encoding


@cache
def _outer_nodes(layer: Layer) -> frozenset[str]:
    """The nodes whose channels are those of the layer's input or output."""
    if layer.lateral_count:
        return frozenset(name for node in layer.nodes for name in (node.name, *node.inputs))
    ends = {INPUT, f"0.{layer.nodes[-1].name}"}
    outer = (tied.values for tied in tied_channels([layer]) if ends & tied.values.keys())
    return frozenset(path.removeprefix("0.") for values in outer for path in values)


class SharedWeights(nn.Module):
    """With `share`, each family of ops holds one set of weights, as large as its largest user.

    A layer uses the centre of the kernels and the first channels. While `from_end`, it takes the
    last of those channels that are its own affair. Norms always use batch statistics.
    """

    def __init__(self, users: Iterable[Layer], share: bool, affine: bool, eps: float) -> None:
        super().__init__()
        self.share, self.eps, self.from_end = share, eps, False
        specs: dict[str, list[Conv | Linear]] = {}
        for layer in users:
            for node in layer.nodes:
                if isinstance(node.primitive, Conv | Linear):
                    specs.setdefault(self._name(layer, node), []).append(node.primitive)
        for name, uses in specs.items():
            shape = [max(sizes) for sizes in zip(*(s.weight_shape for s in uses), strict=True)]
            bound = math.prod(shape[1:]) ** -0.5
            self._add(f"{name}-weight", torch.empty(shape).uniform_(-bound, bound))
            spec = uses[0]
            normed = isinstance(spec, Conv) and spec.norm
            if affine or not normed:
                self._add(f"{name}-bias", torch.zeros(shape[0]))
            if affine and isinstance(spec, Conv) and normed:
                self._add(f"{name}-scale", torch.full(shape[:1], 0.0 if spec.ends_branch else 1.0))

    def _name(self, layer: Layer, node: Node) -> str:
        return f"{parse_op(layer.op).family if self.share else layer.op}-{node.name}"

    def _add(self, name: str, values: Tensor) -> None:
        self.register_parameter(name, nn.Parameter(values))

    def weights(self, layer: Layer, node: Node) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Views of the weight, the norm's scale and the bias that `node` uses."""
        assert isinstance(node.primitive, Conv | Linear)
        name, shape = self._name(layer, node), node.primitive.weight_shape
        # How far into the spare room each axis starts: outputs, inputs, and the kernel's two.
        inner = [
            self.from_end and end not in _outer_nodes(layer) for end in (node.name, *node.inputs)
        ]
        offsets = (*inner, 0.5, 0.5)

        def cut(values: Tensor) -> Tensor:
            for axis, whole in enumerate(values.shape):
                if spare := whole - shape[axis]:
                    values = values.narrow(axis, int(spare * offsets[axis]), shape[axis])
            return values

        scale, bias = (getattr(self, f"{name}-{part}", None) for part in ("scale", "bias"))
        return (
            cut(getattr(self, f"{name}-weight")),
            None if scale is None else cut(scale),
            None if bias is None else cut(bias),
        )

    def run_node(self, layer: Layer, node: Node, x: Tensor) -> Tensor:
        weight, scale, bias = self.weights(layer, node)
        if not isinstance(spec := node.primitive, Conv):
            return functional.linear(x.flatten(1), weight, bias)
        x = convolve(x, weight, None if spec.norm else bias, spec.stride, spec.groups)
        if spec.norm:
            x = functional.batch_norm(x, None, None, scale, bias, training=True, eps=self.eps)
        return x

    def forward(self, x: Tensor, layer: Layer, *laterals: Tensor) -> Tensor:
        return run_nodes(layer.nodes, x, partial(self.run_node, layer), laterals)


def run_shared(
    uses: Iterable[tuple[SharedWeights, Layer]], x: Tensor, laterals: Laterals[Tensor] | None = None
) -> Tensor:
    """`laterals` are those of any layers before these, and are added to."""
    laterals = laterals or Laterals()
    for weights, layer in uses:
        x = weights(x, layer, *laterals.read_by(layer, x))
    return x


def paired_tensors(
    shared: SharedWeights, layer: Layer, module: nn.Module
) -> Iterator[tuple[Tensor | None, Tensor, float]]:
    """Each of a layer's parameters: the shared view, the module's own, and its default."""
    for node in layer.nodes:
        if not isinstance(node.primitive, str):
            weight, scale, bias = shared.weights(layer, node)
            own_weight, *vectors = module.get_submodule(node.name).parameters()
            yield from ((weight, own_weight, 0.0), (bias, vectors[-1], 0.0))
            if len(vectors) == 2:
                yield scale, vectors[0], 1.0


@torch.no_grad()
def network_from(donors: Sequence[SharedWeights], architecture: Architecture) -> nn.Sequential:
    """With one donor's weights in each layer. Its norm statistics are still unset."""
    with torch.random.fork_rng(devices=[]):
        network = build_network(architecture)
    for donor, layer, module in zip(donors, architecture.whole.layers, network, strict=True):
        for view, own, plain in paired_tensors(donor, layer, module):
            own.copy_(torch.tensor(plain) if view is None else view)
    return network


class SharedNetwork(nn.Module, ABC):
    """All of a space's networks in one: a supernet, or a parent and its subnets."""

    encoding: Encoding

    @abstractmethod
    def run_choice(self, images: Tensor, choice: Choice) -> Tensor: ...

    @abstractmethod
    def inherit(self, choice: Choice) -> nn.Sequential:
        """The chosen network with these weights. Its norm statistics are still unset."""

    def sized(self, images: Tensor, choice: Choice) -> Tensor:
        """The images as the chosen network takes them."""
        return images
