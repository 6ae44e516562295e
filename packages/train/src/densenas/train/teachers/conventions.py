"""How other people's detectors take a frame, and what their outputs mean. Each is one decoder."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import expit, softmax

from densenas.core.graphs.weights import Floats
from densenas.core.ops.detector import NMS_OVERLAP
from densenas.core.sources.model_header import IMAGENET_MEAN, IMAGENET_STD

# A file's outputs for one image, without the batch's axis, and the height and width of its input.
Outputs = Mapping[str, Floats]
Size = tuple[int, int]
# With values up to this, coordinates are shares of the input, or offsets from a cell.
_MOST_SHARE, _MOST_OFFSET = 2.0, 12.0
_BYTES = (1 / 255,) * 3


class Decoded(NamedTuple):
    """Corners in the input's pixels, and scores [box, class], or beside `labels` [box, 1]."""

    corners: Floats
    scores: Floats
    labels: Floats | None = None


@dataclass(frozen=True)
class Convention:
    """`decode` gives None for outputs of another layout. `mean` and `std` are for 0 to 1."""

    name: str
    decode: Callable[[Outputs, Size], Decoded | None]
    placing: Literal["centred", "top left", "stretched"] = "centred"
    nms_overlap: float | None = None
    mean: tuple[float, ...] = (0.0,) * 3
    std: tuple[float, ...] = (1.0,) * 3
    bgr: bool = False


def _only(outputs: Outputs) -> Floats:
    """The one table that a file gives, or else an empty one."""
    first = next(iter(outputs.values()))
    return first if len(outputs) == 1 and first.ndim == 2 else np.zeros((0, 0), np.float32)


def _corners(boxes: Floats) -> Floats:
    """From centres and sizes."""
    return np.hstack([boxes[:, :2] - boxes[:, 2:4] / 2, boxes[:, :2] + boxes[:, 2:4] / 2])


def _in_pixels(shares: Floats, size: Size) -> Floats:
    return _corners(shares) * np.tile(size[::-1], 2).astype(np.float32)


