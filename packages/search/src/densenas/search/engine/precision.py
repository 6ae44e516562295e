"""Choosing the precision that a network trains in, by what each does to its outputs."""

from collections.abc import Callable

import torch
from torch import Tensor

from densenas.core.errors import log
from densenas.core.networks.devices import half_dtypes
from densenas.search.engine.distributed import RankFeed
from densenas.search.engine.recipe import Recipe

# Of how much the outputs vary from image to image.
_MOST_ERROR = 0.05


@torch.no_grad()
def training_dtype(
    forward: Callable[[Tensor], Tensor], feed: RankFeed, recipe: Recipe
) -> torch.dtype | None:
    """FP16 unless it overflows, then BF16 unless it is too coarse, and else None for FP32."""
    if not (dtypes := half_dtypes(feed.ranks.device) * recipe.mixed_precision):
        return None

    def measured() -> torch.dtype | None:
        images = next(feed.shuffled(recipe.batch_size, recipe.seed))[0].chunk(recipe.accumulate)[0]
        expected = forward(images)
        spread = (expected - expected.mean(0)).norm()
        for dtype in dtypes:
            with torch.autocast("cuda", dtype):
                if (forward(images).float() - expected).norm() <= _MOST_ERROR * spread:
                    return dtype
        return None

    dtype = feed.ranks.decide(measured)
    name = str(dtype or torch.float32).removeprefix("torch.")
    log.info("Of the precisions that keep this network's answers, %s is the quickest.", name)
    return dtype
