"""COCO: JSON files that list images, and their boxes in pixels."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from densenas.core.errors import DensenasError
from densenas.data.readers.boxes.base import (
    BoxFormat,
    Labelled,
    Lines,
    Outline,
    stated_size,
    turned_box,
)

# COCO itself has the same images again, for its other tasks.
_OTHER_TASK = re.compile(r"(person_keypoints|stuff|panoptic)_(?=[^/]*$)")
_TELLING_BOXES = 10


def _trimmed(one: dict[str, Any]) -> dict[str, Any]:
    """Outlines take most of the memory, and a box makes them needless."""
    if one.get("bbox"):
        one.pop("segmentation", None)
    return one


def _points(annotation: dict[str, Any]) -> Sequence[object]:
    box, polygons = annotation.get("bbox"), annotation.get("segmentation")
    try:
        if not box and isinstance(polygons, list):
            return [value for polygon in polygons for value in polygon]
        x, y, width, height = map(float, box or ())
        # CVAT gives a box as it was before it was turned.
        degrees = float((annotation.get("attributes") or {}).get("rotation") or 0)
    except (TypeError, ValueError, AttributeError):
        return []
    return turned_box(x, y, x + max(width, 0), y + max(height, 0), degrees)


def _is_crowd(annotation: dict[str, Any]) -> bool:
    """CVAT, which adds `occluded`, marks every object that was painted with its brush as one."""
    is_marked = annotation.get("iscrowd") in (1, "1")
    return is_marked and "occluded" not in (annotation.get("attributes") or ())


def _score(annotation: dict[str, Any], place: Lines, number: int) -> float | None:
    score = annotation.get("score")
    if score is not None and not (isinstance(score, int | float) and 0 <= score <= 1):
        raise DensenasError(f"{place(number)}: its score is not from 0 to 1. Correct or remove it.")
    return score


def _teacher(info: object, found: list[Labelled]) -> str | None:
    """Some labelling tools give every box a score of 1."""
    scores = {each.score for one in found for each in one.outlines}
    named = info.get("teacher") if isinstance(info, dict) else None
    if scores <= {None, 1} and (scores or not named):
        return None
    return str(named or "another model")


def _refuse_other_meanings(file: str, found: list[Labelled]) -> None:
    outlines = [(each, one.size) for one in found for each in one.outlines]
    if outlines and all(each.is_crowd for each, _ in outlines) and len(found) > 1:
        raise DensenasError(
            f"Every box in {file} has iscrowd set to 1. They may be crowds, or single objects that "
            "were painted. Set it to 0 for those that are objects."
        )
    boxes = [(*o.points, *size) for o, size in outlines if size and len(o.points) == 4]
    # With corners in `bbox`, what was read as the far corner is the sum of the two.
    if (
        len(boxes) >= _TELLING_BOXES
        and all(2 * x < r <= x + w and 2 * y < b <= y + h for x, y, r, b, w, h in boxes)
        and any(r > 1.05 * w or b > 1.05 * h for _, _, r, b, w, h in boxes)
    ):
        raise DensenasError(
            f"The boxes in {file} reach beyond their images as x, y, width and height, which is "
            "COCO's meaning. They would fit as two corners. Convert them to COCO's."
        )


class Coco(BoxFormat):
    NAME, SUFFIXES, BOX_MARK = "COCO", (".json",), '"image_id"'
    HAS_GROUP_FIELDS = True

    @classmethod
    def recognises(cls, content: bytes) -> bool:
        if not (b'"images"' in content and b'"file_name"' in content):
            return False
        has_boxes = b'"bbox"' in content or b'"segmentation"' in content
        return has_boxes or content.count(b"{") != content.count(b"}")  # It may be cut off.

    def take_unrecognised(self, files: Sequence[str]) -> None:
        """One of good parts has no box. One that is cut off is refused: it may list any image."""
        twins = {file: _OTHER_TASK.sub("instances_", file) for file in self.files}
        own = [file for file, twin in twins.items() if twin == file or twin not in twins]
        for file in files:
            content = self.json(file)
            if isinstance(content, dict) and content.get("annotations") == []:
                own += [file] * ("images" in content)
        self.files = sorted(own)

    def read(self) -> Iterator[Labelled]:
        for file in self.files:
            try:
                found = self._read(file, self.json(file, _trimmed))
                _refuse_other_meanings(file, found)
            except (KeyError, TypeError, AttributeError) as error:
                cause = f"it lacks the key {error}" if isinstance(error, KeyError) else error
                raise DensenasError(
                    f"{file} is not in COCO's format: {cause}. Export it again. For LabelMe's "
                    "files, give their folder."
                ) from None
            yield from found

    def _images(self, file: str, content: dict[str, Any]) -> dict[str, Labelled | None]:
        field, listed = self.export.reader.settings.group_column, content["images"]
        if field and not any(field in one for one in listed):
            raise DensenasError(f"The images in {file} have no field '{field}'. Check its name.")
        info, images = content.get("info"), dict[str, Labelled | None]()
        # It states the stored size of a photo that it showed upright.
        is_upright = isinstance(info, dict) and info.get("contributor") == "Label Studio"
        found = self.labelled(file, [str(one["file_name"]) for one in listed])
        for one, labelled in zip(listed, found, strict=True):
            if images.setdefault(str(one["id"]), labelled) != labelled:
                raise DensenasError(f"Two images in {file} have the id {one['id']}. Change one.")
            if labelled:
                labelled.size = stated_size(one.get("width"), one.get("height"))
                labelled.group = "" if one.get(field) is None else str(one[field])
                labelled.is_upright = is_upright
        return images

    def _read(self, file: str, content: dict[str, Any]) -> list[Labelled]:
        names: dict[str, str] = {}
        for one in content["categories"]:
            if names.setdefault(str(one["id"]), str(one["name"])) != str(one["name"]):
                raise DensenasError(f"Two classes in {file} have the id {one['id']}. Change one.")
        self.class_names += names.values()
        images, place = self._images(file, content), Lines(self.export, file, self.BOX_MARK)
        for number, one in enumerate(content["annotations"]):
            key, label = str(one["image_id"]), names.get(str(one["category_id"]), "")
            if key not in images:
                self.export.problems.append(f"{place(number)}: its image is not listed.")
            elif owner := images[key]:
                is_crowd = bool(label) and _is_crowd(one)
                score = None if self.export.reader.as_released else _score(one, place, number)
                owner.outlines.append(Outline(label, _points(one), place, number, is_crowd, score))
        found = [*filter(None, images.values())]
        used = frozenset(each.label for one in found for each in one.outlines)
        teacher = _teacher(content.get("info"), found)
        for labelled in found:
            labelled.classes, labelled.teacher = used or None, teacher
        return found