def _cells(size: Size, count: int) -> Floats | None:
    """The column, the row and the stride of each, if that many cells cover the input."""
    levels = []
    for stride in (8, 16, 32, 64):
        rows, columns = np.indices([-(-side // stride) for side in size]).reshape(2, -1)
        levels.append(np.column_stack([columns, rows, np.full(len(rows), stride)]))
        if sum(map(len, levels)) == count:
            return np.vstack(levels).astype(np.float32)
    return None


def _are_shares(values: Floats) -> bool:
    return bool(values.size and values.min() >= -1e-3 and values.max() <= 1.001)


def _with_objectness(outputs: Outputs, size: Size, anchors: int = 1) -> Decoded | None:
    rows = _only(outputs)
    is_laid_out = len(rows) > rows.shape[1] > 5 and _are_shares(rows[:, 4:])
    has_cells = len(rows) % anchors == 0 and _cells(size, len(rows) // anchors) is not None
    if not (is_laid_out and has_cells and rows[:, :2].max() > _MOST_OFFSET):
        return None
    return Decoded(_corners(rows), rows[:, 4:5] * rows[:, 5:])


def _from_cells(outputs: Outputs, size: Size) -> Decoded | None:
    cells = _cells(size, len(rows := _only(outputs)))
    if cells is None or not _are_shares(rows[:, 5:]) or rows[:, :2].max() > _MOST_OFFSET:
        return None
    boxes = np.hstack([rows[:, :2] + cells[:, :2], np.exp(rows[:, 2:4])]) * cells[:, 2:]
    return Decoded(_corners(boxes), rows[:, 4:5] * rows[:, 5:])


def _in_columns(outputs: Outputs, size: Size) -> Decoded | None:
    rows = _only(outputs).T
    if _cells(size, len(rows)) is None or not _are_shares(rows[:, 4:]):
        return None
    return Decoded(_corners(rows), rows[:, 4:])


def _final_rows(outputs: Outputs) -> Floats | None:
    rows = _only(outputs)
    is_final = rows.shape[1] == 6 and _are_shares(rows[:, 4]) and not (rows[:, 5] % 1).any()
    return rows if is_final else None


def _final_corners(outputs: Outputs, size: Size) -> Decoded | None:
    """A file with NMS gives rows of zeros where it finds nothing."""
    if (rows := _final_rows(outputs)) is None or 0 < rows[:, :4].max() <= _MOST_SHARE:
        return None
    return Decoded(rows[:, :4], rows[:, 4:5], rows[:, 5])


def _query_shares(outputs: Outputs, size: Size) -> Decoded | None:
    rows = _only(outputs)
    if not (_are_shares(rows[:, :5]) and rows[:, :4].any() and len(rows) > rows.shape[1] > 4):
        return None
    if _final_rows(outputs) is not None:
        return Decoded(_in_pixels(rows, size), rows[:, 4:5], rows[:, 5])
    return Decoded(_in_pixels(rows, size), rows[:, 4:]) if _are_shares(rows) else None


def _by_name(outputs: Outputs, size: Size) -> Decoded | None:
    if not {"labels", "boxes", "scores"} <= outputs.keys() or outputs["boxes"].shape[1:] != (4,):
        return None
    return Decoded(outputs["boxes"], outputs["scores"].reshape(-1, 1), outputs["labels"].ravel())


def _queries(outputs: Outputs, size: Size) -> Iterator[tuple[Floats, Floats, bool]]:
    """Corners and logits, and whether the last of those is the background's, as most then are."""
    first, second = [*outputs.values(), np.zeros(0, np.float32)][:2]
    for boxes, logits in ((first, second), (second, first)):
        is_pair = logits.ndim == 2 and boxes.shape == (len(logits), 4)
        if is_pair and _are_shares(boxes) and not _are_shares(logits):
            is_background = logits.argmax(1) == np.size(logits, 1) - 1
            yield _in_pixels(boxes, size), logits, np.median(logits[:, -1] * is_background) > 0


def _by_softmax(outputs: Outputs, size: Size) -> Decoded | None:
    found = (Decoded(c, softmax(z, 1)[:, :-1]) for c, z, last in _queries(outputs, size) if last)
    return next(found, None)


def _by_sigmoid(outputs: Outputs, size: Size) -> Decoded | None:
    return next((Decoded(c, expit(z)) for c, z, last in _queries(outputs, size) if not last), None)


CONVENTIONS = (
    Convention("YOLOv5", partial(_with_objectness, anchors=3), nms_overlap=NMS_OVERLAP),
    Convention("YOLOv6", _with_objectness, nms_overlap=NMS_OVERLAP),
    Convention("YOLOv8 to YOLO12", _in_columns, nms_overlap=0.7),  # Ultralytics' own default.
    Convention("a YOLO with final boxes", _final_corners),
    Convention("YOLOX", _from_cells, "top left", NMS_OVERLAP, std=_BYTES, bgr=True),
    Convention("a decoded YOLOX", _with_objectness, "top left", NMS_OVERLAP, std=_BYTES, bgr=True),
    Convention("Ultralytics' RT-DETR", _query_shares, "stretched"),
    Convention("RT-DETR or D-FINE", _by_name, "stretched"),
    Convention("DETR", _by_softmax, "stretched", mean=IMAGENET_MEAN, std=IMAGENET_STD),
    Convention("RF-DETR", _by_sigmoid, "stretched", mean=IMAGENET_MEAN, std=IMAGENET_STD),
    Convention("transformers' RT-DETR", _by_sigmoid, "stretched"),
)

# In the order of COCO's 91 numbers from 1 on. Eleven of those were never used.
_COCO = (
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,,"
    "stop sign,parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,,"
    "backpack,umbrella,,,handbag,tie,suitcase,frisbee,skis,snowboard,sports ball,kite,"
    "baseball bat,baseball glove,skateboard,surfboard,tennis racket,bottle,,wine glass,cup,fork,"
    "knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,chair,"
    "couch,potted plant,bed,,dining table,,,toilet,,tv,laptop,mouse,remote,keyboard,cell phone,"
    "microwave,oven,toaster,sink,refrigerator,,book,clock,vase,scissors,teddy bear,hair drier,"
    "toothbrush"
)
# By their count.
COCO_NAMES = {
    80: tuple(filter(None, _COCO.split(","))),
    91: tuple(name or f"unused {n}" for n, name in enumerate(["", *_COCO.split(",")])),
}
