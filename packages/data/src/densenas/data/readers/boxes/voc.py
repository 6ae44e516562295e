"""Pascal VOC: an XML file for each image, and perhaps a list of names for each split."""

from collections.abc import Iterator
from pathlib import PurePosixPath
from xml.etree import ElementTree

from densenas.core.storage.files import read_text
from densenas.data.readers.boxes.base import BoxFormat, Export, Labelled, Outline, stated_size

_CORNERS = "xmin", "ymin", "xmax", "ymax"
# An image that is in two lists is in the later one's split.
_LISTS = {"default": "train", "trainval": "train", "test": "test", "val": "val", "train": "train"}


def _points(one: ElementTree.Element) -> list[object]:
    if (box := one.find("bndbox")) is not None:
        return [box.findtext(corner) for corner in _CORNERS]
    return [value.text for value in one.iterfind("polygon//*") if value.tag[0] in "xy"]


class Voc(BoxFormat):
    NAME = "Pascal VOC"

    @classmethod
    def label_files(cls, export: Export) -> list[str]:
        return export.holding(".xml", b"<annotation", b"<object")

    def listed_splits(self) -> dict[str, str] | None:
        export, found = self.export, {}
        lists = [name for name in export.with_suffix(".txt") if "imagesets/main/" in name.lower()]
        for stem, split in _LISTS.items():
            for file in (name for name in lists if PurePosixPath(name).stem.lower() == stem):
                for line in filter(
                    None, map(str.strip, read_text(export.root / file).splitlines())
                ):
                    if image := export.image_for(file, line):
                        found[image] = split
        return found if "train" in found.values() else None

    def read(self) -> Iterator[Labelled]:
        for file in self.files:
            try:
                root = ElementTree.parse(self.export.root / file).getroot()
            except (ElementTree.ParseError, ValueError, LookupError) as error:
                self.give_up(file, f"it is not valid XML ({error}).")
                continue
            if root.tag == "annotation" and (
                image := self.image_of(file, root.findtext("filename"))
            ):
                place = self.export.places(file, r"<object[\s>]")
                outlines = [
                    Outline(one.findtext("name") or "", _points(one), place(number))
                    for number, one in enumerate(root.iterfind("object"))
                ]
                size = stated_size(root.findtext("size/width"), root.findtext("size/height"))
                yield Labelled(image, outlines, size)
