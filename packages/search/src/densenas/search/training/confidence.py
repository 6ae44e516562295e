"""Calibrating confidence with a temperature (Guo et al., 2017), on images kept out of training."""

import math

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from torch import nn

from densenas.core.errors import DensenasError
from densenas.search.data.decoder import UNREADABLE
from densenas.search.data.images import Images
from densenas.search.engine.distributed import RankFeed

_SHARE, _LARGEST_SHARE = 0.05, 0.1
_FEWEST_IMAGES, _ENOUGH_IMAGES, _MOST_IMAGES = 5, 50, 1000
# How far ln T is expected to lie from 0. Without this, a few images that are all right give T = 0.
_PRIOR_SPREAD = 0.5


def split_for_validation(images: Images, fraction: float | None) -> tuple[Images, Images | None]:
    """The images to train on, and those to validate on, unless there are too few."""
    if fraction is None:
        count = min(max(_SHARE * len(images), _ENOUGH_IMAGES), _MOST_IMAGES)
        fraction = min(count / len(images), _LARGEST_SHARE)
    if fraction * len(images) < _FEWEST_IMAGES:
        return images, None
    try:
        return images.hold_out(fraction, b"validation")
    except DensenasError:
        return images, None


@torch.no_grad()
def fit_temperature(network: nn.Module, feed: RankFeed, batch_size: int) -> float:
    """The likeliest one, given the feed's labels."""
    batches = [(network(x).cpu().numpy(), y.cpu().numpy()) for x, y in feed.once(batch_size)]
    everyones = [batch for own in feed.ranks.gather(batches) for batch in own]
    logits, labels = map(np.concatenate, zip(*everyones, strict=True))
    rows = np.flatnonzero(labels != UNREADABLE)

    def loss(log_t: float) -> float:
        on_images = log_softmax(logits.astype(float) / math.exp(log_t), 1)[rows, labels[rows]]
        return float((log_t / _PRIOR_SPREAD) ** 2 / 2 - on_images.sum())

    return round(math.exp(minimize_scalar(loss, bounds=(-3, 3)).x), 3)
