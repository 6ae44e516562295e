"""Sorting a network's inner channels, the most important for the data first."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from densenas.core.ops.channels import TiedChannels, tied_channels
from densenas.core.ops.detector import NECK
from densenas.core.ops.layers import Layer
from densenas.core.spaces.architecture import Architecture
from densenas.data.batches.loader import Batch
from densenas.train.tasks import Task


def _weight(module: nn.Module) -> Tensor:
    return next(module.parameters())


def _inner_sets(layers: Sequence[Layer]) -> Iterator[TiedChannels]:
    """Those that one layer writes and reads, apart from a gate's, and those that a head reads."""
    for tied in tied_channels(layers):
        places = {path.partition(".")[0] for path in (*tied.values, *tied.readers)}
        inside = len(places) == 1 and tied.readers and not tied.writers[0].endswith(".se_reduce")
        tail = len(layers) - 2
        in_neck = tied.readers and all(path.startswith(f"{tail}.{NECK}") for path in tied.values)
        if inside or in_neck or tied.writers == [f"{tail}.conv"]:
            yield tied


def sort_channels(
    task: Task, architecture: Architecture, network: nn.Sequential, batches: Iterable[Batch]
) -> dict[str, list[int]]:
    """In place, which leaves the logits as they are. Gives each set's order, by its last reader.

    A channel's importance is the square of the first-order change in the loss if it were removed
    (Molchanov et al., 2019).
    """
    sets = {
        [*tied.readers][-1]: (
            [*map(network.get_submodule, tied.writers)],
            [*map(network.get_submodule, reversed(tied.readers))],
        )
        for tied in _inner_sets(architecture.whole.layers)
    }
    weights = [_weight(readers[0]) for _, readers in sets.values()]
    scores = [weight.new_zeros(weight.shape[1]) for weight in weights]
    for images, labels in batches if sets else ():
        grads = torch.autograd.grad(task.loss(network(images), labels), weights)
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
