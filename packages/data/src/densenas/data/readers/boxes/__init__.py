"""Boxes, as labelling tools export them. Each format is one file behind `BoxFormat`."""

from pathlib import Path

from densenas.data.readers.boxes.base import BoxFormat, Export
from densenas.data.readers.boxes.coco import Coco
from densenas.data.readers.boxes.labelme import LabelMe
from densenas.data.readers.boxes.voc import Voc
from densenas.data.readers.boxes.yolo import Yolo
from densenas.data.readers.reader import Reader
from densenas.data.readers.tree import Folder

# Where a set comes in several, the first is taken.
_FORMATS = Yolo, Coco, Voc, LabelMe
FILE_SUFFIXES = ".json", ".yaml", ".yml"
NAMES = "YOLO, COCO, Pascal VOC or LabelMe"


def boxes_in(root: Folder, reader: Reader) -> BoxFormat | None:
    export = Export(root, reader)
    found = [one for kind in _FORMATS if (one := kind(export, kind.label_files(export))).files]
    return max(found, key=lambda one: one.has_own_layout, default=None)


def boxes_of(file: Path, reader: Reader) -> BoxFormat:
    """A COCO file, or a YOLO set's YAML."""
    if file.suffix.lower() != ".json":
        export = Export(Folder(file.parent), reader)
        return Yolo(export, Yolo.label_files(export), file)
    # COCO's own layout has the images beside the folder of annotations.
    root, name = Folder(folder := file.parent.resolve()), file.name
    if not (root.entries.images or root.children) and "annot" in folder.name.lower():
        root, name = Folder(folder.parent), f"{folder.name}/{name}"
    return Coco(Export(root, reader), [name])
