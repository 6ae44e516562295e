"""Trying a given model on some training images, before anything relies on its answers.

A wrong normalisation, size or class order raises no error, and only shows in the accuracy.
"""

import math
import shlex
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from densenas.core.errors import DensenasError, log
from densenas.core.sources.model_header import IMAGENET_MEAN, IMAGENET_STD
from densenas.core.sources.pretrained.description import ModelFile
from densenas.data.batches.loader import Loader
from densenas.data.files.stores import Indices
from densenas.data.sets.dataset import Data
from densenas.data.sets.images import Images
from densenas.train.engine.distributed import Distributed
from densenas.train.tasks import task_for
from densenas.train.teachers.predictor import Predictor, check_task

# Fields of a `ModelFile`, with other values.
Change = dict[str, Any]
_IMAGES, _LEAST_WINS, _MOST_CLASSES_TO_ORDER = 128, 5, 32
_SIDES_PX = (32, 64, 96, 128, 160, 320)
_BYTES = (0.003922,) * 3
_NORMALISATIONS: tuple[Change, ...] = (
    {"mean": IMAGENET_MEAN, "std": IMAGENET_STD},
    {"mean": (0,) * 3, "std": (1,) * 3},
    {"mean": (0.5,) * 3, "std": (0.5,) * 3},
    {"mean": (0,) * 3, "std": _BYTES},
    {"mean": (0.485, 0.458, 0.408), "std": _BYTES, "bgr": True},  # Caffe's, which Keras keeps.
    {"bgr": True},
)


@dataclass(frozen=True)
class _Finding:
    """`adopted` replaces what was only assumed. `better` would replace what was stated."""

    adopted: Change
    better: Change
    accuracy: float
    better_accuracy: float
    chance: float
    is_near_chance: bool


def _beats(new: NDArray[np.bool_], old: NDArray[np.bool_]) -> bool:
    """A sign test on the images that only one of them gets right."""
    wins, losses = int((new & ~old).sum()), int((old & ~new).sum())
    return wins >= _LEAST_WINS and wins - losses > 2 * math.sqrt(wins + losses)


def _changed(model: Predictor, change: Change) -> Predictor:
    how = {key: value for key, value in change.items() if key not in ("classes", "bgr")}
    return replace(
        model,
        class_names=change.get("classes", model.class_names),
        preprocessing=model.preprocessing.replace(**how),
    )


class _Check:
    def __init__(self, model: Predictor, sample: Images, data: Data, ranks: Distributed) -> None:
        self._model, self._sample, self._ranks = model, sample, replace(ranks.alone, workers=0)
        self._task, self._truth = task_for(data), np.array(data.class_names)[sample.labels]
        self._chance = 1 / len({*self._truth})
        self._network = ranks.copy_of(model.network)
        # A model that names no classes has them in the data's order, or sorted as text.
        self._orders = [model.class_names]
        self._orders += [tuple(sorted(model.class_names))] * ("classes" in model.assumed)

    def _guesses(self, change: Change, which: NDArray[np.bool_]) -> Indices:
        """An output's number for each of those images, and -1 for any others."""
        guesses, how = np.full(len(which), -1), _changed(self._model, change).preprocessing
        if which.any():
            found = self._task.predict(
                lambda x: self._network(x.flip(1) if change.get("bgr") else x),
                Loader(self._sample.where(which), how, self._ranks),
            )
            guesses[np.flatnonzero(which)[found.positions]] = found.guesses[:, 0]
        return guesses

    def _right(self, guesses: Indices) -> tuple[NDArray[np.bool_], tuple[str, ...]]:
        """Which are right, in the likelier order of the classes, and that order."""
        each = [((np.array(o)[guesses] == self._truth) & (guesses >= 0), o) for o in self._orders]
        return max(each, key=lambda pair: pair[0].sum())

    def _best(
        self, base: Change, guesses: Indices, changes: list[Change]
    ) -> tuple[Change, Indices]:
        """The change that clearly does best, or else none."""
        old, found = self._right(guesses)[0], [(base, guesses)]
        for change in changes if (~old).sum() >= _LEAST_WINS else ():
            # Most are dropped after the few images that were wrong.
            new = self._guesses(base | change, ~old)
            if self._right(new)[0].sum() >= max(_LEAST_WINS, (~old).sum() / 3):
                new = np.maximum(new, self._guesses(base | change, old))
                if _beats(hits := self._right(new)[0], old) and not self._is_near_chance(hits):
                    found.append((base | change, new))
        return max(found, key=lambda pair: self._right(pair[1])[0].sum())

    def _reordered(self, guesses: Indices, order: tuple[str, ...]) -> tuple[str, ...]:
        """The order that suits every second image, if it clearly suits the others too."""
        from scipy.optimize import linear_sum_assignment  # Slow to import.

        names, fitted = np.array(order), np.arange(len(guesses)) % 2 == 0
        given = (guesses[:, None] == np.arange(len(order)))[fitted]
        counts = (
            given.T.astype(float) @ (self._truth[fitted, None] == names) + np.eye(len(order)) / 2
        )
        other = names[linear_sum_assignment(counts, maximize=True)[1]]
        new, old = ((each[guesses] == self._truth)[~fitted] for each in (other, names))
        return tuple(other.tolist()) if _beats(new, old) else order

    def _accuracy(self, right: NDArray[np.bool_]) -> float:
        """Over the classes, so that always naming the largest is no better than chance."""
        return float(np.mean([right[self._truth == name].mean() for name in {*self._truth}]))

    def _is_near_chance(self, right: NDArray[np.bool_]) -> bool:
        room, luck = 1 - self._chance, 2 * math.sqrt(self._chance * (1 - self._chance) / len(right))
        return self._accuracy(right) < self._chance + min(max(luck, room / 10), room / 2)

    def finding(self) -> _Finding:
        model, how = self._model, self._model.preprocessing
        changes = [
            {key: value if key == "bgr" else value[: len(how.mean)] for key, value in one.items()}
            for one in (_NORMALISATIONS if model.file else ())
        ]
        changes = [c for c in changes if any(getattr(how, k, None) != v for k, v in c.items())]
        sizes: list[Change] = [{"input_size": (side, side)} for side in _SIDES_PX]
        adopted: Change = {}
        guesses = first = self._guesses({}, np.ones(len(self._truth), bool))
        for group in (changes, sizes):
            free = [change for change in group if change.keys() <= model.assumed]
            adopted, guesses = self._best(adopted, guesses, free)
        right, order = self._right(guesses)
        stated = [change for change in changes if not change.keys() <= model.assumed]
        options: list[tuple[Change, NDArray[np.bool_]]] = [({}, right)]
        # A wrong order can make a wrong normalisation look better, so it is tried without one too.
        for change, each in (({}, first), self._best(adopted, guesses, stated)):
            hits, own = self._right(each)
            options.append((change, hits))
            may_reorder = model.file and len(own) <= _MOST_CLASSES_TO_ORDER
            if may_reorder and (other := self._reordered(each, own)) != own:
                options.append((change | {"classes": other}, np.array(other)[each] == self._truth))
        better, best = max(options, key=lambda option: option[1].sum())
        return _Finding(
            adopted | {"classes": order},
            better,
            *(self._accuracy(right), self._accuracy(best), self._chance),
            self._is_near_chance(right),
        )


