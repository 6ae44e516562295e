"""CVAT for images: one XML file with every image, and its shapes in pixels."""

import math
import re
from collections.abc import Iterator
from itertools import count
from xml.etree.ElementTree import Element

from densenas.data.readers.boxes.base import (
    BoxFormat,
    Labelled,
    Lines,
    Outline,
    stated_size,
    turned_box,
)
from densenas.data.readers.reader import split_of

_SHAPES = "box", "polygon", "polyline", "ellipse", "mask", "points", "cuboid", "skeleton"


def _points(shape: Element) -> list[float]:
    def values(*names: str) -> list[float]:
        return [float(shape.attrib[name]) for name in names]

    try:
        degrees = float(shape.get("rotation") or 0)
        if shape.tag == "box":
            left, top, right, bottom = values("xtl", "ytl", "xbr", "ybr")
            return turned_box(left, top, right, bottom, degrees)
        if shape.tag == "mask":
            left, top, width, height = values("left", "top", "width", "height")
            return [left, top, left + width, top + height]
        if shape.tag == "ellipse":
            x, y, first, second = values("cx", "cy", "rx", "ry")
            cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
            across, down = (
                math.hypot(first * cos, second * sin),
                math.hypot(first * sin, second * cos),
            )
            return [x - across, y - down, x + across, y + down]
        return [*map(float, re.split("[,;]", shape.attrib["points"]))]
    except (KeyError, ValueError):
        return []


class Cvat(BoxFormat):
    NAME, SUFFIXES, BOX_MARK = "CVAT", (".xml",), " label="

    @classmethod
    def recognises(cls, content: bytes) -> bool:
        has_images = b"<annotations" in content and b"<image " in content
        return has_images and bool(re.search(rb"<(box|polygon|ellipse|mask) ", content))

    def read(self) -> Iterator[Labelled]:
        for file in self.files:
            images = (root := self.xml(file)).findall("image")
            self.class_names += [name.text or "" for name in root.iterfind("meta//label/name")]
            place, numbers = Lines(self.export, file, f"<({'|'.join(_SHAPES)}) "), count()
            found = self.labelled(file, [image.get("name", "") for image in images])
            for image, labelled in zip(images, found, strict=True):
                outlines = [
                    Outline(shape.get("label", ""), _points(shape), place, next(numbers))
                    for shape in image
                    if shape.tag in _SHAPES
                ]
                if labelled:
                    labelled.outlines = outlines
                    labelled.size = stated_size(image.get("width"), image.get("height"))
                    labelled.split = split_of(image.get("subset", "")) or labelled.split
                    yield labelled
