"""LabelMe: a JSON file for each image, with its shapes in pixels."""

import math
from collections.abc import Iterator
from typing import Any

from densenas.core.errors import DensenasError
from densenas.data.readers.boxes.base import BoxFormat, Labelled, Lines, Outline, stated_size

_IGNORED, _BACKGROUND = "__ignore__", "_background_"
_EMBEDDED = " Only its imageData holds it. Save the images beside their files."


def _points(shape: dict[str, Any]) -> list[object]:
    if shape.get("shape_type") == "circle":  # Its centre, and a point on it.
        (x, y), radius = shape["points"][0], math.dist(*shape["points"])
        return [x - radius, y - radius, x + radius, y + radius]
    return [value for point in shape["points"] for value in point]


def _outlines(shapes: list[dict[str, Any]], place: Lines) -> list[Outline]:
    """Shapes with one label and one `group_id` are the pieces of one object."""
    found: dict[object, Outline] = {}
    for number, shape in enumerate(shapes):
        label, group = str(shape["label"] or ""), shape.get("group_id")
        key = number if group is None else (label, group)
        if key in found:
            found[key] = found[key]._replace(points=[*found[key].points, *_points(shape)])
        elif label != _BACKGROUND:
            is_ignored = label == _IGNORED
            found[key] = Outline(
                label * (not is_ignored), _points(shape), place, number, is_ignored
            )
    return [*found.values()]


class LabelMe(BoxFormat):
    NAME, SUFFIXES, BOX_MARK = "LabelMe", (".json",), '"points"'
    # A file may hold a copy of its image.
    LISTS_IMAGES, MAX_BYTES = False, 64 * 2**20

    @classmethod
    def recognises(cls, content: bytes) -> bool:
        return b'"shapes"' in content and b'"imagePath"' in content

    def read(self) -> Iterator[Labelled]:
        for file in self.files:
            try:
                content = self.json(file)
                outlines = _outlines(content["shapes"], Lines(self.export, file, self.BOX_MARK))
            except DensenasError as error:
                self.give_up(file, error)
            except (LookupError, TypeError, ValueError, AttributeError):
                self.give_up(file, "it has no shapes, or one lacks its label or its points.")
            else:
                advice = _EMBEDDED * bool(content.get("imageData"))
                if image := self.image_of(file, str(content.get("imagePath")), advice):
                    size = stated_size(content.get("imageWidth"), content.get("imageHeight"))
                    yield Labelled(image, file, outlines, size)
