"""Scoring a trained model on test images."""

import io
import re
import unicodedata
from csv import QUOTE_NONNUMERIC, writer

import numpy as np

from densenas.core.errors import DensenasError, log
from densenas.core.networks.model import Model
from densenas.core.storage.writing import StrPath, write_new
from densenas.data.dataset import Data
from densenas.data.images import Images
from densenas.data.leaks import twins_warning
from densenas.data.loader import Loader
from densenas.data.readers.reader import some
from densenas.train.engine.distributed import Distributed
from densenas.train.engine.failures import explained_failures
from densenas.train.engine.plans import data_for
from densenas.train.evaluation.test_images import (
    ScoredImages,
    foreign_warning,
    warn_of_seen,
    with_left_out,
)
from densenas.train.tasks import task_for
from densenas.train.tasks.scores import Evaluation, Predictions
from densenas.train.teachers.classifier import Classifier, load_classifier
from densenas.train.teachers.onnx_network import OnnxFile
from densenas.train.teachers.vetting import vetted


def evaluate(
    model: Model | StrPath | OnnxFile,
    data: StrPath | Data | None = None,
    device: str | None = None,
    workers: int | None = None,
    *,
    csv: StrPath | None = None,
    force: bool = False,
) -> Evaluation:
    """Score a model on test images. Classes are matched by name.

    Those are the test split, if the data has one or is the run's own. Otherwise they are all the
    images. Those whose copy, near twin or group the model was trained on are left out. An image of
    a class that the model lacks is wrong.

    Args:
        model: A model, its file or its run, a checkpoint, or any ONNX classifier.
        data: The images, or what `load_data` takes. By default, those of the run.
        device: Where torch works: `cpu`, `cuda` or `cuda:N`. By default a GPU, if there is one.
        workers: Processes that decode images. By default, their number follows the cores.
        csv: A file to write each image's prediction to.
        force: Replace that file.

    Returns:
        The accuracies, how many `images` they are of, and the classes that the model lacks.

    Raises:
        DensenasError: The model knows none of the data's classes, too few images are new to it, or
            `csv` holds something else.
    """
    found = load_classifier(model)
    images = data_for(found.home, data, found.training_set)
    name = "The model" if isinstance(model, Model) else model
    ranks = Distributed.join(device, workers)
    found = vetted(name, found, images, ranks, relied_on=False)
    return score_on(found, ScoredImages.of(found, found.home, images), ranks, csv, force)


def score_on(
    model: Classifier,
    scored: ScoredImages,
    ranks: Distributed,
    csv: StrPath | None = None,
    force: bool = False,
) -> Evaluation:
    if scored.problem:
        raise DensenasError(scored.problem)
    test, names = scored.test, scored.data.class_names
    log.info("%s", scored.description)
    task = task_for(scored.data)
    with explained_failures():
        loader = Loader(test, model.preprocessing, ranks)
        predictions = task.predict(ranks.copy_of(model.network), loader, model.temperature)
    if csv and ranks.leads:
        write_new(csv, _sheet(predictions, test, names), force)
    counts = np.bincount(predictions.labels, minlength=len(names))
    unknown = {names[n]: counts[n] for n in range(len(model.class_names), len(names)) if counts[n]}
    scores = task.score(predictions, loader, names).replace(unknown_classes=unknown)
    scores = with_left_out(scores, scored.left_out, model)
    warn_of_seen(scores)
    if foreign := foreign_warning(model.foreign_sources):
        log.warning("%s", foreign)
    ours = scored.own and scored.data.test_held_out and test.named_groups is None
    if ours and (twins := twins_warning(len(test), test.group_count)):
        log.warning("%s", twins)
    if unknown:
        log.warning(
            "The model lacks the classes %s, so their %d images count as wrong. On the others, it "
            "gets %.1f%%. `search train --init` adds classes.",
            some(unknown),
            lacking := sum(unknown.values()),
            scores.top1 * scores.images / max(scores.images - lacking, 1),
        )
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
