"""The end of a training: calibrating the model, scoring it and storing it."""

import copy
from dataclasses import replace

import numpy as np

from densenas.core.networks.model import Model
from densenas.core.networks.modules import to_device
from densenas.core.storage.run_folder import RunFolder
from densenas.search.data.dataset import Data
from densenas.search.data.feed import Feed
from densenas.search.data.images import Images, count_similar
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
from densenas.search.training.leaks import count_copied, count_seen, warn_of_seen
from densenas.search.training.mistakes import find_mistakes
from densenas.search.training.records import TrainResult
from densenas.search.training.slips import top1_with_slips


def _top1_of(teacher: Classifier, data: Data, ranks: Distributed) -> float:
    network, how = copy.deepcopy(teacher.network).eval(), teacher.preprocessing
    to_device(network, ranks.device, ranks.memory_format)
    batch_size = evaluation_batch_size(how.input_size)
    return score_network(network, Feed(data.test, how, ranks), data.class_names, batch_size).top1


def conclude(
    model: Model,
    teacher: Classifier | None,
    data: Data,
    validation: Images | None,
    run: RunFolder,
    ranks: Distributed,
    history: History,
    ships: bool,
) -> TrainResult:
    """A search's teacher is a model that never `ships`."""
    batch_size = evaluation_batch_size(model.architecture.input_size)
    ships = ships and data.test.store.encoded  # Arrays come from no camera.
    if validation:  # A training that an earlier release began may hold out what its teacher saw.
        validation = validation.where(~validation.among(model.trained_on))
    if validation:
        feed = Feed(validation, model.preprocessing, ranks)
        model = replace(model, temperature=fit_temperature(model.network, feed, batch_size))
    test = Feed(data.test, model.preprocessing, ranks)
    predictions = predict_all(model.network, test, batch_size, model.temperature)
    scores = score(predictions, data.class_names, data.test.groups)
    scores = scores.replace(
        seen_images=count_seen(data.test, model),
        similar_images=count_similar(data.test, data.train),
    )
    warn_of_seen(scores)
    counts = [
        np.bincount(s.labels, minlength=len(data.class_names)) for s in (data.train, data.test)
    ]
    result = TrainResult(
        **dict(scores),
        model=str(run.model),
        history=tuple(history),
        parent=model.parent and model.parent.name,
        input_size=model.architecture.input_size,
        temperature=model.temperature if validation else None,
        validation_images=len(validation or ()),
        validation_groups=validation.group_count if validation else 0,
        copied_images=count_copied(data),
        counts=dict(zip(data.class_names, np.transpose(counts).tolist(), strict=True)),
        data_warnings=data.warnings,
        teacher_top1=_top1_of(teacher, data, ranks) if teacher else None,
        teacher_input_size=teacher.preprocessing.input_size if teacher else None,
        top1_with_slips=top1_with_slips(model, data.test, scores.top1, ranks) if ships else {},
    )
    if ranks.leads:
        model.save(run.model)
        find_mistakes(predictions, data.test, model).save(run.mistakes)
        result.save(run.train_result)
        run.train_checkpoint.unlink()
    return result
