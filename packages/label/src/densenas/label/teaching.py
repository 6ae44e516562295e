"""Labels from a trained model, with its doubts."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from PIL import Image

from densenas.core.errors import DensenasError, log
from densenas.core.progress import Progress
from densenas.data.files.image_files import UnreadableImageError, decode
from densenas.data.readers.reader import class_called, some
from densenas.label.files import Found, LabelledFrame, write_coco, write_sheet
from densenas.label.folder import LabelFolder, Labels
from densenas.label.frames import Frame
from densenas.train.tasks.detection.task import Detected
from densenas.train.teachers.predictor import Predictor

_TRIED_FRAMES, _LEAST_SCORE = 8, 0.15


def _kept_classes(name: str, model: Predictor, keep: Sequence[str]) -> set[str]:
    """As the model spells them. By default, all that it has."""
    found = {wanted: class_called(wanted.strip(), model.class_names) for wanted in keep}
    if unknown := [wanted for wanted, own in found.items() if own is None]:
        raise DensenasError(
            f"{name} has no class {some(unknown)}. It knows {some(model.class_names)}. Check "
            "--keep, or name its classes with --onnx-classes."
        )
    return {*filter(None, found.values())} or {*model.class_names}


def _opened(model: Predictor, frame: Frame) -> Image.Image:
    return decode(Path(frame.path), frame.path, None, model.preprocessing.pixel_range)


def _labelled(model: Predictor, frame: Frame, classes: set[str]) -> LabelledFrame:
    image = _opened(model, frame)
    answer = model.task.answer(model, frame.path, model.outputs_for(image)[0], image.size, 1)
    if isinstance(answer, Detected):
        found = [Found(**dict(box)) for box in answer.boxes if min(box.sides) >= 1]
    else:
        found = [Found(label=k, score=v) for k, v in dict(answer)["probabilities"].items()]
    kept = tuple(each for each in found if each.label in classes)
    return LabelledFrame(frame=frame, size=image.size, found=kept)


def _tried(model: Predictor, frames: Sequence[Frame]) -> Predictor:
    """A doubtful box is a label too, since its score is."""
    images = []
    for frame in frames[:: -(-len(frames) // _TRIED_FRAMES)] if model.detector else ():
        with suppress(UnreadableImageError):
            images.append(_opened(model, frame))
    threshold = model.threshold and min(model.threshold, _LEAST_SCORE)
    return replace(model.tried_on(images), threshold=threshold)


def _taught(
    model: Predictor, frames: Sequence[Frame], classes: set[str], answers: Path
) -> list[LabelledFrame]:
    """Each answer is added to that file as it comes, so that a kill loses next to nothing."""
    # The last line may be cut off.
    lines = answers.read_bytes().split(b"\n")[:-1] if answers.exists() else []
    done = {one.frame: one for one in map(LabelledFrame.model_validate_json, lines)}
    model, due = _tried(model, frames), [frame for frame in frames if frame not in done]
    with answers.open("ab") as stream, Progress("Labelling", len(due), "frames") as bar:
        stream.truncate(sum(len(line) + 1 for line in lines))
        for frame in due:
            try:
                done[frame] = _labelled(model, frame, classes)
                stream.write(done[frame].model_dump_json().encode() + b"\n")
                stream.flush()
            except UnreadableImageError as error:
                log.warning("%s It is left out.", error)
            bar.update()
    return [done[frame] for frame in frames if frame in done]


class Teaching:
    """A labeller that asks a model. `keep` has the classes to label, or none for all."""

    def __init__(self, model: Predictor, name: str, keep: Sequence[str]) -> None:
        self._model, self._name, self._classes = model, name, _kept_classes(name, model, keep)
        self.identity = f"{model.identity} {model.class_names} {sorted(self._classes)}"

    def labels(self, frames: Sequence[Frame], folder: LabelFolder) -> Labels:
        model, finds_boxes = self._model, self._model.threshold is not None
        labelled = _taught(model, frames, self._classes, folder.answers)
        if not any(one.found for one in labelled):
            raise DensenasError(
                f"{self._name} finds nothing to label in {len(labelled):,} frames. Check --keep, "
                "and try it on a frame with `search predict`."
            )
        credit = f"{Path(self._name).name}, whose licence is {model.licence or 'not stated'}"
        (write_coco if finds_boxes else write_sheet)(folder.path, labelled, credit)
        kept = [one for one in labelled if one.found or finds_boxes]
        return folder.summary(kept, len(labelled) - len(kept), credit)
