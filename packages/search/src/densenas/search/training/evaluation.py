"""Scoring a trained model on test images."""

import copy
from dataclasses import replace

import numpy as np

from densenas.core.errors import DensenasError
from densenas.core.files import StrPath
from densenas.core.model import Model
from densenas.core.network import to_device
from densenas.core.progress import log
from densenas.core.run import find_source, load_model
from densenas.search.data.feed import Feed
from densenas.search.data.images import Data
from densenas.search.data.loading import load_data
from densenas.search.engine.distributed import Distributed
from densenas.search.engine.failures import explained_failures
from densenas.search.engine.scoring import Evaluation, evaluation_batch_size, score_network
from densenas.search.engine.stages import data_of_run, data_records
from densenas.search.training.leaks import count_seen, warn_of_seen


def evaluate(
    model: Model | StrPath,
    data: StrPath | Data | None = None,
    device: str | None = None,
    workers: int | None = None,
) -> Evaluation:
    """Score a model on test images. Classes are matched by name.

    Args:
        model: A model, its file or its run.
        data: The images, or what `load_data` takes. By default, those of the run.
        device: Where torch works: `cpu`, `cuda` or `cuda:N`. By default a GPU, if there is one.
        workers: Processes that decode images. By default, their number follows the cores.

    Returns:
        The accuracies, and how many of the images the model was trained on.

    Raises:
        DensenasError: The data has classes that the model does not know.
    """
    home = None if isinstance(model, Model) else find_source(model).home
    model = model if isinstance(model, Model) else load_model(model)
    data = load_data(data_of_run(home) if data is None else data)
    records = data_records(home)
    data = data.split_as(records)
    if model.trained_on is None and data.test_held_out:
        data = data.split_by_position()
        if all(record.train_fingerprint != data.train.fingerprint for record in records):
            log.warning(
                "This model does not record its training images, so some of those held out here "
                "may be among them. Score it on a separate test folder, or train it again."
            )
    numbers = {name: number for number, name in enumerate(model.class_names)}
    if unknown := [name for name in data.class_names if name not in numbers]:
        raise DensenasError(
            f"The model was not trained on the classes {unknown[:5]}; it knows "
            f"{list(model.class_names[:5])}{' and more' * (len(numbers) > 5)}. Check --data."
        )
    renumbered = np.array([numbers[name] for name in data.class_names])[data.test.labels]
    ranks = Distributed.join(device, workers)
    network = copy.deepcopy(model.network).eval()
    to_device(network, ranks.device, ranks.layout)
    batch_size = evaluation_batch_size(model.preprocessing.input_size)
    with explained_failures():
        feed = Feed(replace(data.test, labels=renumbered), model.preprocessing, ranks)
        scores = score_network(network, feed, model.class_names, batch_size)
    scores = scores.replace(seen_images=count_seen(data.test, model.trained_on))
    warn_of_seen(scores)
    return scores
