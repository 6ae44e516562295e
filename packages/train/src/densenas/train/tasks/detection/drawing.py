"""Boxes drawn on images: a detector's answers, and its worst mistakes for a report."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from densenas.core.networks.model import Model
from densenas.core.storage.records import Document, Record
from densenas.data.files.image_files import as_jpeg
from densenas.data.sets.boxes import overlaps
from densenas.data.sets.images import Images
from densenas.train.tasks.detection.matching import FALSE, LEAST_OVERLAP, Detections

BLUE, ORANGE = "#2f8fff", "#ff7a1a"
_SHOWN, _OF_ONE_IMAGE, _PICTURE_PX = 12, 2, 240
# A picture shows this many times its box's longer side, and at least this share of the frame.
_CONTEXT, _LEAST_SHARE = 2.5, 0.2


def draw_boxes(
    image: Image.Image,
    boxes: Iterable[tuple[Sequence[float], str]],
    colour: str = ORANGE,
    thickness: int | None = None,
) -> None:
    """Each has its corners in pixels, and a caption."""
    pen, thickness = ImageDraw.Draw(image), thickness or max(2, max(image.size) // 400)
    font = ImageFont.load_default(6 * thickness)
    for (left, top, right, bottom), caption in boxes:
        pen.rectangle((left, top, right, bottom), None, colour, thickness)
        if caption:
            corner = left + 2 * thickness, top + thickness
            pen.text(corner, caption, "white", font, stroke_width=1, stroke_fill="black")


class BoxMistake(Record):
    """`thumbnail` is a JPEG in Base64. A miss has the `score` of the best box that lay on it."""

    image: str
    label: str
    score: float
    thumbnail: str


class BoxMistakes(Document):
    FORMAT: ClassVar[str] = "densenas-box-mistakes"

    misses: tuple[BoxMistake, ...]
    false_finds: tuple[BoxMistake, ...]


# How bad it is, the image's number among the detections, the class, the score and the corners.
_Case = tuple[tuple[float, ...], int, int, float, Sequence[float]]


def _shown(
    case: _Case, own_colour: str, found: Detections, images: Images, model: Model
) -> BoxMistake:
    _, number, label, score, corners = case
    index = images.indices[found.positions[number]]
    frame = images.store.open(index, None, model.preprocessing.pixel_range).convert("RGB")
    size = np.array(frame.size)
    low, high = np.reshape(corners, (2, 2)) * size
    sides = np.minimum(max(_CONTEXT * (high - low).max(), _LEAST_SHARE * size.max()), size)
    start = ((low + high - sides) / 2).clip(0, size - sides)
    zoom = _PICTURE_PX / sides.max()
    width, height = np.maximum(zoom * sides, 1).astype(int).tolist()
    picture = frame.resize((width, height), box=(*start, *np.minimum(start + sides, size)))
    rows = found.found[number]
    layers = (
        (found.truth[number][:, 1:], BLUE, 1),
        (rows[rows[:, 4] >= found.threshold, :4], ORANGE, 1),
        (np.array(corners), own_colour, 3),
    )
    for boxes, colour, thickness in layers:
        placed = ((boxes.reshape(-1, 2, 2) * size - start) * zoom).reshape(-1, 4)
        draw_boxes(picture, ((each, "") for each in placed.tolist()), colour, thickness)
    name, title = model.class_names[label], images.store.title(index)
    return BoxMistake(image=title, label=name, score=score, thumbnail=as_jpeg(picture))


def find_box_mistakes(found: Detections, images: Images, model: Model) -> BoxMistakes:
    """The boxes that it saw least of, the largest first, and the surest of its false ones."""
    misses: list[_Case] = []
    false_finds: list[_Case] = []
    for n, (rows, truth, taken) in enumerate(
        zip(found.found, found.truth, found.taken, strict=True)
    ):
        sure = rows[:, 4] >= found.threshold
        on_top = (overlaps(truth[:, 1:], rows[:, :4]) >= LEAST_OVERLAP) & (
            truth[:, :1] == rows[:, 5]
        )
        scores, areas = (on_top * rows[:, 4]).max(1), (truth[:, 3:] - truth[:, 1:3]).prod(1)
        missed: list[_Case] = [
            (
                (round(scores[i], 1), -areas[i]),
                n,
                int(truth[i, 0]),
                scores[i],
                truth[i, 1:].tolist(),
            )
            for i in np.setdiff1d(np.arange(len(truth)), taken[sure])
        ]
        misses += sorted(missed)[:_OF_ONE_IMAGE]
        wrong = rows[sure & (taken == FALSE)][:_OF_ONE_IMAGE]
        false_finds += [((-row[4],), n, int(row[5]), row[4], row[:4].tolist()) for row in wrong]
    worst = (
        [_shown(c, colour, found, images, model) for c in sorted(cases)[:_SHOWN]]
        for cases, colour in ((misses, BLUE), (false_finds, ORANGE))
    )
    return BoxMistakes(misses=next(worst), false_finds=next(worst))