def _flags(model: Predictor, change: Change) -> str:
    file, words = model.file or ModelFile(path=""), []
    for key, value in change.items():
        if key == "bgr":
            words += [*["no"] * file.bgr, file.flag(key)]
        else:
            words += [file.flag(key), ("x" if key == "input_size" else ",").join(map(str, value))]
    return shlex.join(words)


def _fault(name: object, model: Predictor, found: _Finding, images: int) -> str:
    said = f"{name} gets {found.accuracy:.0%} on {images} of the training images"
    said += f", where guessing gets {found.chance:.0%}." if found.is_near_chance else "."
    if found.better:
        flags = _flags(model, found.better)
        return f"{said} It gets {found.better_accuracy:.0%} with {flags}, so give that."
    if not model.file:
        return f"{said} Check that it was trained on such images, with these labels."
    flags = ", ".join(map(model.file.flag, ("mean", "std", "classes", "input_size")))
    return f"{said} Check {flags}, and that it was trained on such images."


def vetted(
    name: object, model: Predictor, data: Data, ranks: Distributed, relied_on: bool = True
) -> Predictor:
    """The model with the data's class names, and with what its file leaves open settled.

    Raises:
        DensenasError: It is near chance, or does clearly better with other flags. One that is only
            being scored, and not `relied_on`, gets a warning, unless its class order is unknown.
    """
    check_task(name, model, data)
    model = model.knowing(data.class_names)
    if not (relied_on or model.file or model.assumed) or model.threshold is not None:
        return model.tried_on(data.train.probe(pixel_range=model.preprocessing.pixel_range))
    known = np.isin(data.class_names, model.class_names)
    sample = data.train.where(known[data.train.labels]).balanced_sample(_IMAGES)
    if len({*sample.labels}) < 2:
        return model
    log.info("Trying %s on %d training images.", name, len(sample))
    found = _Check(model, sample, data, ranks).finding()
    if found.better or found.is_near_chance:
        fault = _fault(name, model, found, len(sample))
        if relied_on or "classes" in model.assumed & found.better.keys():
            raise DensenasError(fault)
        log.warning("%s", fault)
    model = _changed(model, found.adopted)
    if model.assumed:
        values = {
            **dict(model.preprocessing),
            "classes": model.class_names[:_MOST_CLASSES_TO_ORDER],
        }
        taken = _flags(model, {key: values[key] for key in sorted(model.assumed)})
        log.warning(
            "%s does not say all about its images and classes. It is read as with %s, since "
            "nothing else that is usual does clearly better on the training images.",
            *(name, taken),
        )
    return replace(model, assumed=frozenset())
