"""Sorting a network's inner channels, the most important for the data first."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from densenas.search.data.feed import Batch
from densenas.search.engine.optimizer import cross_entropy

# The node that reads a set of inner channels: the nodes that write them, and others that read them.
_CHANNEL_SETS = {
    "project": (("expand", "depthwise", "se_expand"), ("se_reduce",)),
    "second": (("first",), ()),
    "conv": (("reduce",), ()),
    "restore": (("conv",), ()),
    "head": (("conv",), ()),
}


def _weight(module: nn.Module) -> Tensor:
    return next(module.parameters())


def sort_channels(network: nn.Sequential, batches: Iterable[Batch]) -> dict[str, list[int]]:
    """In place, which leaves the logits as they are. Gives each set's order, by its reader.

    A channel's importance is the square of the first-order change in the loss if it were removed
    (Molchanov et al., 2019).
    """
    sets: dict[str, tuple[list[nn.Module], list[nn.Module]]] = {}
    for index, layer in enumerate(network):
        nodes = dict(layer.named_children())
        for reader, (writers, others) in _CHANNEL_SETS.items():
            if reader in nodes and writers[0] in nodes:
                found = (
                    [nodes[n] for n in names if n in nodes]
                    for names in (writers, (reader, *others))
                )
                sets[f"{index}.{reader}"] = next(found), next(found)
    if list(tail := dict(network[-2].named_children())) == ["conv"]:
        sets[f"{len(network) - 1}.linear"] = [tail["conv"]], [network[-1]]
    weights = [_weight(readers[0]) for _, readers in sets.values()]
    scores = [weight.new_zeros(weight.shape[1]) for weight in weights]
    for images, labels in batches if sets else ():
        grads = torch.autograd.grad(cross_entropy(network(images), labels), weights)
        for score, weight, grad in zip(scores, weights, grads, strict=True):
            score += (weight.detach() * grad).transpose(0, 1).flatten(1).sum(1).square()
    orders = [score.argsort(descending=True, stable=True) for score in scores]
    with torch.no_grad():
        for (writers_of, readers), order in zip(sets.values(), orders, strict=True):
            for tensor in (
                t for writer in writers_of for t in writer.state_dict().values() if t.dim()
            ):
                tensor.copy_(tensor[order])
            for weight in map(_weight, readers):
                weight.copy_(weight[:, order])
    return {name: order.tolist() for name, order in zip(sets, orders, strict=True)}
