"""YOLO: a text file for each image, with a line for each box or polygon, in shares of the frame."""

import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from densenas.core.errors import DensenasError
from densenas.core.storage.files import read_text
from densenas.data.readers.boxes.base import BoxFormat, Export, Labelled, Outline
from densenas.data.readers.reader import split_of

_NAME_FILES = "classes.txt", ".names", "_darknet.labels"
_LINE = re.compile(rb"(?:\xef\xbb\xbf)?\s*\d+(?:\.0*)?(?:[ \t]+[-+.,\deE]+){4}")
_SNIFFED_FILES = 200


class Yolo(BoxFormat):
    NAME = "YOLO"

    def __init__(self, export: Export, files: list[str], described_in: Path | None = None) -> None:
        super().__init__(export, files)
        found = (n for n in export.with_suffix(".yaml", ".yml") if export.has(n, b"names"))
        by_depth = sorted(found, key=lambda name: (name.count("/"), "data" not in name))
        self._yaml = described_in.name if described_in else next(iter(by_depth), None)

    @classmethod
    def label_files(cls, export: Export) -> list[str]:
        texts = [n for n in export.with_suffix(".txt") if not n.endswith(_NAME_FILES)]
        files = [name for name in texts if "labels/" in name or export.image_for(name)]
        filled = [name for name in files if (export.root / name).stat().st_size]
        some = filled[:: 1 + len(filled) // _SNIFFED_FILES]
        return files if any(_LINE.match((export.root / n).read_bytes()) for n in some) else []

    @property
    def has_own_layout(self) -> bool:
        return bool(self._yaml) or super().has_own_layout

    @cached_property
    def _description(self) -> dict[str, Any]:
        if not self._yaml:
            return {}
        try:
            # Every value stays text, or a class called "no" would become False.
            found = yaml.load(read_text(self.export.root / self._yaml), yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError) as error:
            raise DensenasError(f"{self._yaml} is not valid YAML. Correct it: {error}") from None
        return found if isinstance(found, dict) else {}

    def _names(self) -> dict[str, str]:
        names = self._description.get("names")
        if not isinstance(names, dict | list):
            files = sorted(self.export.with_suffix(*_NAME_FILES), key=len)
            names = read_text(self.export.root / files[0]).strip().splitlines() if files else []
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        return {str(number): name.strip() for number, name in pairs if isinstance(name, str)}

    def _listed(self, stated: str) -> list[str]:
        """The images of a folder or a list. Its path may begin with those of another machine."""
        export, home = self.export, PurePosixPath(self._yaml or "").parent
        parts = [part for part in re.split(r"[/\\]", stated) if part not in ("", ".", "..")]
        for name in (str(home.joinpath(*parts[start:])) for start in range(len(parts))):
            if (path := export.root / name).is_file():
                lines = filter(None, map(str.strip, read_text(path).splitlines()))
                return [*filter(None, (export.image_for(name, line) for line in lines))]
            if path.is_dir():
                return [image for image in export.images if image.startswith(f"{name}/")]
        return []

    def listed_splits(self) -> dict[str, str] | None:
        found: dict[str, str] = {}
        # An image that is listed twice is trained on, and so never tested on.
        for key in ("test", "val", "valid", "train"):
            stated = self._description.get(key) or []
            for each in stated if isinstance(stated, list) else [stated]:
                images = self._listed(each) if isinstance(each, str) else []
                found |= dict.fromkeys(images, split_of(key) or key)
        return found if "train" in found.values() else None

    def _outline(self, line: str, place: str, names: dict[str, str]) -> Outline | str:
        try:
            number, *values = map(float, line.split())
            label = str(int(number))
        except (ValueError, OverflowError):
            return "it is not a class number and coordinates, with spaces and decimal points"
        if number != int(number) or number < 0 or (names and label not in names):
            return f"there is no class number {number:g}"
        # A box may be followed by a confidence, or by key points.
        if len(values) in (4, 5) or (values[4:] and "kpt_shape" in self._description):
            x, y, width, height = values[:4]
            if min(width, height) < 0:
                return "its width or its height is negative"
            values = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        if max(values, default=0) > 2:
            return "its values are not shares of the image, from 0 to 1"
        return Outline(names.get(label, label), values, lambda: place)

    def read(self) -> Iterator[Labelled]:
        names = self._names()
        self.class_names = [*names.values()]
        for file in self.files:
            if not (image := self.image_of(file)):
                continue
            try:
                lines = read_text(self.export.root / file).splitlines()
            except DensenasError as error:
                self.give_up(file, error)
                continue
            outlines = []
            for number, line in enumerate(lines, 1):
                place = f"{file}, line {number}"
                if isinstance(found := line.strip() and self._outline(line, place, names), Outline):
                    outlines.append(found)
                elif found:
                    self.export.problems.append(f"{place}: {found}.")
            if outlines or not "".join(lines).strip():
                yield Labelled(image, outlines, (1, 1))
            else:
                self.unknown.add(image)
