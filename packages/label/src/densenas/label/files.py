"""Writing a model's answers as labels: COCO for boxes, and a sheet for classes."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from densenas.core.storage.files import as_csv
from densenas.core.storage.records import Record
from densenas.core.storage.writing import write_atomic
from densenas.label.frames import Frame

_IMAGES = "images"


class Found(Record):
    """One label. A box has its `xyxy` in the upright image's pixels."""

    label: str
    score: float
    xyxy: tuple[float, float, float, float] | None = None

    @property
    def is_sure(self) -> bool:
        return self.score >= 0.5


class LabelledFrame(Record):
    """`size` is the width and the height, which only boxes need."""

    frame: Frame
    size: tuple[int, int] = 0, 0
    found: tuple[Found, ...]
    split: Literal["train", "test"] = "train"


def _copied(frame: Frame, number: int, folder: Path) -> Path:
    """Images from several folders may have one name, so they get a number."""
    name = f"{number:06}-" * (frame.video is None) + Path(frame.path).name[-150:]
    folder.mkdir(parents=True, exist_ok=True)
    return shutil.copyfile(frame.path, folder / name)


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
    """In the layout that CVAT imports, which has copies of the images."""
    names = sorted({box.label for one in frames for box in one.found})
    for split in sorted({one.split for one in frames}):
        own = [one for one in frames if one.split == split]
        images = [
            {
                "id": number,
                "file_name": _copied(one.frame, number, out / _IMAGES / split).name,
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
        path = Path(one.frame.path)
        if one.frame.video is not None:
            path = _copied(one.frame, 0, out / _IMAGES / one.split).relative_to(out)
        rows += [
            [path.as_posix(), f.label, one.split, round(f.score, 4), teacher] for f in one.found
        ]
    write_atomic(out / "labels.csv", as_csv(rows))
