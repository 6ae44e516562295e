"""Linear classifiers on fixed features, which show in seconds what images can teach a network."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from densenas.core.networks.model import Model
from densenas.core.spaces.encoding import Array
from densenas.data.batches.decoder import Shard
from densenas.data.files.stores import Indices
from densenas.data.grouping.splits import Mask
from densenas.train.engine.inference import fixed_outputs

Features = Callable[[Tensor], Tensor]
_FOLDS, _RIDGE = 4, 0.3
_RANDOM_FILTERS, _RANDOM_KERNEL = 48, 5
_LEAST_REDUCTION = 8


def _pooled(maps: Tensor, cells: int) -> Tensor:
    """The greatest value shows a small mark, and a grid of them shows where it is."""
    maps = maps.contiguous(memory_format=torch.channels_last)  # Pooling is quicker so.
    parts = maps.mean((2, 3)), maps.amax((2, 3)), functional.adaptive_max_pool2d(maps, cells)
    return torch.cat([part.flatten(1) for part in parts], 1)


def trained_features(model: Model, ranks: Shard) -> Features:
    """Of a trained network: its later maps, and what its classifier reads."""
    network = model.architecture
    ends = {network.layers_down_to(_LEAST_REDUCTION << n) for n in range(8)}
    outputs = fixed_outputs(model, [*sorted(ends - {0}), len(network.embedding)], ranks)

    def features(images: Tensor) -> Tensor:
        *later, last = outputs(images)
        return torch.cat([last.flatten(1), *(_pooled(maps, 2) for maps in later)], 1)

    return features


def random_features(channels: int, ranks: Shard) -> Features:
    """Of one layer of random filters, for a network that has no weights yet."""
    shape = _RANDOM_FILTERS, channels, _RANDOM_KERNEL, _RANDOM_KERNEL
    filters = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(ranks.device)

    def features(images: Tensor) -> Tensor:
        maps = functional.conv2d(images, filters, padding=_RANDOM_KERNEL // 2)
        return _pooled(torch.cat([maps, -maps], 1).relu(), 3)

    return features


def balanced_percent(labels: Indices, right: Mask) -> float:
    return 100 * float(np.mean([right[labels == each].mean() for each in np.unique(labels)]))


class Probe:
    """Each quarter of the groups serves in turn as the validation images."""

    def __init__(self, labels: Indices, groups: Indices) -> None:
        self._labels = torch.from_numpy(labels)
        _, firsts, numbers = np.unique(groups, return_index=True, return_inverse=True)
        # Dealt out class by class, so that each fold has some of each.
        places = np.argsort(np.argsort(labels[firsts], kind="stable"))
        self._folds = torch.from_numpy(places[numbers] % _FOLDS)

    def scores(self, fitted_on: Sequence[Tensor], judged_on: Sequence[Tensor]) -> Array:
        """[view, image, class], near 1 for the right class. Each tensor is one view of all."""
        views = torch.cat(list(fitted_on))
        mean, spread = views.mean(0), views.std(0).nan_to_num() + 1e-4
        views, judged = (views - mean) / spread, (torch.stack(list(judged_on)) - mean) / spread
        gram, cross = ((x @ views.T / views.shape[1] + 1).double() for x in (views, judged))
        labels, folds = (x.repeat(len(fitted_on)) for x in (self._labels, self._folds))
        wanted = functional.one_hot(labels).double()
        found = wanted.new_zeros(len(judged), len(self._labels), wanted.shape[1])
        for fold in self._folds.unique() if self._folds.max() else ():
            fit, held = folds != fold, self._folds == fold
            # Each class weighs the same, so that a rare defect counts.
            counts = labels[fit].bincount()[labels[fit]].double()
            system = gram[fit][:, fit] + torch.diag(
                _RIDGE * len(fitted_on) * counts / counts.mean()
            )
            found[:, held] = cross[:, held][..., fit] @ torch.linalg.solve(system, wanted[fit])
        return found.numpy()
