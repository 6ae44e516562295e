"""The end of a training: calibrating the model, scoring it and storing it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from densenas.core.errors import log
from densenas.core.networks.model import Model
from densenas.core.networks.novelty import Novelty
from densenas.core.storage.run_folder import set_aside_stale_exports
from densenas.data.batches.loader import Loader
from densenas.data.files.stores import Indices
from densenas.data.sets.images import Images
from densenas.train.engine.distributed import RankLoader
from densenas.train.engine.inference import fixed_layers
from densenas.train.engine.loop import History
from densenas.train.evaluation.novelty import fit_novelty, float_features, knows_blank_frames
from densenas.train.evaluation.operating_point import with_operating_point
from densenas.train.evaluation.screening import scores_of, screen
from densenas.train.evaluation.test_images import seen_by, warn_of_seen
from densenas.train.records import Goal
from densenas.train.run import Run
from densenas.train.tasks.base import Network
from densenas.train.tasks.results import Scores, SetScore, Trained
from densenas.train.teachers.distillation import Teacher
from densenas.train.teachers.predictor import Predictor

_MOST_IMAGES, _TRAINING_IMAGES = 1000, 256
_PLAIN_FILTERS = {"INTER_LINEAR": "opencv-linear", "INTER_CUBIC": "opencv-cubic"}


def _with_preprocessing_errors(
    run: Run, model: Model, test: Images, percent: float
) -> dict[str, float]:
    """The accuracy when a program prepares its frames wrongly, so that a user can tell why."""
    how, some = model.preprocessing, test.sample(_MOST_IMAGES)
    plain = fixed_layers(model.architecture.whole.layers, model.network, run.ranks)

    def scored(interpolation: str, network: Network = plain) -> float:
        loader = Loader(some, how.replace(interpolation=interpolation), run.ranks)
        return run.task.evaluate(network, loader, model.class_names).percent

    def swapped(images: Tensor) -> Tensor:
        mean, std = (images.new_tensor(v).view(-1, 1, 1) for v in (how.mean, how.std))
        return plain(((images * std + mean).flip(1) - mean) / std)

    found = {"none": percent if len(some) == len(test) else scored(how.interpolation)}
    found |= {name: scored(kind) for name, kind in _PLAIN_FILTERS.items()}
    return found | ({"BGR": scored(how.interpolation, swapped)} if how.frame_channels == 3 else {})


def _predicted(run: Run, model: Predictor, images: Images) -> tuple[Any, float]:
    """The task's predictions, and their main figure."""
    loader, asked = (
        Loader(images, model.preprocessing, run.ranks),
        Teacher(model, model.preprocessing, run.ranks),
    )
    found = run.task.predict(lambda x: asked.answers(x).outputs, loader)
    return found, run.task.score(found, loader, run.data.class_names).percent


def _by_set(run: Run, test: Images, after: Any, before: Any | None) -> Iterator[SetScore]:
    """From the predictions of the new model, and of the one that was fine-tuned."""

    def percent(predictions: Any, rows: Indices) -> float:
        return float(run.task.percent_of_each(predictions, [rows], len(run.data.class_names))[0])

    for side, name in enumerate(("new", "earlier") if run.data.has_earlier else ()):
        rows = np.flatnonzero(test.indices[after.positions] % 2 == side)
        if len(rows) and not np.isnan(now := percent(after, rows)):
            then = percent(before, rows) if before else None
            yield SetScore(name=name, images=len(rows), percent=now, before_percent=then)


