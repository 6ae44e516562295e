"""The end of a training: calibrating the model, scoring it and storing it."""

import copy
from dataclasses import replace

import numpy as np

from densenas.core.networks.model import Model
from densenas.core.networks.modules import to_device
from densenas.core.storage.run_folder import RunFolder
from densenas.search.data.dataset import Data
from densenas.search.data.feed import Feed
from densenas.search.data.images import Images
from densenas.search.data.validation import TELLING_GROUPS
from densenas.search.engine.distributed import Distributed
from densenas.search.engine.loop import History
from densenas.search.engine.scoring import (
    evaluation_batch_size,
    predict_all,
    score,
    score_network,
)
from densenas.search.training.classifiers import Classifier
from densenas.search.training.confidence import fit_temperature
from densenas.search.training.leaks import seen_by, warn_of_seen, with_left_out
from densenas.search.training.mistakes import find_mistakes
from densenas.search.training.records import TrainResult
from densenas.search.training.slips import top1_with_slips


def _top1_of(teacher: Classifier, test: Images, ranks: Distributed) -> float:
    network, how = copy.deepcopy(teacher.network).eval(), teacher.preprocessing
    to_device(network, ranks.device, ranks.memory_format)
    batch_size = evaluation_batch_size(how.input_size)
    return score_network(network, Feed(test, how, ranks), teacher.class_names, batch_size).top1


def conclude(
    model: Model,
    teacher: Classifier | None,
    data: Data,
    test: Images,
    validation: Images | None,
    run: RunFolder,
    ranks: Distributed,
    history: History,
    ships: bool,
) -> TrainResult:
    """`test` holds the test images that are new to it. A search's teacher never `ships`."""
    batch_size = evaluation_batch_size(model.architecture.input_size)
    ships = ships and data.test.store.encoded  # Arrays come from no camera.
    calibrates = bool(validation and validation.group_count >= TELLING_GROUPS)
    if validation and calibrates:
        feed = Feed(validation, model.preprocessing, ranks)
        model = replace(model, temperature=fit_temperature(model.network, feed, batch_size))
    feed = Feed(test, model.preprocessing, ranks)
    predictions = predict_all(model.network, feed, batch_size, model.temperature)
    scores = score(predictions, data.class_names, test.groups)
    scores = with_left_out(scores, len(data.test) - len(test), model)
    if seen_by(model).knows(test).all():  # An earlier release split these images.
        scores = scores.replace(similar_images=len(test))
    warn_of_seen(scores)
    counts = [np.bincount(s.labels, minlength=len(data.class_names)) for s in (data.train, test)]
    result = TrainResult(
        **dict(scores),
        model=str(run.model),
        history=tuple(history),
        parent=model.parent and model.parent.name,
        input_size=model.architecture.input_size,
        temperature=model.temperature if calibrates else None,
        validation_images=len(validation or ()),
        validation_groups=validation.group_count if validation else 0,
        copied_images=0,
        counts=dict(zip(data.class_names, np.transpose(counts).tolist(), strict=True)),
        data_warnings=data.warnings,
        teacher_top1=_top1_of(teacher, test, ranks) if teacher else None,
        teacher_input_size=teacher.preprocessing.input_size if teacher else None,
        top1_with_slips=top1_with_slips(model, test, scores.top1, ranks) if ships else {},
    )
    if ranks.leads:
        model.save(run.model)
        find_mistakes(predictions, test, model).save(run.mistakes)
        result.save(run.train_result)
        run.train_checkpoint.unlink()
    return result
