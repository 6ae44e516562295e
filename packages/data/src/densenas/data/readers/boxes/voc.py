"""Pascal VOC: an XML file for each image, and perhaps a list of names for each split."""

import re
from collections.abc import Iterator
from functools import cached_property
from xml.etree import ElementTree

from densenas.core.errors import DensenasError
from densenas.core.storage.files import read_text
from densenas.data.readers.boxes.base import BoxFormat, Labelled, Lines, Outline, stated_size
from densenas.data.readers.boxes.export import folder_of, joined, stem_of

_CORNERS = "xmin", "ymin", "xmax", "ymax"
# An image that is in two lists is in the later one's split.
_LISTS = {"default": "train", "trainval": "train", "test": "test", "val": "val", "train": "train"}


def _points(one: ElementTree.Element) -> list[object]:
    if (box := one.find("bndbox")) is not None:
        return [box.findtext(corner) for corner in _CORNERS]
    return [value.text for value in one.iterfind("polygon//*") if value.tag[0] in "xy"]


class Voc(BoxFormat):
    NAME, SUFFIXES, BOX_MARK = "Pascal VOC", (".xml",), "</object>"
    LISTS_IMAGES, MAX_BYTES = False, 16 * 2**20

    @classmethod
    def recognises(cls, content: bytes) -> bool:
        return b"<object" in content and bool(re.search(rb"<annotation[\s>]", content))

    @cached_property
    def listed_splits(self) -> dict[str, str] | None:
        export, found = self.export, dict[str, str]()
        lists = [name for name in export.with_suffix(".txt") if "imagesets/main/" in name.lower()]
        for stem, split in _LISTS.items():
            for file in (name for name in lists if stem_of(name).lower() == stem):
                labels = joined(folder_of(file), "../../Annotations")
                for line in filter(None, map(str.strip, read_text(export.root / file).split("\n"))):
                    found |= dict.fromkeys(export.images_for(joined(labels, f"{line}.xml")), split)
        return found if "train" in found.values() else None

    def read(self) -> Iterator[Labelled]:
        for file in self.files:
            try:
                root = self.xml(file)
            except DensenasError as error:
                self.give_up(file, error)
                continue
            if root.tag != "annotation":
                self.give_up(file, "it is not in Pascal VOC's format.")
            elif image := self.image_of(file, root.findtext("filename")):
                place = Lines(self.export, file, r"<object[\s>]")
                outlines = [
                    Outline(one.findtext("name") or "", _points(one), place, number)
                    for number, one in enumerate(root.iterfind("object"))
                ]
                size = stated_size(root.findtext("size/width"), root.findtext("size/height"))
                yield Labelled(image, file, outlines, size)
