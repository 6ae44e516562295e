"""Labelling from start to finish, in its folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from densenas.core.errors import DensenasError
from densenas.core.sources.pretrained.description import ModelFile
from densenas.core.storage.writing import StrPath
from densenas.data.sets.dataset import Data
from densenas.data.sources import load_data
from densenas.label.few_labels import FewLabels
from densenas.label.folder import LabelFolder, Labels
from densenas.label.frames import Frame, files_in
from densenas.label.new_images import new_to
from densenas.label.picking import MOST_PICKED, FirstPick, LaterPick
from densenas.label.teaching import Teaching
from densenas.train.engine.distributed import Distributed
from densenas.train.teachers.distillation import load_vetted
from densenas.train.teachers.predictor import load_predictor


class Labeller(Protocol):
    """`identity` changes when its labels could."""

    identity: str

    def labels(self, frames: Sequence[Frame], folder: LabelFolder) -> Labels: ...


def label(
    frames: StrPath,
    teacher: StrPath | ModelFile | None = None,
    out: StrPath = "labels",
    *,
    data: StrPath | Data | None = None,
    pick: int | None = None,
    keep: Sequence[str] = (),
    device: str | None = None,
    force: bool = False,
) -> Labels:
    """Label images and videos, or pick some for a person. The same call continues the work.

    Args:
        frames: An image, a video, or a folder of those. Of videos, up to 1,000 frames that differ
            are taken. Without `data`, a late stretch of those is for testing.
        teacher: A model, its file or its run, a checkpoint, or an ONNX file.
        out: The folder to write, with COCO files for a detector and a sheet for a classifier.
        data: Images that have labels already. Only others are labelled, and only with these
            classes. Without a `teacher`, these labels are spread to them.
        pick: Copy so many images for a person to label: typical ones, with further ones drawn at
            random for testing, or else those that `data` says least about.
        keep: The classes to label. By default, all that the teacher has. `vehicle=car+bus` makes
            one class of several.
        device: Where torch works: `cpu`, `cuda` or `cuda:N`. By default a GPU, if there is one.
        force: Set aside other labels that were made in that folder.

    Returns:
        The folder, and how much it holds.

    Raises:
        DensenasError: The teacher cannot be read or finds nothing, or `out` holds something else.
    """
    own, ranks = None if data is None else load_data(data), Distributed.join(device)
    labeller = (
        labeller_for(teacher, own, keep, ranks)
        if pick is None
        else _picker(pick, own, ranks, bool(teacher or keep))
    )
    return ranks.decide(lambda: label_with(labeller, frames, out, own, force))


def labeller_for(
    teacher: StrPath | ModelFile | None, own: Data | None, keep: Sequence[str], ranks: Distributed
) -> Labeller:
    if own is None:
        if teacher is None:
            raise DensenasError(
                "Nothing says how to label these. Give --teacher a model, or --data some labelled "
                "images, or choose the first ones with `densenas label --pick 50`."
            )
        return Teaching(load_predictor(teacher), str(teacher), keep)
    refuse_keeping(keep)
    if teacher is None:
        return FewLabels(own, ranks)
    model = load_vetted(teacher, own, ranks).knowing(own.class_names)
    return Teaching(model, str(teacher), own.class_names, for_testing=False)


def refuse_keeping(keep: Sequence[str]) -> None:
    if keep:
        raise DensenasError(
            "--keep chooses the classes that a --teacher labels, and the labels of --data say "
            "that already. Remove it."
        )


def _picker(count: int, own: Data | None, ranks: Distributed, has_teacher: bool) -> Labeller:
    if has_teacher:
        raise DensenasError(
            "`densenas label --pick` leaves the labels to you. Remove --teacher and --keep."
        )
    if not 1 <= count <= MOST_PICKED:
        raise DensenasError(f"`densenas label --pick` takes a number from 1 to {MOST_PICKED:,}.")
    return FirstPick(count, ranks) if own is None else LaterPick(count, FewLabels(own, ranks))


def label_with(
    labeller: Labeller, source: StrPath, out: StrPath, own: Data | None, force: bool
) -> Labels:
    """`own` has the images that are labelled already."""
    known = own and (own.record().content_fingerprint, own.train.fingerprint)
    asked = f"{labeller.identity} {known}"
    path = Path(source).expanduser().absolute()
    folder = LabelFolder(Path(out), files_in(path), asked)
    with folder.held(force) as finished:
        if finished:
            return finished
        frames = folder.frames()
        frames, notices = new_to(own, frames, path) if own else (frames, [])
        result = labeller.labels(frames, folder) if frames else Labels(path=str(folder.path))
        return folder.finished(result.replace(notices=(*notices, *result.notices)))