@dataclass(frozen=True)
class Ending:
    """`validation` and `test` hold only the images that are new to the model.

    A search's teacher has no `goal`, and is not made ready for a production line.
    """

    run: Run
    trained: Images
    validation: Images | None
    test: Images
    goal: Goal | None

    def _loader(self, images: Images | None, model: Model) -> RankLoader | None:
        return Loader(images, model.preprocessing, self.run.ranks) if images else None

    def _ready(self, model: Model) -> tuple[Model, dict[str, Any]]:
        """With its novelty and its operating point, and the fields of its result that say so."""
        if self.goal is None:
            return model, {}
        ranks = self.run.ranks

        def fitted() -> tuple[Novelty, bool]:
            features = float_features(model, ranks.alone)
            found = fit_novelty(model, features, self.trained, self.validation, ranks.alone)
            return found, knows_blank_frames(replace(model, novelty=found), features, ranks.device)

        novelty, is_lax = ranks.decide(fitted)
        ready = replace(model, novelty=novelty.to(ranks.device))
        validation = self._loader(self.validation, model)
        ready = with_operating_point(self.run.task, ready, self.goal, validation)
        return ready, {"knows_blank_frames": is_lax}

    def _scored(self, model: Model) -> tuple[Scores, Any]:
        run, test = self.run, self.test
        loader = Loader(test, model.preprocessing, run.ranks)
        found = screen(run.task, model.with_novelty or model.network, loader, model)
        scores = scores_of(run.task, found, loader, run.data)
        scores = scores.replace(left_out_images=len(run.data.test) - len(test))
        if seen_by(model).knows(test).all():  # An earlier release split these images.
            scores = scores.replace(leaked_images=len(test))
        warn_of_seen(scores)
        return scores, found.predictions

    def _store(self, model: Model, predictions: Any, result: Trained) -> Trained:
        folder = self.run.folder
        if self.run.ranks.leads:
            model.save(folder.model)
            self.run.task.mistakes(predictions, self.test, model).save(folder.mistakes)
            result.save(folder.train_result)
            folder.train_checkpoint.unlink(missing_ok=True)
            set_aside_stale_exports(folder)
        return result

    def of_training(
        self,
        model: Model,
        history: History,
        teacher: Predictor | None,
        earlier: Predictor | None,
    ) -> Trained:
        """`earlier` is the model that was fine-tuned, if it has the same classes."""
        run, data, test, validation = self.run, self.run.data, self.test, self.validation
        from_camera = self.goal is not None and test.store.encoded  # Arrays come from none.
        if from_camera:
            test.keep_decoded()
        drawn = self.trained.class_counts(len(data.class_names))
        model, fitted = run.task.calibrated(model, self._loader(validation, model), drawn)
        model, ready = self._ready(model)
        scores, predictions = self._scored(model)
        counts = [images.class_counts(len(data.class_names)) for images in (data.train, test)]
        rivals = {"teacher_{}": teacher, "init_{}": earlier}
        theirs = {key: _predicted(run, other, test) for key, other in rivals.items() if other}
        others: dict[str, Any] = {key: percent for key, (_, percent) in theirs.items()}
        before = theirs["init_{}"][0] if earlier else None
        if from_camera:
            sample = self.trained.sample(_TRAINING_IMAGES)
            others["training_{}"] = _predicted(run, Predictor.of(model), sample)[1]
            others["{}_with_slips"] = _with_preprocessing_errors(run, model, test, scores.percent)
        result = run.task.RESULT(
            **dict(scores) | fitted | ready,
            **{name.format(scores.METRIC): value for name, value in others.items()},
            model=str(run.folder.model),
            history=tuple(history),
            parent=model.parent and model.parent.name,
            input_size=model.architecture.input_size,
            validation_images=len(validation or ()),
            validation_groups=validation.group_count if validation else 0,
            by_set=(*_by_set(run, test, predictions, before),),
            counts=dict(zip(data.class_names, np.transpose(counts).tolist(), strict=True)),
            data_warnings=data.warnings,
            teacher_input_size=teacher.preprocessing.input_size if teacher else None,
        )
        return self._store(model, predictions, result)

    def decided_again(self, finished: Trained) -> Trained:
        """Another goal needs no new training."""
        log.info("The model keeps its weights, and gets a new operating point.")
        model = self.run.ranks.decide(lambda: Model.load(self.run.folder.model))
        self.run.ranks.place(model.network)
        model, ready = self._ready(model)
        scores, predictions = self._scored(model)
        return self._store(model, predictions, finished.replace(**dict(scores), **ready))
