"""Scoring a trained model on test images."""

from dataclasses import replace
from typing import Any

from densenas.core.errors import DensenasError, log
from densenas.core.networks.devices import without_tf32
from densenas.core.networks.model import Model
from densenas.core.sources.model_header import OperatingPoint
from densenas.core.sources.pretrained.description import ModelFile
from densenas.core.storage.files import as_csv
from densenas.core.storage.writing import StrPath, write_new
from densenas.data.batches.loader import Loader
from densenas.data.readers.reader import some
from densenas.data.sets.dataset import Data
from densenas.data.sets.leakage import near_duplicates_warning
from densenas.train.engine.distributed import Distributed
from densenas.train.engine.failures import explained_failures
from densenas.train.engine.plans import data_for
from densenas.train.evaluation.screening import scores_of, screen
from densenas.train.evaluation.test_images import (
    ScoredImages,
    foreign_warning,
    warn_of_seen,
)
from densenas.train.tasks import task_for
from densenas.train.tasks.results import Scores
from densenas.train.teachers.predictor import Predictor, load_predictor
from densenas.train.teachers.vetting import vetted


@without_tf32()
def evaluate(
    model: Model | StrPath | ModelFile,
    data: StrPath | Data | None = None,
    device: str | None = None,
    workers: int | None = None,
    *,
    good: str | None = None,
    csv: StrPath | None = None,
    force: bool = False,
) -> Any:
    """Score a model on test images. Classes are matched by name.

    Those are the test split, if the data has one or is the run's own. Otherwise they are all the
    images. Those whose copy, near duplicate or group the model was trained on are left out. An
    image of a class that the model lacks is wrong.

    Args:
        model: A model, its file or its run, a checkpoint, or an ONNX file of a classifier or a
            detector.
        data: The images, or what `load_data` takes. By default, those of the run.
        device: Where torch works: `cpu`, `cuda` or `cuda:N`. By default a GPU, if there is one.
        workers: Processes that decode images. By default, their number follows the cores.
        good: The class that passes, for a model that has none or another one.
        csv: A file to write each image's prediction to.
        force: Replace that file.

    Returns:
        An `Evaluation` for classes, or `BoxScores`: the figures, how many `images` they are of, and
        the classes that the model lacks.

    Raises:
        DensenasError: The model knows none of the data's classes, too few images are new to it, or
            `csv` holds something else.
    """
    found = load_predictor(model)
    images = data_for(found.home, data, found.training_set)
    name = "The model" if isinstance(model, Model) else model
    ranks = Distributed.join(device, workers)
    found = vetted(name, found, images, ranks, relied_on=False)
    task, own = task_for(images), found.operating_point
    if good and (good := task.good_class(good, found.class_names)) != (own and own.good):
        point = OperatingPoint(good=good, reject_from=task.usual_reject_from(found))
        found = replace(found, operating_point=point)
    return score_on(found, ScoredImages.of(found, found.home, images), ranks, csv, force)


def score_on(
    model: Predictor,
    scored: ScoredImages,
    ranks: Distributed,
    csv: StrPath | None = None,
    force: bool = False,
) -> Scores:
    if scored.problem:
        raise DensenasError(scored.problem)
    test, names = scored.test, scored.data.class_names
    log.info("%s", scored.description)
    task = task_for(scored.data)
    with explained_failures():
        loader = Loader(test, model.preprocessing, ranks)
        found = screen(task, model.network_on(loader), loader, model)
    if csv and ranks.leads:
        write_new(
            csv, as_csv(found.with_verdicts(task.sheet(found.predictions, test, names))), force
        )
    counts = found.images.class_counts(len(names))
    unknown = {names[n]: counts[n] for n in range(len(model.class_names), len(names)) if counts[n]}
    scores = scores_of(task, found, loader, scored.data).replace(unknown_classes=unknown)
    scores = scores.replace(left_out_images=scored.left_out)
    warn_of_seen(scores)
    foreign = foreign_warning(model.foreign_sources)
    for notice in filter(None, (scores.agreement_notice, scores.drift_notice, foreign)):
        log.warning("%s", notice)
    ours = scored.own and scored.data.test_held_out and test.named_groups is None
    if ours and (leakage := near_duplicates_warning(len(test), test.group_count)):
        log.warning("%s", leakage)
    if unknown:
        log.warning(
            "The model lacks the classes %s, so their %d %s count as wrong.%s `search train "
            "--init` adds classes.",
            *(some(unknown), sum(unknown.values()), test.EXAMPLES, scores.without_unknown()),
        )
    return scores
