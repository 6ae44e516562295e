"""Labels from a trained model, with its doubts."""

import shlex
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from densenas.core.errors import DensenasError, log
from densenas.core.progress import Progress
from densenas.data.files.image_files import UnreadableImageError, decode
from densenas.data.readers.reader import class_called, some
from densenas.label.files import Found, LabelledFrame, write_coco, write_sheet
from densenas.label.folder import LabelFolder, Labels
from densenas.label.frames import Frame
from densenas.label.splitting import split_by_time
from densenas.train.tasks.detection.task import Detected
from densenas.train.teachers.onnx_detector import without_duplicates
from densenas.train.teachers.predictor import Predictor

_TRIED_FRAMES, _LEAST_SCORE = 8, 0.15


def renames(keep: Sequence[str]) -> bool:
    """Whether the labels will have other classes than the teacher."""
    return any("=" in each[1:] for each in keep)


def _kept_classes(name: str, model: Predictor, keep: Sequence[str]) -> dict[str, str]:
    """From each of the model's classes that is kept to its label. By default, all are kept."""
    kept = {}
    for wanted in map(str.strip, keep):
        is_merged = renames([wanted]) and not class_called(wanted, model.class_names)
        label, _, parts = wanted.partition("=") if is_merged else ("", "", wanted)
        for part in map(str.strip, parts.split("+") if is_merged else [parts]):
            if (own := class_called(part, model.class_names)) is None:
                raise DensenasError(
                    f"{name} has no class {some([part])}. It knows {some(model.class_names)}. "
                    "Check --keep, or name its classes with --onnx-classes."
                )
            kept[own] = label.strip() or own
    return kept or {each: each for each in model.class_names}


def _kept(one: LabelledFrame, classes: dict[str, str]) -> LabelledFrame:
    """Of boxes that overlap and now have one class, only the surest stays."""
    found = [each.replace(label=classes[each.label]) for each in one.found if each.label in classes]
    labels = [*dict.fromkeys(classes.values())]
    if len(labels) < len(classes) and len(found) > 1:
        rows = [[*(f.xyxy or ()), f.score, labels.index(f.label), n] for n, f in enumerate(found)]
        found = [found[int(row[-1])] for row in without_duplicates(np.array(rows, np.float32))]
    return one.replace(found=found)


def _opened(model: Predictor, frame: Frame) -> Image.Image:
    return decode(Path(frame.path), frame.path, None, model.preprocessing.pixel_range)


def _labelled(model: Predictor, frame: Frame) -> LabelledFrame:
    image = _opened(model, frame)
    answer = model.task.answer(model, frame.path, model.outputs_for(image)[0], image.size, 1)
    if isinstance(answer, Detected):
        found = [Found(**dict(box)) for box in answer.boxes if min(box.sides) >= 1]
    else:
        found = [Found(label=k, score=v) for k, v in dict(answer)["probabilities"].items()]
    return LabelledFrame(frame=frame, size=image.size, found=tuple(found))


def _tried(model: Predictor, frames: Sequence[Frame]) -> Predictor:
    """A doubtful box is a label too, since its score is."""
    images = []
    for frame in frames[:: -(-len(frames) // _TRIED_FRAMES)] if model.detector else ():
        with suppress(UnreadableImageError):
            images.append(_opened(model, frame))
    threshold = model.threshold and min(model.threshold, _LEAST_SCORE)
    return replace(model.tried_on(images), threshold=threshold)


def _taught(model: Predictor, frames: Sequence[Frame], answers: Path) -> list[LabelledFrame]:
    """Each answer is added to that file as it comes, so that a kill loses next to nothing."""
    # The last line may be cut off.
    lines = answers.read_bytes().split(b"\n")[:-1] if answers.exists() else []
    done = {one.frame: one for one in map(LabelledFrame.model_validate_json, lines)}
    model, due = _tried(model, frames), [frame for frame in frames if frame not in done]
    with answers.open("ab") as stream, Progress("Labelling", len(due), "frames") as bar:
        stream.truncate(sum(len(line) + 1 for line in lines))
        for frame in due:
            try:
                done[frame] = _labelled(model, frame)
                stream.write(done[frame].model_dump_json().encode() + b"\n")
                stream.flush()
            except UnreadableImageError as error:
                log.warning("%s It is left out.", error)
            bar.update()
    return [done[frame] for frame in frames if frame in done]


class Teaching:
    """A labeller that asks a model. `keep` has the classes to label, or none for all.

    It refuses if the model is sure of fewer labels than `fewest_sure`.
    """

    def __init__(
        self,
        model: Predictor,
        name: str,
        keep: Sequence[str],
        for_testing: bool = True,
        fewest_sure: int = 0,
    ) -> None:
        self._model, self._name, self._classes = model, name, _kept_classes(name, model, keep)
        self._for_testing, self._fewest_sure = for_testing, fewest_sure
        self.identity = f"{model.identity} {model.class_names} {sorted(self._classes.items())}"

    def labels(self, frames: Sequence[Frame], folder: LabelFolder) -> Labels:
        model, finds_boxes = self._model, self._model.threshold is not None
        self._check_enough(answers := _taught(model, frames, folder.answers))
        labelled = (_kept(one, self._classes) for one in answers)
        kept = [one for one in labelled if one.found or finds_boxes]
        left_out, kept = (
            len(answers) - len(kept),
            split_by_time(kept) if self._for_testing else kept,
        )
        credit = f"{Path(self._name).name}, whose licence is {model.licence or 'not stated'}"
        (write_coco if finds_boxes else write_sheet)(folder.path, kept, credit)
        return folder.summary(kept, left_out, credit)

    def _check_enough(self, answers: Sequence[LabelledFrame]) -> None:
        """Seen from an unusual side, a car may well be a phone to a teacher."""
        found = [each for one in answers for each in one.found]
        sure = Counter(each.label for each in found if each.is_sure)
        count = sum(sure.pop(name, 0) for name in self._classes)
        if count >= self._fewest_sure and any(each.label in self._classes for each in found):
            return
        others, first = [name for name, _ in sure.most_common(3)], next(iter(self._classes))
        merged = shlex.quote(f"{self._classes[first]}={'+'.join([first, *others])}")
        instead = (
            f"It is most often sure of {some(others)}. If those are your objects, make one class "
            f"of them, as in --keep {merged}."
        )
        raise DensenasError(
            f"{self._name} finds too little to label in {len(answers):,} frames: it is sure of "
            f"{count} labels of the wanted classes. Look at `search predict --draw`, and give "
            f"more frames or another teacher. {instead * bool(others)}".strip()
        )
