"""Someone else's detector, as an ONNX file that gives rows of boxes as ours do."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from densenas.core.errors import DensenasError, log
from densenas.core.graphs.weights import Floats
from densenas.core.ops.detector import MOST_BOXES, NMS_OVERLAP, ROW_VALUES
from densenas.core.resize import opencv, resize
from densenas.core.sources.pretrained.class_names import listed_names
from densenas.core.sources.pretrained.description import ModelFile
from densenas.data.readers.reader import some
from densenas.data.sets.boxes import overlaps
from densenas.train.teachers.conventions import (
    COCO_NAMES,
    CONVENTIONS,
    Convention,
    Decoded,
    Outputs,
)

_TYPES = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(int64)": np.int64,
    "tensor(int32)": np.int32,
}
_USUAL_SIZE, _GREY_LEVEL = (640, 640), 114
_LEAST_SCORE, _MOST_CANDIDATES = 0.01, 3000
# A convention works if the scores of the boxes that follow a mirror lead the others' by this much.
_TRIED_FRAMES, _SURE_SCORE, _LEAST_EVIDENCE = 8, 0.3, 0.5


@dataclass(frozen=True)
class OnnxDetector:
    """`conventions` are those that its outputs fit. It is read by the first."""

    file: ModelFile
    session: Any
    size: tuple[int, int]
    conventions: tuple[Convention, ...] = CONVENTIONS
    class_names: tuple[str, ...] = ()

    def _outputs(self, pixels: Floats) -> Outputs:
        """A second input takes the size that the boxes are measured in, or a mask of pixels."""
        first, *others = self.session.get_inputs()
        count = first.shape[0] if isinstance(first.shape[0], int) else 1
        feeds = {first.name: pixels.transpose(2, 0, 1).astype(_TYPES[first.type])}
        for other in others:
            sides = zip(other.shape[1:], self.size, strict=False)
            mask = np.ones([own if isinstance(own, int) else side for own, side in sides])
            values = np.array(self.size[::-1]) if len(other.shape) == 2 else mask
            feeds[other.name] = values.astype(_TYPES[other.type])
        try:
            found = self.session.run(None, {k: np.stack([v] * count) for k, v in feeds.items()})
        except Exception as error:  # ONNX Runtime's errors share no narrower base class.
            raise DensenasError(
                f"{self.file} fails on images of {self.size[0]}x{self.size[1]} pixels. Check "
                f"--onnx-size. ONNX Runtime says: {error}"
            ) from None
        pairs = zip(self.session.get_outputs(), found, strict=True)
        return {
            o.name: np.asarray(v[0], np.float32) for o, v in pairs if np.ndim(v) and len(v) == count
        }

    def _decoded(self, frame: Image.Image, way: Convention) -> Decoded | None:
        """With corners as shares of the frame."""
        room, own = np.array(self.size), np.array(frame.size[::-1])
        shown = room if way.placing == "stretched" else np.rint(own * min(room / own)).clip(1)
        (height, width), spare = shown.astype(int), (room - shown).astype(int)
        top, left = spare // 2 * (way.placing == "centred")
        pixels = np.full((*self.size, 3), _GREY_LEVEL, np.float32)
        rgb = np.asarray(frame.convert("RGB"))
        pixels[top : top + height, left : left + width] = resize(
            rgb, (height, width), "opencv-linear"
        )
        pixels -= 255 * np.array(self.file.mean or way.mean, np.float32)
        pixels /= 255 * np.array(self.file.std or way.std, np.float32)
        outputs = self._outputs(pixels[..., ::-1] if way.bgr or self.file.bgr else pixels)
        if not outputs or (found := way.decode(outputs, self.size)) is None:
            return None
        corners = (found.corners - [left, top] * 2) / ([width, height] * 2)
        return found._replace(corners=corners.clip(0, 1))

    def _rows(self, frame: Image.Image, way: Convention) -> Floats:
        if (found := self._decoded(frame, way)) is None:
            raise DensenasError(
                f"{self.file} was taken for {way.name}, but on one frame its outputs do not fit "
                "that. Check --onnx-mean and --onnx-std, or export it again."
            )
        labels = found.scores.argmax(1) if found.labels is None else found.labels
        rows = np.column_stack([found.corners, found.scores.max(1), labels]).astype(np.float32)
        rows = rows[(rows[:, 4] >= _LEAST_SCORE) & (rows[:, 2:4] > rows[:, :2]).all(1)]
        rows = rows[np.argsort(-rows[:, 4], kind="stable")[:_MOST_CANDIDATES]]
        if rows[:, 5].max(initial=0) >= len(self.class_names):
            raise DensenasError(
                f"{self.file} has more than {len(self.class_names)} classes. Name them all with "
                "--onnx-classes."
            )
        return without_duplicates(rows, way.nms_overlap) if way.nms_overlap else rows

    def rows(self, frame: Image.Image) -> Floats:
        """As `pick_boxes` gives them."""
        found = self._rows(frame, self.conventions[0])[:MOST_BOXES]
        return np.vstack([found, np.zeros((MOST_BOXES - len(found), ROW_VALUES), np.float32)])

    def _evidence(self, frames: Sequence[Image.Image], way: Convention) -> float:
        """A wrong reading finds nothing, or boxes that do not follow when a frame is mirrored."""
        total = 0.0
        for frame in frames:
            try:
                both = [self._rows(each, way) for each in (frame, ImageOps.mirror(frame))]
            except DensenasError:
                return 0.0
            ours, theirs = (rows[rows[:, 4] >= _SURE_SCORE] for rows in both)
            again = overlaps(ours[:, :4], mirrored(theirs)[:, :4]) > NMS_OVERLAP
            follows = (again & (ours[:, 5:] == theirs[:, 5])).any(1)
            total += float(ours[:, 4] @ np.where(follows, 1, -1))
        return total

    def tried_on(self, frames: Iterable[Image.Image]) -> "OnnxDetector":
        """With only the convention that works best, where several fit its outputs."""
        if len(self.conventions) == 1:
            return self
        some_frames = [*islice(frames, _TRIED_FRAMES)]
        evidence = {way: self._evidence(some_frames, way) for way in self.conventions}
        if evidence[best := max(evidence, key=evidence.__getitem__)] < _LEAST_EVIDENCE:
            raise DensenasError(
                f"{self.file} may be any of {some(way.name for way in evidence)}, and read as none "
                f"of them does it find anything in {len(some_frames)} of these frames. Give frames "
                "that show its classes, or check --onnx-mean, --onnx-std and --onnx-bgr."
            )
        log.info("%s is read as %s, which works best on these frames.", self.file, best.name)
        return replace(self, conventions=(best,))


def mirrored(rows: Floats) -> Floats:
    """From left to right."""
    return np.column_stack([1 - rows[:, 2], rows[:, 1], 1 - rows[:, 0], rows[:, 3:]])


def without_duplicates(rows: Floats, overlap: float = NMS_OVERLAP) -> Floats:
    """Non-maximum suppression, within each class."""
    boxes = np.hstack([rows[:, :2], rows[:, 2:4] - rows[:, :2]]).tolist()
    scores, labels = rows[:, 4].tolist(), rows[:, 5].astype(int).tolist()
    kept = opencv().dnn.NMSBoxesBatched(boxes, scores, labels, 0, overlap)
    return rows.take(np.sort(np.array(kept, int).ravel()), 0)


def gives_boxes(session: Any) -> bool:
    """Whether it has a table for each image, and no output that could be a classifier's."""
    shapes = [[side for side in output.shape[1:] if side != 1] for output in session.get_outputs()]
    names = {output.name for output in session.get_outputs()}
    has_tables = any(len(shape) == 2 for shape in shapes)
    return has_tables and ("boxes" in names or all(len(shape) > 1 for shape in shapes))


