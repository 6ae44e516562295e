"""Fitting what tells a model's own kind of image from all others.

The score is a Mahalanobis distance (Lee et al., 2018) on the means of the channels at three depths.
One more term measures how far an image lies towards spoilt copies of the training images.
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from scipy.linalg import cho_solve, solve_triangular
from torch import Tensor
from torch.nn import functional

from densenas.core.networks.model import Model
from densenas.core.networks.novelty import Novelty
from densenas.core.progress import Progress
from densenas.core.spaces.encoding import Array
from densenas.data.batches.decoder import UNREADABLE
from densenas.data.batches.loader import Loader
from densenas.data.files.stores import Indices
from densenas.data.sets.images import Images
from densenas.train.engine.distributed import Distributed
from densenas.train.engine.inference import fixed_outputs

Features = Callable[[Tensor], Tensor]
_IMAGES, _SPOILT_IMAGES, _FOLDS = 1200, 64, 5
# It is a little under the 2% that are aimed at, as new images vary more than held-out ones.
_TURNED_AWAY = 0.015
_LEAST_SHRINKAGE, _SHRINKAGE_FOR_EACH_CHANNEL = 0.01, 0.1
# The term for spoilt images is 0 so many deviations to the other side of the training images.
_SPOILT_WEIGHT, _SPOILT_OFFSET = 0.04, 2.0
# A minute of one still scene hardly varies. Its light may yet change by this factor, and its camera
# shake by that share of its side. The threshold is at least so many times the score of that alone.
_DRIFT_GAIN, _SHAKE_SHARE, _DRIFT_TIMES = 1.1, 0.005, 2.0
_BLUR_CELLS, _FEWEST_FOR_A_MEDIAN = 10, 20


def float_features(model: Model, ranks: Distributed) -> Features:
    """What `with_features` gives, without the layers that follow the last tap."""
    ends = [tap + 1 for tap in model.architecture.whole.novelty_taps]
    outputs = fixed_outputs(model, ends, ranks)
    return lambda images: torch.cat([maps.mean((2, 3)) for maps in outputs(images)], 1)


def _spoilt(images: Tensor) -> Iterator[Tensor]:
    """With other colours, as a negative, out of focus, and with their detail scattered."""
    size, generator = images.shape[2:], torch.Generator().manual_seed(0)
    yield images.roll(1, 1)
    yield -images
    small = functional.interpolate(images, (_BLUR_CELLS, _BLUR_CELLS), mode="area")
    yield functional.interpolate(small, size, mode="bicubic")
    spectrum = torch.fft.rfft2(images)
    turns = torch.rand(len(images), 1, *spectrum.shape[2:], generator=generator)
    turns[..., 0, 0] = 0
    yield torch.fft.irfft2(spectrum * torch.exp(2j * torch.pi * turns.to(images.device)), size)


def _whitening(own: Array, spoilt: Array, rows: int) -> tuple[Array, Array]:
    """A weight and a bias. Where fewer rows than channels are affordable, they are random ones."""
    (count, width), mean = own.shape, own.mean(0)
    # The floor keeps a runtime's rounding out of the score.
    spread = own.std(0) + 1e-3 * np.sqrt(np.square(own).mean()) + 1e-9
    z, shrinkage = (own - mean) / spread, _SHRINKAGE_FOR_EACH_CHANNEL * width / count
    covariance = z.T @ z / count + max(shrinkage, _LEAST_SHRINKAGE) * np.eye(width)
    root, mixing = np.linalg.cholesky(covariance), np.eye(width)
    if rows <= width:
        mixing = np.linalg.qr(np.random.default_rng(0).standard_normal((width, rows - 1)))[0]
    whitened = solve_triangular(root, mixing, trans="T", lower=True).T / np.sqrt(rows - 1)
    towards = cho_solve((root, True), (spoilt.mean(0) - mean) / spread)
    towards *= np.sqrt(_SPOILT_WEIGHT / max(towards @ covariance @ towards, 1e-12))
    weight = np.vstack([whitened, towards]) / spread
    bias = -weight @ mean
    bias[-1] += _SPOILT_OFFSET * np.sqrt(_SPOILT_WEIGHT)
    return weight, bias


def _scores(features: Array, weight: Array, bias: Array) -> Array:
    found: Array = np.square(features @ weight.T + bias).sum(1)
    return found


def folds_of(order: Indices, groups: Indices, labels: Indices) -> Indices:
    """Whole groups, in stretches of each class, since a video's next frame is no new image."""
    by_order = np.argsort(order)
    units = groups if np.ptp(groups) else order
    _, firsts, numbers = np.unique(units[by_order], return_index=True, return_inverse=True)
    classes, folds = labels[by_order][firsts], np.zeros(len(firsts), np.int64)
    for shift, label in enumerate(np.unique(classes)):
        own = np.flatnonzero(classes == label)
        # The shift keeps classes of one group out of one fold.
        folds[own] = (np.argsort(np.argsort(firsts[own])) * _FOLDS // len(own) + shift) % _FOLDS
    return folds[numbers][np.argsort(by_order)]


def fitted_to(
    own: Array, folds: Indices, spoilt: Array, unseen: Array, drifts: Array, rows: int
) -> Novelty:
    """Each of the `folds` is scored by a fit to the others, and that gives the threshold.

    The network itself has learnt them all, so the `unseen` images say how much further out new
    ones lie. `drifts` are changes of the features that must not make an image unknown.
    """
    weight, bias = _whitening(own, spoilt, rows)
    held, new = _scores(own, weight, bias), _scores(unseen, weight, bias)
    for fold in np.unique(folds) if np.ptp(folds) else ():
        held[folds == fold] = _scores(
            own[folds == fold], *_whitening(own[folds != fold], spoilt, rows)
        )
    if len(new) >= _FEWEST_FOR_A_MEDIAN:
        held *= max(np.median(new) / np.median(held), 1)
    # Weibull's rule gives the share of new images, and not of these, that lies above.
    threshold = np.quantile(np.r_[held, new], 1 - _TURNED_AWAY, method="weibull")
    scale = max(threshold, _DRIFT_TIMES * np.median(_scores(drifts, weight, 0 * bias))) ** -0.5
    return Novelty(*(torch.tensor(scale * each, dtype=torch.float32) for each in (weight, bias)))


@torch.no_grad()
def fit_novelty(
    model: Model, features: Features, trained: Images, validation: Images | None, ranks: Distributed
) -> Novelty:
    """`ranks` is one process alone."""
    own, unseen = trained.sample(_IMAGES), validation and validation.sample(_IMAGES // 4)
    spoilt, drifts = list[Tensor](), list[Tensor]()

    def of(images: Images, spoils: int) -> tuple[Array, Indices]:
        loader, found, readable = Loader(images, model.preprocessing, ranks), [], []
        for batch, labels in loader.once():
            found.append(features(batch).cpu())
            readable.append(labels.reshape(len(batch), -1)[:, 0].cpu() != UNREADABLE)
            if spoils > 0:
                spoilt.extend(features(each).cpu() for each in _spoilt(batch[:spoils]))
                shake_px = [round(_SHAKE_SHARE * side) for side in batch.shape[2:]]
                drifted = _DRIFT_GAIN * batch[:spoils].roll(shake_px, (2, 3))
                drifts.append(features(drifted).cpu() - found[-1][:spoils])
            spoils -= len(batch)
            bar.update(len(batch))
        kept = torch.cat(readable).numpy()
        folds = folds_of(images.indices, images.groups, images.labels)[loader.positions]
        return torch.cat(found).double().numpy()[kept], folds[kept]

    with Progress(
        "Learning what its images are like", len(own) + len(unseen or ()), "images"
    ) as bar:
        known, folds = of(own, _SPOILT_IMAGES)
        new = of(unseen, 0)[0] if unseen else known[:0]
    rows = model.architecture.whole.novelty_map.out_channels
    copies, changes = (torch.cat(each).double().numpy() for each in (spoilt, drifts))
    return fitted_to(known, folds, copies, new, changes, rows)


@torch.no_grad()
def knows_blank_frames(model: Model, features: Features, device: torch.device) -> bool:
    """Whether a dead camera's frame might be taken for one of its images."""
    assert model.novelty
    how, generator = model.preprocessing, torch.Generator().manual_seed(0)
    flat = torch.linspace(0, 1, 9).view(-1, 1, 1, 1).expand(-1, len(how.mean), *how.input_size)
    noise = torch.rand(2, 1, *how.input_size, generator=generator).expand_as(flat[:2])
    mean, std = (torch.tensor(each).view(-1, 1, 1) for each in (how.mean, how.std))
    frames = (torch.cat([flat, noise]) - mean) / std
    return bool((model.novelty(features(frames.to(device)).cpu()) <= 1).any())
