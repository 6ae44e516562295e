"""Fitting weights by least squares, so that a part of a layer gives what the whole one did."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from densenas.core.networks.modules import run_nodes
from densenas.core.ops.layers import Layer
from densenas.core.ops.primitives import Node
from densenas.search.methods.pretrained.supernet import CLOSING, ParentWeights

_MOST_ROWS = 16384


def ridge(features: Tensor, targets: Tensor, strength: float = 0.3) -> tuple[Tensor, Tensor]:
    """The weight and the bias of a linear layer, by regularised least squares."""
    x, mean = features - features.mean(0), targets.mean(0)
    gram = (x.T @ x).cpu().double()  # Not every device has float64.
    gram.diagonal().add_(strength * gram.diagonal().mean() + 1e-6)
    weight = torch.linalg.solve(gram, (x.T @ (targets - mean)).cpu().double()).T.to(features)
    return weight, mean - weight @ features.mean(0)


def _rows(maps: Tensor) -> Tensor:
    pixels = maps.permute(0, 2, 3, 1).flatten(0, 2)
    # An odd step does not keep to the same columns.
    return pixels[:: len(pixels) // _MOST_ROWS | 1]


def _around_closing(weights: ParentWeights, layer: Layer, x: Tensor) -> tuple[Node, Tensor]:
    """The layer's closing convolution, and what goes into it."""
    at = next(index for index, node in enumerate(layer.nodes) if node.name in CLOSING)
    return layer.nodes[at], run_nodes(
        layer.nodes[:at], x, lambda node, y: weights.run_node(layer, node, y)
    )


def refit_closings(
    weights: ParentWeights, whole: Layer, parts: list[Layer], x: Tensor, wanted: Tensor | None
) -> None:
    """Each part's closing convolution starts as a slice of the whole's, and is then corrected.

    It should give what the whole's gives, or else `wanted`.
    """
    node, inner = _around_closing(weights, whole, x)
    wanted = weights.run_node(whole, node, inner) if wanted is None else wanted
    original, scale, _ = weights.weights(whole, node)
    assert scale is not None
    convolve = partial(functional.conv2d, padding=(centre := original.shape[-1] // 2))
    spread = (convolve(inner, original).var((0, 2, 3)) + weights.eps).sqrt()
    original, folded = original.clone(), original * (scale / spread).view(-1, 1, 1, 1)
    for part in parts:
        node, inner = _around_closing(weights, part, x)
        before, fitted = original[:, : inner.shape[1]], folded[:, : inner.shape[1]].clone()
        missing = wanted - convolve(inner, fitted)
        fitted[..., centre, centre] += ridge(_rows(inner), _rows(missing), 0.01)[0]
        weight, own_scale, bias = weights.weights(part, node)
        assert own_scale is not None and bias is not None
        # The norm takes over the size of the outputs, and the weights keep the whole's.
        old, new = (each.flatten(1).norm(dim=1).clamp_min(1e-12) for each in (before, fitted))
        weight.copy_(fitted * (old / new).view(-1, 1, 1, 1))
        own_scale.copy_(convolve(inner, fitted).std((0, 2, 3)))
        bias.copy_(wanted.mean((0, 2, 3)))
