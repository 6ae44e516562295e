"""From a fine-tuned parent to a supernet's first weights, and its first α."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from densenas.core.networks.model import Model
from densenas.core.networks.modules import LayerModule, to_device
from densenas.core.ops.layers import Layer
from densenas.core.spaces.encoding import Array, Choice, Encoding
from densenas.search.engine.distributed import RankFeed
from densenas.search.methods.pretrained.importance import sort_channels
from densenas.search.methods.pretrained.refitting import refit_closings, ridge
from densenas.search.methods.pretrained.routes import routes_by_size, whole_choice
from densenas.search.methods.pretrained.supernet import CLOSING, ParentSupernet, ParentWeights
from densenas.search.supernet.model import run_candidates
from densenas.search.supernet.shared_weights import paired_tensors

_BATCH, _SORTING_BATCHES, _FITTING_BATCHES, _PROBE_BATCHES = 32, 12, 24, 2
_REFITTING_BATCHES = 4
# A change that does this share of the median damage is e times less likely than none.
_TEMPERATURE = 0.1
# Softened answers show a change on every image, and not only on the few in doubt.
_SOFTENING = 2.0


@dataclass(frozen=True)
class Prepared:
    weights: dict[str, Tensor]
    alpha: Array
    channel_order: dict[str, list[int]]


def prepare(encoding: Encoding, tuned: Model, feed: RankFeed, seed: int) -> Prepared:
    supernet, network, ranks = (
        ParentSupernet(encoding),
        copy.deepcopy(tuned.network).train(),
        feed.ranks,
    )
    for module in (supernet, network):
        to_device(module, ranks.device, ranks.memory_format)
    routes = (by_size := routes_by_size(encoding))[len(by_size) // 2]
    whole = whole_choice(encoding, routes[0])
    batches = [
        (supernet.sized(x, whole), y)
        for x, y in islice(feed.shuffled(_BATCH, seed + 3), _FITTING_BATCHES)
    ]
    order = sort_channels(tuned.architecture, network, batches[:_SORTING_BATCHES])
    images = [x for x, _ in batches]
    rectified = tuned.architecture.whole.layers != supernet.space.parent().whole.layers
    with torch.no_grad():
        _take_weights(supernet, network, whole, routes)
        _fit_layers(supernet, network, whole, torch.cat(images[:_REFITTING_BATCHES]), rectified)
        _fit_classifiers(supernet, routes, images, network if rectified else None)
        alpha = _first_alpha(supernet, whole, torch.cat(images[-_PROBE_BATCHES:]))
    return Prepared({name: t.cpu() for name, t in supernet.state_dict().items()}, alpha, order)


@torch.no_grad()
def part_of(encoding: Encoding, parent: Model, choice: Choice, feed: RankFeed) -> nn.Sequential:
    """That network with the weights of a parent that was not fine-tuned, and no classes learnt."""
    architecture, network = encoding.architecture(choice), copy.deepcopy(parent.network).train()
    layers = architecture.whole.layers
    if layers[:-1] != parent.architecture.whole.layers[:-1]:
        supernet = ParentSupernet(encoding)
        own = supernet.space.parent().whole.layers
        network[-1] = LayerModule(own[-1], architecture.norm_eps)
        for module in (supernet, network):
            to_device(module, feed.ranks.device, feed.ranks.memory_format)
        routes = routes_by_size(encoding)[0]
        whole, batches = whole_choice(encoding, routes[0]), feed.shuffled(_BATCH, 0)
        images = [supernet.sized(x, whole) for x, _ in islice(batches, _REFITTING_BATCHES)]
        _take_weights(supernet, network, whole, routes)
        rectified = parent.architecture.whole.layers[:-1] != own[:-1]
        _fit_layers(supernet, network, whole, torch.cat(images), rectified)
        network = supernet.inherit(choice)
    network[-1] = LayerModule(layers[-1], architecture.norm_eps)
    for parameter in network[-1].parameters():
        parameter.zero_()
    return network.eval()


def _take_weights(
    supernet: ParentSupernet, network: nn.Sequential, whole: Choice, routes: Sequence[Sequence[int]]
) -> None:
    def take(weights: ParentWeights, layer: Layer, module: nn.Module) -> None:
        for view, own, _ in paired_tensors(weights, layer, module):
            assert view is not None
            view.copy_(own)

    for (weights, layer), module in zip(supernet.uses(whole), network, strict=True):
        take(weights, layer, module)
    for route in routes:
        *body, (weights, tail), _ = supernet.uses(whole_choice(supernet.encoding, route))
        if len(body) < len(network) - 2 and tail.op != "pool":
            take(weights, tail, nn.ModuleDict({"conv": network[len(body)].get_submodule("expand")}))


def _fit_layers(
    supernet: ParentSupernet, network: nn.Sequential, whole: Choice, images: Tensor, rectified: bool
) -> None:
    """A `rectified` space's whole layers differ from the network's, and are fitted too."""
    ours = theirs = images
    for index, (weights, one) in enumerate(list(supernet.uses(whole))[:-2]):
        theirs = network[index](theirs)
        if (searched := index - len(supernet.space.fixed)) >= 0:
            candidates = supernet.encoding.candidates[whole.ops[searched][0]]
            parts = [
                part
                for part in dict.fromkeys(c.layers[0] for c in candidates)
                if rectified or part != one
            ]
            if parts and any(node.name in CLOSING for node in one.nodes):
                wanted = (
                    (theirs - ours if one.nodes[-1].name == "sum" else theirs)
                    if rectified
                    else None
                )
                refit_closings(weights, one, parts, ours, wanted)
        ours = weights(ours, one)


def _fit_classifiers(
    supernet: ParentSupernet,
    routes: Sequence[Sequence[int]],
    images: Sequence[Tensor],
    guide: nn.Module | None,
) -> None:
    """Each new classifier starts by imitating the parent's, or its route would lose at once.

    With a `guide`, all imitate that, the parent's own too.
    """
    choices = [whole_choice(supernet.encoding, route) for route in routes]
    networks = [list(supernet.uses(choice)) for choice in choices]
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


def _first_alpha(supernet: ParentSupernet, whole: Choice, images: Tensor) -> Array:
    """From how far each candidate, in the otherwise whole parent, moves the parent's answers.

    A short schedule has too few architecture steps to learn this for hundreds of candidates.
    """
    encoding, uses = supernet.encoding, list(supernet.uses(whole))
    maps = [images]
    for weights, one in uses:
        maps.append(weights(maps[-1], one))
    expected = (maps[-1] / _SOFTENING).log_softmax(1)
    damage: dict[str, Array] = {}
    for index, (layer, _) in enumerate(whole.ops, len(supernet.space.fixed)):
        row = damage[supernet.of_layer[layer]] = np.zeros(len(encoding.op_names))
        for op in np.flatnonzero(encoding.allowed[layer]).tolist()[1:]:
            x = run_candidates(encoding, uses[index][0], layer, {layer: (op,)}, (), maps[index])
            for weights, one in uses[index + 1 :]:
                x = weights(x, one)
            answers = (x / _SOFTENING).log_softmax(1)
            row[op] = float(
                functional.kl_div(answers, expected, reduction="batchmean", log_target=True)
            )
    rows = np.array([damage[supernet.of_layer[n]] for n in range(len(encoding.candidates))])
    unit = _TEMPERATURE * max(float(np.median([0.0, *rows[rows > 0]])), 1e-6)
    alpha: Array = -np.minimum(rows / unit, 100.0)
    return alpha
