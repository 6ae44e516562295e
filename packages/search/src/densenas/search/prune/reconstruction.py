"""Fitting weights by least squares, so that a slice of a layer gives what the whole one did."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from densenas.core.networks.least_squares import ridge
from densenas.core.networks.modules import run_nodes
from densenas.core.ops.layers import Layer
from densenas.core.ops.names import parse_op
from densenas.core.ops.primitives import Node
from densenas.core.spaces.encoding import Choice
from densenas.search.prune.subnets import CLOSING, ParentWeights, Subnets, whole_choice
from densenas.search.shared_weights import paired_tensors
from densenas.train.tasks import Task

_MOST_ROWS = 16384


def pixel_rows(maps: Tensor) -> Tensor:
    pixels = maps.permute(0, 2, 3, 1).flatten(0, 2)
    # An odd step does not keep to the same columns.
    return pixels[:: len(pixels) // _MOST_ROWS | 1]


def _around_closing(weights: ParentWeights, layer: Layer, x: Tensor) -> tuple[Node, Tensor]:
    """The layer's closing convolution, and what goes into it."""
    at = next(index for index, node in enumerate(layer.nodes) if node.name in CLOSING)
    return layer.nodes[at], run_nodes(
        layer.nodes[:at], x, lambda node, y: weights.run_node(layer, node, y)
    )


def _refit_closings(
    weights: ParentWeights, whole: Layer, slices: list[Layer], x: Tensor, wanted: Tensor | None
) -> None:
    """Each slice's closing convolution starts as a slice of the whole's, and is then corrected.

    It should give what the whole's gives, or else `wanted`.
    """
    node, inner = _around_closing(weights, whole, x)
    wanted = weights.run_node(whole, node, inner) if wanted is None else wanted
    original, scale, _ = weights.weights(whole, node)
    assert scale is not None
    convolve = partial(functional.conv2d, padding=(centre := original.shape[-1] // 2))
    spread = (convolve(inner, original).var((0, 2, 3)) + weights.eps).sqrt()
    original, folded = original.clone(), original * (scale / spread).view(-1, 1, 1, 1)
    for piece in slices:
        node, inner = _around_closing(weights, piece, x)
        before, fitted = original[:, : inner.shape[1]], folded[:, : inner.shape[1]].clone()
        missing = wanted - convolve(inner, fitted)
        fitted[..., centre, centre] += ridge(pixel_rows(inner), pixel_rows(missing), 0.01)[0]
        weight, own_scale, bias = weights.weights(piece, node)
        assert own_scale is not None and bias is not None
        # The norm takes over the size of the outputs, and the weights keep the whole's.
        old, new = (each.flatten(1).norm(dim=1).clamp_min(1e-12) for each in (before, fitted))
        weight.copy_(fitted * (old / new).view(-1, 1, 1, 1))
        own_scale.copy_(convolve(inner, fitted).std((0, 2, 3)))
        bias.copy_(wanted.mean((0, 2, 3)))


def take_weights(
    subnets: Subnets, network: nn.Sequential, whole: Choice, routes: Sequence[Sequence[int]]
) -> None:
    def take(weights: ParentWeights, layer: Layer, module: nn.Module) -> None:
        for view, own, _ in paired_tensors(weights, layer, module):
            assert view is not None
            view.copy_(own)

    for (weights, layer), module in zip(subnets.uses(whole), network, strict=True):
        take(weights, layer, module)
    for route in routes:
        *body, (weights, tail), _ = subnets.uses(whole_choice(subnets.encoding, route))
        if len(body) < len(network) - 2 and parse_op(tail.op).kind == "tail":
            take(weights, tail, nn.ModuleDict({"conv": network[len(body)].get_submodule("expand")}))


def fit_layers(
    subnets: Subnets, network: nn.Sequential, whole: Choice, images: Tensor, rectified: bool
) -> None:
    """A `rectified` space's whole layers differ from the network's, and are fitted too."""
    ours = theirs = images
    for index, (weights, one) in enumerate(list(subnets.uses(whole))[:-2]):
        theirs = network[index](theirs)
        if (searched := index - len(subnets.space.fixed)) >= 0:
            candidates = subnets.encoding.candidates[whole.ops[searched][0]]
            pieces = [
                piece
                for piece in dict.fromkeys(c.layers[0] for c in candidates)
                if rectified or piece != one
            ]
            if pieces and any(node.name in CLOSING for node in one.nodes):
                wanted = (
                    (theirs - ours if one.nodes[-1].name == "sum" else theirs)
                    if rectified
                    else None
                )
                _refit_closings(weights, one, pieces, ours, wanted)
        ours = weights(ours, one)


def fit_heads(
    task: Task,
    subnets: Subnets,
    routes: Sequence[Sequence[int]],
    images: Sequence[Tensor],
    network: nn.Sequential,
    rectified: bool,
) -> None:
    """Each new classifier starts by imitating the parent's, or its route would lose at once.

    In a `rectified` space, all imitate the `network` as it was, the parent's own too.
    """
    guide = network if rectified else None
    choices = [whole_choice(subnets.encoding, route) for route in routes]
    networks = [list(subnets.uses(choice)) for choice in choices]
    features: list[list[Tensor]] = [[] for _ in routes]
    for x in images:
        maps = [x]
        for weights, layer in networks[0][:-2]:
            maps.append(weights(maps[-1], layer))
        for found, (*body, (weights, tail), _) in zip(features, networks, strict=True):
            found.append(weights(maps[len(body)], tail).flatten(1))
    own, classifier = networks[0][-1]
    logits = torch.cat([*map(guide, images)]) if guide else own(torch.cat(features[0]), classifier)
    for found, (*_, (weights, _)) in [*zip(features, networks, strict=True)][not guide :]:
        for parameter, values in zip(
            weights.parameters(), ridge(torch.cat(found), logits), strict=True
        ):
            parameter.copy_(values)
