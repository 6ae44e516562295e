"""What is fitted to a classifier's logits on validation images."""

import math

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from densenas.core.spaces.encoding import Array
from densenas.data.batches.decoder import UNREADABLE
from densenas.data.files.stores import Indices
from densenas.train.engine.distributed import RankLoader
from densenas.train.tasks.base import Network

# How far ln T is expected to lie from 0. Without this, a few images that are all right give T = 0.
_PRIOR_SPREAD = 0.5
# A class is rare if the largest has so many times its images.
_RARE_BELOW = 3
# The likeliest first, which wins a tie. From 1 on, a network may stop naming its largest class.
_LIFTS = (0.5, 0.75, 0.25, 0.0)


@torch.no_grad()
def logits_of(network: Network, loader: RankLoader) -> tuple[Array, Indices]:
    """Those of every rank's readable images, and their labels."""
    batches = [(network(x).cpu().numpy(), y.cpu().numpy()) for x, y in loader.once()]
    everyones = [batch for own in loader.ranks.gather(batches) for batch in own]
    logits, labels = map(np.concatenate, zip(*everyones, strict=True))
    return logits[labels != UNREADABLE].astype(float), labels[labels != UNREADABLE]


def fit_temperature(logits: Array, labels: Indices) -> float:
    """The likeliest one, given the labels (Guo et al., 2017)."""

    def loss(log_t: float) -> float:
        on_images = log_softmax(logits / math.exp(log_t), 1)[np.arange(len(labels)), labels]
        return float((log_t / _PRIOR_SPREAD) ** 2 / 2 - on_images.sum())

    return round(math.exp(minimize_scalar(loss, bounds=(-3, 3)).x), 3)


def lifted_by(lift: float, counts: Indices) -> Array:
    """What each logit gains (Menon et al., 2021). The largest class's stays as it is."""
    gains: Array = lift * np.log(counts.max() / counts.clip(1))
    return gains


def rare_class_lift(logits: Array, labels: Indices, counts: Indices) -> float | None:
    """That with the best sum of top-1 and balanced accuracy. None if no class is rare."""
    if counts.max() < _RARE_BELOW * counts.min() or not len(labels):
        return None

    def merit(lift: float) -> float:
        right = (logits + lifted_by(lift, counts)).argmax(1) == labels
        return float(right.mean() + np.mean([right[labels == n].mean() for n in {*labels}]))

    return max(_LIFTS, key=merit)
