"""The images that a run trains on, where some or all of them have yet to be labelled."""

from collections.abc import Sequence
from contextlib import suppress

from densenas.core.errors import DensenasError, log
from densenas.core.sources.pretrained.description import ModelFile
from densenas.core.storage.run_folder import RunFolder
from densenas.core.storage.writing import StrPath
from densenas.data.readers.folders import NoLabelsError
from densenas.data.sets.dataset import Data
from densenas.data.sources import load_data
from densenas.label.stage import label_with
from densenas.train.engine.distributed import Distributed
from densenas.train.tasks import task_for
from densenas.train.teachers.predictor import load_predictor


def labelled_data(
    data: StrPath | Data,
    teacher: StrPath | ModelFile | None,
    keep: Sequence[str],
    run: RunFolder,
    ranks: Distributed,
    force: bool,
) -> Data:
    """The images with their own labels, or else with the teacher's, which the run keeps."""
    if teacher is None:
        return _without_keeping(load_data(data), keep)
    model = load_predictor(teacher)
    with suppress(NoLabelsError):
        # To a detector, folders are days or cameras, and no classes.
        found = load_data(data)
        if task_for(found) is model.task or model.threshold is None or isinstance(data, Data):
            return _without_keeping(found, keep)
    assert not isinstance(data, Data)
    log.info("%s has no labels for it, so %s labels it, in %s.", data, teacher, run.labels)
    labels = ranks.decide(lambda: label_with(model, str(teacher), data, run.labels, keep, force))
    return load_data(labels.path)


def _without_keeping(data: Data, keep: Sequence[str]) -> Data:
    if keep:
        raise DensenasError(
            "--keep chooses the classes that a --teacher labels, and these images have labels "
            "already. Remove it."
        )
    return data