def _class_names(file: ModelFile, stored: dict[str, str], count: int | None) -> tuple[str, ...]:
    """A file whose rows hold their classes does not show how many there are."""
    listed = [file.classes] if file.classes else listed_names(stored, fewest=1)
    if names := next((each for each in listed if count in (None, len(each))), None):
        return names
    if listed:
        raise DensenasError(
            f"{file} has {count} outputs for classes, and {len(listed[0])} names. Check "
            "--onnx-classes, and that it finds plain boxes, without masks, poses or angles."
        )
    if (coco := COCO_NAMES.get(count or 80)) is None:
        return tuple(map(str, range(count or 0)))
    log.info("%s names no classes. It is taken to have COCO's, or give --onnx-classes.", file)
    return coco


def read_detector(file: ModelFile, session: Any) -> OnnxDetector:
    """Raises `DensenasError` if its layout is unknown."""
    stored, inputs = session.get_modelmeta().custom_metadata_map, session.get_inputs()
    dims, fitting = inputs[0].shape, dict[Convention, Decoded]()
    is_fixed = len(dims) == 4 and all(isinstance(side, int) for side in dims[2:])
    stated = file.replace(classes=None).completed(stored, 3, 0).input_size
    found = OnnxDetector(file, session, tuple(dims[2:]) if is_fixed else stated or _USUAL_SIZE)
    if len(dims) == 4 and dims[1] == 3 and all(each.type in _TYPES for each in inputs):
        noise = np.random.default_rng(0).random((*found.size, 3), np.float32)
        outputs = found._outputs(noise)
        decoded = {way: outputs and way.decode(outputs, found.size) for way in CONVENTIONS}
        fitting = {way: each for way, each in decoded.items() if each}
    if not fitting:
        shapes = some(f"{each.name} {each.shape}" for each in session.get_outputs())
        raise DensenasError(
            f"{file} has an unknown layout, with the outputs {shapes}. Detectors are read in the "
            "layouts of Ultralytics, YOLOX and the DETR family. For another one, write its boxes "
            "to a COCO file with their scores, and give that as --data."
        )
    first = next(iter(fitting.values()))
    names = _class_names(file, stored, first.scores.shape[1] if first.labels is None else None)
    return replace(found, conventions=tuple(fitting), class_names=names)
