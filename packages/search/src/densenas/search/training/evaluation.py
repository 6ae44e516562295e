"""Scoring a trained model on test images."""

import copy
import io
import re
import unicodedata
from csv import QUOTE_NONNUMERIC, writer
from dataclasses import replace

import numpy as np

from densenas.core.errors import DensenasError
from densenas.core.files import StrPath, write_new
from densenas.core.model import Model
from densenas.core.network import to_device
from densenas.core.progress import log
from densenas.core.run import RunFolder, find_source, load_model
from densenas.search.data.feed import Feed
from densenas.search.data.images import Data, Images
from densenas.search.engine.distributed import Distributed
from densenas.search.engine.failures import explained_failures
from densenas.search.engine.scoring import (
    Evaluation,
    Predictions,
    evaluation_batch_size,
    predict_all,
    score,
)
from densenas.search.engine.stages import data_for, data_records
from densenas.search.training.leaks import count_seen, warn_of_seen


def data_of_model(model: Model, home: RunFolder | None, data: Data) -> Data:
    """Split as the model's run split it, and with the model's class numbers."""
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
            f"{list(model.class_names[:5])}{' and more' * (len(numbers) > 5)}. Check --data and "
            "--class-depth."
        )
    renumbered = np.array([numbers[name] for name in data.class_names])
    train, test = (replace(s, labels=renumbered[s.labels]) for s in (data.train, data.test))
    return data if data.class_names == model.class_names else Data(train, test, model.class_names)


def evaluate(
    model: Model | StrPath,
    data: StrPath | Data | None = None,
    device: str | None = None,
    workers: int | None = None,
    *,
    csv: StrPath | None = None,
    force: bool = False,
) -> Evaluation:
    """Score a model on test images. Classes are matched by name.

    Args:
        model: A model, its file or its run.
        data: The images, or what `load_data` takes. By default, those of the run.
        device: Where torch works: `cpu`, `cuda` or `cuda:N`. By default a GPU, if there is one.
        workers: Processes that decode images. By default, their number follows the cores.
        csv: A file to write each image's prediction to.
        force: Replace that file.

    Returns:
        The accuracies, and how many of the images the model was trained on.

    Raises:
        DensenasError: The model does not know the data's classes, or `csv` holds something else.
    """
    home = None if isinstance(model, Model) else find_source(model).home
    model = model if isinstance(model, Model) else load_model(model)
    data = data_of_model(model, home, data_for(home, data))
    ranks = Distributed.join(device, workers)
    network = copy.deepcopy(model.network).eval()
    to_device(network, ranks.device, ranks.layout)
    batch_size = evaluation_batch_size(model.preprocessing.input_size)
    with explained_failures():
        feed = Feed(data.test, model.preprocessing, ranks)
        predictions = predict_all(network, feed, batch_size, model.temperature)
    if csv and ranks.leads:
        write_new(csv, _sheet(predictions, data.test, model.class_names), force)
    scores = score(predictions, model.class_names)
    scores = scores.replace(seen_images=count_seen(data.test, model.trained_on))
    warn_of_seen(scores)
    return scores


def _as_text(cell: str) -> str:
    """A spreadsheet takes a cell for a formula if it begins with one of these."""
    return (
        f"'{cell}" if re.match(r"[\t\r\n]|\s*[-+=@]", unicodedata.normalize("NFKC", cell)) else cell
    )


def _sheet(predictions: Predictions, images: Images, class_names: tuple[str, ...]) -> bytes:
    text = io.StringIO()
    # Quoted, or a spreadsheet that expects semicolons would start a new cell inside a name.
    sheet = writer(text, quoting=QUOTE_NONNUMERIC)
    sheet.writerow(["image", "label", "predicted", "confidence", "correct"])
    for row, index in enumerate(images.indices[predictions.positions]):
        label, guess = predictions.labels[row], predictions.guesses[row, 0]
        names = images.store.title(index), class_names[label], class_names[guess]
        sheet.writerow(
            [
                *map(_as_text, names),
                round(float(predictions.confidence[row]), 4),
                int(label == guess),
            ]
        )
    return text.getvalue().encode("utf-8-sig", "replace")
