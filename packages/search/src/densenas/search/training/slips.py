"""A model's accuracy when a program prepares its frames wrongly, so that a user can tell why."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from densenas.core.networks.model import Model
from densenas.search.data.feed import Feed
from densenas.search.data.images import Images
from densenas.search.engine.distributed import Distributed
from densenas.search.engine.scoring import evaluation_batch_size, score_network

_MOST_IMAGES = 1000
_PLAIN_FILTERS = {"INTER_LINEAR": "opencv-linear", "INTER_CUBIC": "opencv-cubic"}


def top1_with_slips(
    model: Model, test: Images, top1: float, ranks: Distributed
) -> dict[str, float]:
    """By slip. `none` is the model's own recipe on the same images."""
    how, batch_size = model.preprocessing, evaluation_batch_size(model.architecture.input_size)
    some = test.take(np.sort(np.random.default_rng(0).permutation(len(test))[:_MOST_IMAGES]))

    def scored(interpolation: str, network: Callable[[Tensor], Tensor] = model.network) -> float:
        feed = Feed(some, how.replace(interpolation=interpolation), ranks)
        return score_network(network, feed, model.class_names, batch_size).top1

    def swapped(images: Tensor) -> Tensor:
        mean, std = (images.new_tensor(v).view(-1, 1, 1) for v in (how.mean, how.std))
        logits: Tensor = model.network(((images * std + mean).flip(1) - mean) / std)
        return logits

    found = {"none": top1 if len(some) == len(test) else scored(how.interpolation)}
    found |= {name: scored(kind) for name, kind in _PLAIN_FILTERS.items()}
    return found | ({"BGR": scored(how.interpolation, swapped)} if how.frame_channels == 3 else {})
