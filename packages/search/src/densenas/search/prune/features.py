"""How well a parent's own features tell the user's classes apart, before any training."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import expit

from densenas.core.networks.model_files import load_model
from densenas.core.spaces.architecture import InputSize
from densenas.core.spaces.encoding import Array
from densenas.core.spaces.parent import ParentSpace
from densenas.data.dataset import Data
from densenas.data.decoder import UNREADABLE
from densenas.data.images import usual_size
from densenas.data.loader import Loader
from densenas.data.stores import Indices
from densenas.train.engine.distributed import Distributed
from densenas.train.engine.inference import fixed_network
from densenas.train.trial.probe import Probe, balanced_percent

_IMAGES, _BATCH = 1024, 64
# Of the margins' spread. A near miss then counts in part, which halves the noise of a comparison.
_SOFTNESS = 0.25


@dataclass(frozen=True)
class Probed:
    """A linear classifier's margin on each image, while that image's group was kept back."""

    labels: Indices
    groups: Indices
    margins: Array

    @property
    def top1(self) -> float:
        return balanced_percent(self.labels, self.margins > 0)

    @property
    def _weights(self) -> Array:
        """Each class weighs the same."""
        weights: Array = 1 / np.bincount(self.labels)[self.labels] / len(np.unique(self.labels))
        return weights

    @property
    def _credits(self) -> Array:
        credits: Array = expit(self.margins / (_SOFTNESS * self.margins.std() + 1e-9))
        return credits

    @property
    def soft_top1(self) -> float:
        return 100 * float(self._weights @ self._credits)

    def beats(self, other: "Probed") -> bool:
        """By two standard errors over the groups, image by image, so that hard ones cancel."""
        gains = self._credits - other._credits
        gain, numbers = self._weights @ gains, np.unique(self.groups, return_inverse=True)[1]
        return bool(gain > 2 * np.linalg.norm(np.bincount(numbers, self._weights * (gains - gain))))


def probe_features(space: ParentSpace, size: InputSize, data: Data, ranks: Distributed) -> Probed:
    """Every parent gets the same sample of the training images."""
    pictures = data.train.as_classified()
    model = load_model(space.name, size if pictures is data.train else usual_size(pictures))
    network = model.architecture
    body = fixed_network(network.first(len(network.embedding)), model.network, ranks)
    some = pictures.sample(_IMAGES)
    loader = Loader(some, model.preprocessing.replace(crop_fraction=None), ranks)
    batches = [(body(x).flatten(1).cpu(), y.cpu()) for x, y in loader.once(_BATCH)]
    features, labels = map(torch.cat, zip(*batches, strict=True))
    readable = (labels != UNREADABLE).numpy()
    kept, groups = labels.numpy()[readable], some.groups[loader.positions][readable]
    return Probed(kept, groups, Probe(kept, groups).margins(features[readable]))
