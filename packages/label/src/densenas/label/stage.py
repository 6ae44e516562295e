"""Labelling from start to finish, in its folder."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from densenas.core.errors import DensenasError
from densenas.core.sources.pretrained.description import ModelFile
from densenas.core.storage.writing import StrPath
from densenas.label.files import LabelledFrame, write_coco, write_sheet
from densenas.label.folder import LabelFolder, Labels
from densenas.label.frames import files_in
from densenas.label.teaching import kept_classes, taught
from densenas.train.teachers.predictor import Predictor, load_predictor


def label(
    frames: StrPath,
    teacher: StrPath | ModelFile,
    out: StrPath = "labels",
    *,
    keep: Sequence[str] = (),
    force: bool = False,
) -> Labels:
    """Let a model label images and videos. The same call continues after an interruption.

    Args:
        frames: An image, a video, or a folder of those. Of videos, up to 1,000 frames that differ
            are taken, and the last of those become test images.
        teacher: A model, its file or its run, a checkpoint, or an ONNX file.
        out: The folder to write, with COCO files for a detector and a sheet for a classifier.
        keep: The classes to label. By default, all that the teacher has.
        force: Set aside other labels that were made in that folder.

    Returns:
        The folder, and how much it holds.

    Raises:
        DensenasError: The teacher cannot be read or finds nothing, or `out` holds something else.
    """
    return label_with(load_predictor(teacher), str(teacher), frames, out, keep, force)


def label_with(
    model: Predictor,
    name: str,
    frames: StrPath,
    out: StrPath,
    keep: Sequence[str],
    force: bool,
    for_testing: bool = True,
) -> Labels:
    """As `label`, for a teacher that is loaded."""
    classes = kept_classes(name, model, keep)
    asked = f"{model.identity} {model.class_names} {sorted(classes)} {for_testing}"
    folder = LabelFolder(Path(out), files_in(Path(frames).expanduser()), asked)
    with folder.held(force) as finished:
        if finished:
            return finished
        labelled = taught(model, folder.frames(for_testing), classes, folder.answers)
        if not any(one.found for one in labelled):
            raise DensenasError(
                f"{name} finds nothing to label in {len(labelled):,} frames of {frames}. Check "
                "--keep, and try it on a frame with `search predict`."
            )
        teacher = f"{Path(name).name}, whose licence is {model.licence or 'not stated'}"
        (write_sheet if model.threshold is None else write_coco)(folder.path, labelled, teacher)
        kept = [one for one in labelled if one.found or model.threshold is not None]
        return folder.finished(summary(folder, kept, len(labelled) - len(kept), teacher))


def summary(
    folder: LabelFolder, frames: Sequence[LabelledFrame], left_out: int, teacher: str
) -> Labels:
    return Labels(
        path=str(folder.path),
        teacher=teacher,
        images=len(frames),
        test_images=sum(one.frame.split == "test" for one in frames),
        counts=dict(Counter(each.label for one in frames for each in one.found).most_common()),
        left_out=left_out,
    )
