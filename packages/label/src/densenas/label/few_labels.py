"""Labels for many images from a few that the user has labelled, through a large frozen model."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch

from densenas.core.errors import DensenasError
from densenas.core.graphs.weights import Floats
from densenas.core.networks.model_files import load_model
from densenas.core.sources.pretrained.hub import EXAMPLE
from densenas.data.files.stores import Indices
from densenas.data.grouping.splits import Mask
from densenas.data.sets.dataset import Data
from densenas.data.sets.images import Images
from densenas.label.features import LICENCE, MODEL, FeatureModel, computed
from densenas.label.files import Found, LabelledFrame, write_sheet
from densenas.label.folder import LabelFolder, Labels
from densenas.label.frames import Frame, images_of
from densenas.label.spreading import far_from, margins, spread
from densenas.train.engine.distributed import Distributed
from densenas.train.trial.probe import Probe, balanced_percent, trained_features

_MOST_LABELLED, _MOST_CHECKED = 5000, 600


def shortfall(labels: Indices, ours: Mask, theirs: Mask) -> str | None:
    """From the images that the labeller gets right, and those that a small network's features do.

    Wrong labels would outnumber the user's own by far, so it must get halfway from guessing to
    perfect. Where one class is most of the images, guessing that class is hard to beat.
    """
    counts = np.unique(labels, return_counts=True)[1]
    balanced, small = balanced_percent(labels, ours), balanced_percent(labels, theirs)
    if balanced < (least := max(small, (100 + 100 / len(counts)) / 2)):
        return (
            f"its balanced accuracy is {balanced:.0f}%, where {least:.0f}% is needed, and a small "
            f"network's features give {small:.0f}%"
        )
    if ours.mean() < (least := (1 + (largest := counts.max() / len(labels))) / 2):
        return (
            f"its accuracy is {ours.mean():.0%}, where {least:.0%} is needed, since one class has "
            f"{largest:.0%} of the labels"
        )
    return None


class FewLabels:
    """A labeller that spreads the labels of the training images."""

    def __init__(self, data: Data, ranks: Distributed) -> None:
        if data.train.LABELS != Images.LABELS:
            raise DensenasError(
                f"These images have {data.train.LABELS}, and only classes can be spread from a few "
                "labels. Let a detector label the other images, with --teacher."
            )
        self._data, self._ranks = data, ranks.alone
        self.model = FeatureModel(ranks, data.pixel_range)
        self.identity = self.model.identity

    @cached_property
    def _labelled(self) -> tuple[Images, Floats]:
        features = self.model.of(images := self._data.train.balanced_sample(_MOST_LABELLED))
        return images.where(readable := np.asarray(features.any(1))), features[readable]

    def margins(self, features: Floats) -> Floats:
        images, own = self._labelled
        return margins(own, images.labels, features)

    def _doubt(self) -> str | None:
        """Why its labels would not help, by cross-validation beside a small network's features."""
        images = self._labelled[0].balanced_sample(_MOST_CHECKED)
        firsts = images.labels[np.unique(images.groups, return_index=True)[1]]
        if not (checked := np.isin(images.labels, np.flatnonzero(np.bincount(firsts) > 1))).any():
            return None  # From one image of each class, a small network learns next to nothing.
        small, probe = load_model(EXAMPLE), Probe(images.labels, images.groups)
        how = small.preprocessing.replace(pixel_range=self._data.pixel_range, crop_fraction=None)

        def right(features: Floats) -> Mask:
            views = [torch.from_numpy(features)]
            return np.asarray(probe.scores(views, views)[0].argmax(1) == images.labels)[checked]

        theirs = right(computed(trained_features(small, self._ranks), images, how, self._ranks))
        why = shortfall(images.labels[checked], right(self.model.of(images)), theirs)
        return why and (
            f"{MODEL} does not help with these images, so none are labelled. In a cross-validation "
            f"on your labels, {why}. Label more images."
        )

    def labels(self, frames: Sequence[Frame], folder: LabelFolder) -> Labels:
        if doubt := self._doubt():
            return Labels(path=str(folder.path), left_out=len(frames), notices=(doubt,))
        features, names = self.model.of(images_of(frames)), self._data.class_names
        images, own = self._labelled
        near = np.flatnonzero(~far_from(own, features))
        labelled = [
            LabelledFrame(frame=frames[n], found=(Found(label=names[s.argmax()], score=s.max()),))
            for n, s in zip(near.tolist(), spread(own, images.labels, features[near]), strict=True)
        ]
        write_sheet(folder.path, labelled, credit := f"{MODEL}, whose licence is {LICENCE}")
        far = len(frames) - len(near)
        notice = (
            f"{far:,} of {len(frames):,} images are far from every labelled one, and are left out. "
            "They may be junk, or show a class that has no label yet."
        )
        return folder.summary(labelled, far, credit).replace(notices=[notice] * bool(far))
