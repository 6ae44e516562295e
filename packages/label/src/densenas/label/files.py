"""Writing a model's answers as labels: COCO for boxes, and a sheet for classes."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from densenas.core.storage.files import as_csv
from densenas.core.storage.records import Record
from densenas.core.storage.writing import write_atomic
from densenas.label.frames import Frame

IMAGES = "images"


class Found(Record):
    """One label. A box has its `xyxy` in the upright image's pixels."""

    label: str
    score: float
    xyxy: tuple[float, float, float, float] | None = None


class LabelledFrame(Record):
    """`size` is the width and the height, which only boxes need."""

    frame: Frame
    size: tuple[int, int] = 0, 0
    found: tuple[Found, ...]


def _name_in(folder: Path, number: int, path: Path) -> str:
    """The user's own images are copied there, since labelling tools want them in one folder."""
    if path.parent == folder:
        return path.name
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(path, folder / (name := f"{number:06}-{path.name[-150:]}"))
    return name


def _annotation(box: Found) -> dict[str, object]:
    left, top, right, bottom = box.xyxy or (0, 0, 0, 0)
    width, height = round(right - left, 2), round(bottom - top, 2)
    return {
        "bbox": [left, top, width, height],
        "area": round(width * height, 2),
        "iscrowd": 0,
        "segmentation": [],
        "score": round(box.score, 4),
    }


def write_coco(out: Path, frames: Sequence[LabelledFrame], teacher: str) -> None:
    """In the layout that CVAT imports."""
    names = sorted({box.label for one in frames for box in one.found})
    for split in sorted({one.frame.split or "train" for one in frames}):
        own = [one for one in frames if (one.frame.split or "train") == split]
        images = [
            {
                "id": number,
                "file_name": _name_in(out / IMAGES / split, number, Path(one.frame.path)),
                "width": one.size[0],
                "height": one.size[1],
            }
            for number, one in enumerate(own, 1)
        ]
        boxes = [
            {"image_id": number, "category_id": 1 + names.index(box.label), **_annotation(box)}
            for number, one in enumerate(own, 1)
            for box in one.found
        ]
        content = {
            "info": {"description": "Labels that a model made", "teacher": teacher},
            "licenses": [],
            "categories": [{"id": n, "name": name} for n, name in enumerate(names, 1)],
            "images": images,
            "annotations": [{"id": n, **box} for n, box in enumerate(boxes, 1)],
        }
        write_atomic(out / "annotations" / f"instances_{split}.json", json.dumps(content).encode())


def write_sheet(out: Path, frames: Sequence[LabelledFrame], teacher: str) -> None:
    """The user's own images stay where they are, and are listed by their whole paths."""
    rows: list[list[str | float]] = [["path", "label", "split", "score", "teacher"]]
    for one in frames:
        path, split = Path(one.frame.path), one.frame.split or "train"
        name = (path.relative_to(out) if path.is_relative_to(out) else path).as_posix()
        rows += [[name, each.label, split, round(each.score, 4), teacher] for each in one.found]
    write_atomic(out / "labels.csv", as_csv(rows))
