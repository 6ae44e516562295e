"""COCO: one JSON file for each split, which lists its images and their boxes in pixels."""

from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any

from densenas.core.errors import DensenasError
from densenas.core.storage.files import read_json
from densenas.data.readers.boxes.base import (
    MAX_LABEL_BYTES,
    BoxFormat,
    Export,
    Labelled,
    Outline,
    split_in,
    stated_size,
)
from densenas.data.readers.reader import split_of

_MOST_FILES = 64


def _points(annotation: dict[str, Any]) -> Sequence[object]:
    box, polygons = annotation.get("bbox"), annotation.get("segmentation")
    try:
        if not box and isinstance(polygons, list):
            return [value for polygon in polygons for value in polygon]
        x, y, width, height = map(float, box or ())
    except (TypeError, ValueError):
        return []
    return [x, y, x + max(width, 0), y + max(height, 0)]


class Coco(BoxFormat):
    NAME = "COCO"
    UNLISTED_IS_BACKGROUND = False
    HAS_GROUP_FIELDS = True

    @classmethod
    def label_files(cls, export: Export) -> list[str]:
        names = sorted(export.with_suffix(".json"), key=lambda name: bool(export.image_for(name)))
        marks = b'"images"', b'"file_name"', b'"bbox"'
        found = [name for name in names[:_MOST_FILES] if export.has(name, *marks)]
        # COCO itself has the same images again, with key points.
        return [name for name in found if "instances" in name] or found

    def read(self) -> Iterator[Labelled]:
        for file in self.files:
            try:
                yield from self._read(file, read_json(self.export.root / file, MAX_LABEL_BYTES))
            except (KeyError, TypeError, AttributeError) as error:
                cause = f"it lacks the key {error}" if isinstance(error, KeyError) else error
                raise DensenasError(
                    f"{file} is not in COCO's format: {cause}. Export it again. For LabelMe's "
                    "files, give their folder."
                ) from None

    def _read(self, file: str, content: dict[str, Any]) -> Iterator[Labelled]:
        export, field = self.export, self.export.reader.settings.group_column
        split = split_of(PurePosixPath(file).stem) or split_in(file)
        names = {str(one["id"]): str(one["name"]) for one in content["categories"]}
        self.class_names += names.values()
        if field and not any(field in one for one in content["images"]):
            raise DensenasError(f"The images in {file} have no field '{field}'. Check its name.")
        images: dict[str, Labelled | None] = {}
        for one in content["images"]:
            if not (image := export.image_for(file, str(one["file_name"]))):
                export.problems.append(f"{file}: its image {one['file_name']} is missing.")
            size, group = stated_size(one.get("width"), one.get("height")), one.get(field)
            labelled = Labelled(image or "", [], size, split, "" if group is None else str(group))
            images[str(one["id"])] = labelled if image else None
        place, crowds = export.places(file, '"image_id"'), 0
        for number, one in enumerate(content["annotations"]):
            key, label = str(one["image_id"]), names.get(str(one["category_id"]))
            if key not in images or label is None:
                export.problems.append(f"{place(number)()}: its image or its class is not listed.")
            elif one.get("iscrowd") in (1, "1"):
                crowds += 1
            elif owner := images[key]:
                owner.outlines.append(Outline(label, _points(one), place(number)))
        if crowds:
            export.reader.warnings.append(f"{crowds:,} crowds in {file} are left out, as no box.")
        yield from filter(None, images.values())
