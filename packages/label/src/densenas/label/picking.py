"""Choosing the images that a person should label."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from densenas.core.errors import DensenasError
from densenas.data.files.stores import Indices
from densenas.data.sets.dataset import Data
from densenas.data.sets.leakage import Seen
from densenas.label.features import FeatureModel
from densenas.label.few_labels import FewLabels
from densenas.label.folder import LabelFolder, Labels
from densenas.label.frames import Frame, images_of
from densenas.label.spreading import centred, typical
from densenas.train.engine.distributed import Distributed

MOST_PICKED, PICKED = 2000, "picked-"
_FEWEST_TESTED = 20
# The least sure images are often alike, so the typical ones of this many times more are taken.
_UNSURE_TIMES = 5


def _copy(frames: Sequence[Frame], numbers: Indices, folder: Path, mark: str) -> None:
    folder.mkdir(exist_ok=True)
    for number in numbers:
        path = Path(frames[number].path)
        shutil.copyfile(path, folder / f"{mark}{number:06}-{path.name[-150:]}")


def _check_enough(count: int, images: int) -> None:
    if images < count:
        raise DensenasError(
            f"Only {images:,} different images are left to pick from. Label them all, or give "
            "`densenas label` a lower --pick."
        )


class FirstPick:
    """Typical images are easier than most, so the test images are drawn at random."""

    def __init__(self, count: int, ranks: Distributed) -> None:
        self._count, self._ranks = count, ranks
        self.identity = f"pick {count} {FeatureModel(ranks, None).identity}"

    def labels(self, frames: Sequence[Frame], folder: LabelFolder) -> Labels:
        images = images_of(frames)
        test = images.sample(max(_FEWEST_TESTED, self._count // 2))
        rest = images.where(~Seen.of(test).knows(images))
        rest = rest.take(np.unique(rest.copies, return_index=True)[1])
        _check_enough(self._count, len(rest))
        model = FeatureModel(self._ranks, Data(images, test, ()).pixel_range)
        picked = rest.indices[typical(centred(model.of(rest)), self._count)]
        _copy(frames, picked, folder.path / "train", PICKED)
        _copy(frames, test.indices, folder.path / "test", "random-")
        notice = (
            "Inside both `train` and `test`, sort the images into a folder for each class, and "
            "delete those of no class. The test images were drawn at random, so that the accuracy "
            "is fair."
        )
        counts = {"images": len(picked) + len(test), "test_images": len(test)}
        return Labels(path=str(folder.path), **counts, notices=(notice,))


class LaterPick:
    """The images that the labels so far say least about."""

    def __init__(self, count: int, labeller: FewLabels) -> None:
        self._count, self._labeller = count, labeller
        self.identity = f"pick {count} {labeller.identity}"

    def labels(self, frames: Sequence[Frame], folder: LabelFolder) -> Labels:
        _check_enough(self._count, len(frames))
        features = self._labeller.model.of(images_of(frames))
        unsure = np.argsort(self._labeller.margins(features))[: _UNSURE_TIMES * self._count]
        _copy(frames, unsure[typical(centred(features)[unsure], self._count)], folder.path, PICKED)
        notice = "Add these to your training images, each with its class. None is a fair test."
        return Labels(path=str(folder.path), images=self._count, notices=(notice,))
