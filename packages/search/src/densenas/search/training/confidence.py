"""Calibrating confidence with a temperature (Guo et al., 2017), on images kept out of training."""

import math

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from torch import nn

from densenas.search.data.decoder import UNREADABLE
from densenas.search.engine.distributed import RankFeed

# How far ln T is expected to lie from 0. Without this, a few images that are all right give T = 0.
_PRIOR_SPREAD = 0.5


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
