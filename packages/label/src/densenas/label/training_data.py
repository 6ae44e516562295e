"""The images that a run trains on, where some or all of them have yet to be labelled."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from densenas.core.errors import DensenasError, log
from densenas.core.sources.pretrained.description import ModelFile
from densenas.core.storage.run_folder import RunFolder
from densenas.core.storage.writing import StrPath
from densenas.data.readers.folders import NoLabelsError
from densenas.data.sets.dataset import Data
from densenas.data.sources import load_data, with_added
from densenas.label.picking import PICKED
from densenas.label.stage import label_with, labeller_for, refuse_keeping
from densenas.label.teaching import Teaching
from densenas.train.engine.distributed import Distributed
from densenas.train.tasks import task_for
from densenas.train.teachers.predictor import load_predictor

_FEWEST_LABELS = 10
_EASY_TEST = (
    "The test images were held out from picked ones, which are no fair sample, so the accuracy "
    "will not hold. Keep the folder `test` that `densenas label --pick` drew at random."
)


def labelled_data(
    data: StrPath | Data,
    teacher: StrPath | ModelFile | None,
    keep: Sequence[str],
    run: RunFolder,
    ranks: Distributed,
    force: bool,
) -> Data:
    """The images with their own labels, or else with the teacher's, which the run keeps."""
    if teacher is None or isinstance(data, Data):
        refuse_keeping(keep)
        return load_data(data)
    model = load_predictor(teacher)
    with suppress(NoLabelsError):
        # To a detector, folders are days or cameras, and no classes.
        found = load_data(data)
        if task_for(found) is model.task or model.threshold is None:
            refuse_keeping(keep)
            return found
    log.info("%s has no labels for it, so %s labels it, in %s.", data, teacher, run.labels)
    labeller = Teaching(model, str(teacher), keep, fewest_sure=_FEWEST_LABELS)
    return load_data(ranks.decide(lambda: label_with(labeller, data, run.labels, None, force)).path)


def with_unlabelled(
    data: StrPath | Data,
    unlabelled: StrPath,
    out: StrPath = "labels",
    *,
    teacher: StrPath | ModelFile | None = None,
    device: str | None = None,
    force: bool = False,
) -> Data:
    """The labelled images, with further training images that a model labels as `label` does.

    Args:
        data: The labelled images, or what `load_data` takes. Only they are tested on.
        unlabelled: An image, a video, or a folder of those. It may hold the labelled ones too.
        out: The folder for the new labels. Later commands read them there.
        teacher: The model that labels them. By default, the labels of `data` are spread to them.
        device: Where torch works: `cpu`, `cuda` or `cuda:N`. By default a GPU, if there is one.
        force: Set aside other labels that were made in that folder.

    Returns:
        What `train`, `search` and `run` take as their data. Where a model's labels would not help,
        it holds the labelled images alone, and a warning says why.

    Raises:
        DensenasError: The images have boxes and there is no teacher, or `out` holds other files.
    """
    own, ranks = (found := load_data(data)).before_adding or found, Distributed.join(device)
    if own.source == str(Path(out).resolve()):
        raise DensenasError(
            "--data has no labels either, so the teacher labels it. Put all images and videos into "
            "one folder, give that as --data, and remove --unlabelled."
        )
    labeller = labeller_for(teacher, own, (), ranks)
    labels = ranks.decide(lambda: label_with(labeller, unlabelled, out, own, force))
    helps = labels.images >= _FEWEST_LABELS and len(labels.counts) >= own.train.FEWEST_CLASSES
    for notice in labels.notices * helps:
        log.info("%s", notice)
    unused = " ".join([*labels.notices, f"The images of {unlabelled} are not trained on."])
    is_easy = any(PICKED in own.test.store.title(index) for index in own.test.indices)
    for warning in (warnings := [unused] * (not helps) + [_EASY_TEST] * is_easy):
        log.warning("%s", warning)
    own = replace(own, warnings=(*own.warnings, *warnings))
    if not helps:
        return own
    log.info("%s more images are trained on, labelled by %s.", f"{labels.images:,}", labels.teacher)
    return with_added(own, labels.path)
