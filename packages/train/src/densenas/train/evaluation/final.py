"""The end of a training: calibrating the model, scoring it and storing it."""

from typing import Any

import numpy as np
from torch import Tensor

from densenas.core.networks.model import Model
from densenas.data.images import Images
from densenas.data.loader import Loader
from densenas.train.engine.inference import fixed_network
from densenas.train.engine.loop import History
from densenas.train.evaluation.test_images import seen_by, warn_of_seen, with_left_out
from densenas.train.run import Run
from densenas.train.tasks.base import Network
from densenas.train.tasks.results import Trained
from densenas.train.teachers.classifier import Classifier
from densenas.train.teachers.distillation import Teacher

_MOST_IMAGES, _TRAINING_IMAGES = 1000, 256
_PLAIN_FILTERS = {"INTER_LINEAR": "opencv-linear", "INTER_CUBIC": "opencv-cubic"}


def _with_preprocessing_errors(
    run: Run, model: Model, test: Images, percent: float
) -> dict[str, float]:
    """The accuracy when a program prepares its frames wrongly, so that a user can tell why."""
    how, some = model.preprocessing, test.sample(_MOST_IMAGES)
    plain = fixed_network(model.architecture.whole, model.network, run.ranks)

    def scored(interpolation: str, network: Network = plain) -> float:
        loader = Loader(some, how.replace(interpolation=interpolation), run.ranks)
        return run.task.evaluate(network, loader, model.class_names).percent

    def swapped(images: Tensor) -> Tensor:
        mean, std = (images.new_tensor(v).view(-1, 1, 1) for v in (how.mean, how.std))
        return plain(((images * std + mean).flip(1) - mean) / std)

    found = {"none": percent if len(some) == len(test) else scored(how.interpolation)}
    found |= {name: scored(kind) for name, kind in _PLAIN_FILTERS.items()}
    return found | ({"BGR": scored(how.interpolation, swapped)} if how.frame_channels == 3 else {})


def _percent_of(run: Run, model: Classifier, images: Images) -> float:
    loader, asked = (
        Loader(images, model.preprocessing, run.ranks),
        Teacher(model, model.preprocessing, run.ranks),
    )
    return run.task.evaluate(lambda x: asked.answers(x).outputs, loader, model.class_names).percent


def conclude(
    run: Run,
    model: Model,
    teacher: Classifier | None,
    trained: Images,
    test: Images,
    validation: Images | None,
    history: History,
    ships: bool,
) -> Trained:
    """`test` holds the test images that are new to it. A search's teacher never `ships`."""
    data, task, ranks, folder = run.data, run.task, run.ranks, run.folder
    ships = ships and test.store.encoded  # Arrays come from no camera.
    if ships:
        test.keep_decoded()
    model, fitted = task.calibrated(
        model, Loader(validation, model.preprocessing, ranks) if validation else None
    )
    loader = Loader(test, model.preprocessing, ranks)
    predictions = task.predict(model.network, loader, model)
    scores = task.score(predictions, loader, data.class_names)
    scores = with_left_out(scores, len(data.test) - len(test), model)
    if seen_by(model).knows(test).all():  # An earlier release split these images.
        scores = scores.replace(similar_images=len(test))
    warn_of_seen(scores)
    counts = [images.class_counts(len(data.class_names)) for images in (data.train, test)]
    others: dict[str, Any] = {"teacher_{}": _percent_of(run, teacher, test)} if teacher else {}
    if ships:
        sample = trained.sample(_TRAINING_IMAGES)
        others["training_{}"] = _percent_of(run, Classifier.of(model), sample)
        others["{}_with_slips"] = _with_preprocessing_errors(run, model, test, scores.percent)
    result = task.RESULT(
        **dict(scores),
        **fitted,
        **{name.format(scores.METRIC): value for name, value in others.items()},
        model=str(folder.model),
        history=tuple(history),
        parent=model.parent and model.parent.name,
        input_size=model.architecture.input_size,
        validation_images=len(validation or ()),
        validation_groups=validation.group_count if validation else 0,
        copied_images=0,
        counts=dict(zip(data.class_names, np.transpose(counts).tolist(), strict=True)),
        data_warnings=data.warnings,
        teacher_input_size=teacher.preprocessing.input_size if teacher else None,
    )
    if ranks.leads:
        model.save(folder.model)
        task.mistakes(predictions, test, model).save(folder.mistakes)
        result.save(folder.train_result)
        folder.train_checkpoint.unlink()
    return result
