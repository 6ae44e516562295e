"""LabelMe: a JSON file for each image, with its shapes in pixels."""

import math
from collections.abc import Iterator
from typing import Any

from densenas.core.errors import DensenasError
from densenas.core.storage.files import read_json
from densenas.data.readers.boxes.base import BoxFormat, Export, Labelled, Outline, stated_size


def _points(shape: dict[str, Any]) -> list[object]:
    if shape.get("shape_type") == "circle":  # Its centre, and a point on it.
        (x, y), radius = shape["points"][0], math.dist(*shape["points"])
        return [x - radius, y - radius, x + radius, y + radius]
    return [value for point in shape["points"] for value in point]


class LabelMe(BoxFormat):
    NAME = "LabelMe"

    @classmethod
    def label_files(cls, export: Export) -> list[str]:
        return export.holding(".json", b'"shapes"', b'"imagePath"')

    def read(self) -> Iterator[Labelled]:
        for file in self.files:
            place = self.export.places(file, '"points"')
            try:
                if "shapes" not in (content := read_json(self.export.root / file)):
                    continue
                outlines = [
                    Outline(str(shape["label"] or ""), _points(shape), place(number))
                    for number, shape in enumerate(content["shapes"])
                ]
            except DensenasError as error:
                self.give_up(file, error)
            except (LookupError, TypeError, ValueError, AttributeError):
                self.give_up(file, "a shape lacks its label or its points.")
            else:
                if image := self.image_of(file, str(content.get("imagePath"))):
                    size = stated_size(content.get("imageWidth"), content.get("imageHeight"))
                    yield Labelled(image, outlines, size)
